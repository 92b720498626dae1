"""Measuring how alike two images are in content rather than in pixels, with DINOv2 (Oquab et al. 2023)."""

import torch
import transformers
from PIL import Image

from diffloom.errors import InputError, describe
from diffloom.evaluation.comparison import Similarity
from diffloom.io import hub
from diffloom.io.logs import quiet_libraries


def load_dino(name: str) -> Similarity:
    """Load a DINOv2 model, and return a function that gives the cosine similarity of two images' class tokens."""
    quiet_libraries()
    folder = hub.local_path(name) or hub.fetch_component(name, "model")
    try:
        # The whole image counts, so it is squeezed into the square and not cropped.
        prepare = transformers.BitImageProcessorPil.from_pretrained(folder, do_center_crop=False)
        network, report = transformers.Dinov2Model.from_pretrained(
            folder, use_safetensors=True, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError.about(
            "{name} is not a DINOv2 model ({reason}); give a DINOv2 model as $dino_model",
            name=name,
            reason=describe(error),
        ) from None
    if report["missing_keys"]:
        raise InputError.about("{name} is not a DINOv2 model; give a DINOv2 model as $dino_model", name=name)

    @torch.no_grad()
    def similarity(first: Image.Image, second: Image.Image) -> float:
        inputs = prepare([first, second], size={"height": 224, "width": 224}, return_tensors="pt")
        tokens = network(**inputs).pooler_output.float()
        return torch.cosine_similarity(tokens[0], tokens[1], dim=0).item()

    return similarity
