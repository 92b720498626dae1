"""Captioning images and videos with a vision-language model from transformers."""

import re
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from PIL import Image

from diffloom.device.capabilities import choose_device, choose_dtype
from diffloom.errors import InputError, describe
from diffloom.io import hub
from diffloom.io.logs import log, quiet_libraries


class Captioner:
    """A loaded vision-language model that answers prompts about images, or about the frames of a video."""

    def __init__(self, name: str, device: str, dtype: str) -> None:
        quiet_libraries()
        self._device = choose_device(device)
        self._dtype = choose_dtype(dtype, self._device)
        folder = hub.local_path(name) or hub.fetch_language_model(name)
        log.info("loading %s on %s", name, self._device.type)
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self._model: Any = transformers.AutoModelForImageTextToText.from_pretrained(
                folder, dtype=self._dtype, device_map=self._device, use_safetensors=True, trust_remote_code=False
            )
            self._processor = _without_video_processor(transformers.PROCESSOR_MAPPING[type(config)]).from_pretrained(
                folder
            )
        except (OSError, ValueError, KeyError, ImportError) as error:
            raise InputError(
                f"{name} is not a vision-language model that transformers can load ({describe(error)[:200]}); "
                "give one such as Qwen/Qwen3-VL-2B-Instruct"
            ) from None
        if not self._processor.chat_template:
            raise InputError(f"{name} has no chat template, so it takes no prompt; give an instruction-tuned model")
        self._processor.tokenizer.padding_side = "left"

    @torch.no_grad()
    def describe(
        self, batch: Sequence[tuple[Sequence[Image.Image], str]], max_tokens: int, side: int | None
    ) -> list[str]:
        """Ask the model each prompt in the batch about its images, and return each answer as one line.

        A model that enlarges an image to split it into tiles, as SmolVLM does, stops at `side` if that is given.
        """
        is_tiled = getattr(self._processor.image_processor, "do_image_splitting", False)
        sizing = {"images_kwargs": {"size": {"longest_edge": side}}} if side and is_tiled else {}
        chats = [
            [{"role": "user", "content": [*({"type": "image"} for _ in images), {"type": "text", "text": prompt}]}]
            for images, prompt in batch
        ]
        texts = self._processor.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        inputs = self._processor(
            text=texts, images=[list(images) for images, _ in batch], padding=True, return_tensors="pt", **sizing
        )
        tokens = self._model.generate(
            **inputs.to(self._device, self._dtype), max_new_tokens=max_tokens, do_sample=False
        )
        answers = tokens[:, inputs["input_ids"].shape[1] :].tolist()
        special = set(self._processor.tokenizer.all_special_ids)
        return [
            _tidy(self._processor.tokenizer.decode(answer, skip_special_tokens=True), is_cut=answer[-1] not in special)
            for answer in answers
        ]


def _without_video_processor(processor: Any) -> Any:
    """Return a subclass of a processor without its video part, which needs a torchvision that fits the torch build."""
    kept = [name for name in processor.get_attributes() if name != "video_processor"]
    return type(processor.__name__, (processor,), {"get_attributes": classmethod(lambda cls: kept)})


def _tidy(answer: str, *, is_cut: bool) -> str:
    """Return an answer as one line, without its unfinished last sentence if the token limit has cut it off."""
    text = " ".join(answer.split())
    return whole[0] if is_cut and (whole := re.match(r".*[.!?。](?=\s|$)", text)) else text
