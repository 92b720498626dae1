"""The cache of latents and text embeddings. Each is computed once, and stored under a key of all it depends on."""

import functools
import gc
import hashlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from safetensors.torch import load_file, save
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from diffloom.assembly.builder import load_alone
from diffloom.assembly.model import Model, Updates
from diffloom.assembly.plan import Plan
from diffloom.data.buckets import Crop
from diffloom.data.dataset import Sample
from diffloom.data.images import decode_rgba
from diffloom.data.masks import loss_weights
from diffloom.data.sounds import silence
from diffloom.device.capabilities import TORCH_DTYPES
from diffloom.device.memory import release_memory
from diffloom.device.streams import upload
from diffloom.errors import DiffloomError, InputError
from diffloom.io.eviction import Lease, limit_from
from diffloom.io.logs import log, progress_bar
from diffloom.io.storage import atomically, cache_folder, key_of, require_cache
from diffloom.runtime.stock import Network
from diffloom.spec import Condition, ImageEncoderSpec, TextEncoderSpec
from diffloom.split.world import World
from diffloom.training.inputs.examples import Cropped, Text, reference_of
from diffloom.training.inputs.windows import Windows, stacked
from diffloom.training.sections import Data
from diffloom.training.settings import Settings
from diffloom.training.video import needs_first_frames, sound_autoencoder
from diffloom.weights.files import read_header, save_tensors

# Raise this when decoding, cropping or a family's encoding changes its result.
_FOLDER = "encodings-v1"

Encode = Callable[[Any], Condition]


@dataclass(frozen=True)
class EncodedSound:
    """The mean and the standard deviation of the latents of an example's sound."""

    mean: Tensor
    std: Tensor
    is_audible: bool


def image_encoders(model: Model) -> list[ImageEncoderSpec]:
    """Return the image encoders that a model has, such as the CLIP that reads a video's first frame."""
    return [spec for spec in model.family.with_role(ImageEncoderSpec) if spec.name in model.source.components]


def image_of(model: Model, data: Data, sample: Sample) -> Image:
    """Decode an image, or a video's first frame, as a run learns it: with its transparency, or else on white."""
    if not model.family.autoencoder.has_alpha:
        return sample.image()
    return sample.image(decode_rgba) if data.alpha else sample.image().convert("RGBA")


class Encodings:
    """Fills the cache before a run's first step, and reads each batch's encodings from it."""

    def __init__(
        self,
        model: Model,
        encoders: Sequence[TextEncoderSpec],
        settings: Settings,
        world: World,
        plan: Plan,
        merged: Updates,
    ) -> None:
        """Set up the cache's folder and keys, without encoding anything yet.

        `encoders` are the text encoders that stay frozen. `merged` has the LoRAs to merge into them.
        """
        self._model = model
        self._encoders = encoders
        self._vae = model.family.autoencoder
        self._sound_vae = sound_autoencoder(model)
        self._data = settings.data
        self._image_encoders = image_encoders(model)
        self._world = world
        self._plan = plan
        self._merged = merged
        self._clip_skip = clip_skip = settings.clip_skip
        self._windows = Windows.of_captions(model, settings)
        self._animates = needs_first_frames(model)
        self._folder = cache_folder() / _FOLDER
        self._limit = limit_from()
        self._lease = Lease(self._folder)
        dtype = TORCH_DTYPES[settings.dtype]
        options = {key: value for key, value in model.source.index.items() if isinstance(value, bool)}
        if self._vae.has_alpha:
            options["data.alpha"] = settings.data.alpha
        parts = {
            **{spec.name: [spec.name] for spec in (self._vae, self._sound_vae) if spec},
            **{encoder.name: [encoder.name, encoder.tokenizer, *encoder.companions] for encoder in encoders},
            **{encoder.name: [encoder.name, encoder.processor] for encoder in self._image_encoders},
        }
        self._keys = {
            name: key_of(
                model.family.title, name, options, str(model.dtype_of(name, dtype)), [*map(model.fingerprint, used)]
            )
            for name, used in parts.items()
        }
        self._keys |= {encoder.name: key_of(self._keys[encoder.name], clip_skip) for encoder in encoders if clip_skip}
        for name in (name for name, used in parts.items() if merged.keys() & used):
            is_unbiased = any(adapter.version != 1 for adapter in settings.merged_adapters)
            self._keys[name] = key_of(self._keys[name], model.adapters_identity(settings.merged_adapters), is_unbiased)

    def _path(self, component: str, *content: object) -> Path:
        key = key_of(self._keys[component], content)
        return self._folder / key[:2] / f"{key}.safetensors"

    def _latent_path(self, item: Cropped) -> Path:
        sample, crop = item
        video = (*_window_key(sample), self._animates) if sample.playback else ()
        return self._path(self._vae.name, sample.digest, astuple(crop), *video)

    def _first_frame_path(self, encoder: ImageEncoderSpec, item: Cropped) -> Path:
        sample, crop = item
        return self._path(encoder.name, sample.digest, astuple(crop), *_window_key(sample))

    def first_frames(self, videos: Sequence[Cropped]) -> Condition:
        """Return the encoded first frames of a batch, if the model is image-to-video only."""
        if not self._animates:
            return {}
        stored = [{"first_frame": load_file(self._latent_path(video))["first_frame"]} for video in videos]
        for encoder, (entry, video) in itertools.product(self._image_encoders, zip(stored, videos, strict=True)):
            entry |= load_file(self._first_frame_path(encoder, video))
        return {name: upload(torch.stack([entry[name] for entry in stored]), self._world.device) for name in stored[0]}

    def posterior(self, sample: Sample, crop: Crop) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation of a crop's latents."""
        stored = load_file(self._latent_path((sample, crop)))
        return stored["mean"], stored["std"]

    def _sound_path(self, item: Cropped) -> Path:
        sample, _ = item
        assert self._sound_vae
        window = (sample.digest, *_window_key(sample)) if sample.playback and self._data.audio else ()
        return self._path(self._sound_vae.name, sample.frames, self._data.fps, *window)

    def sound(self, sample: Sample, crop: Crop) -> EncodedSound | None:
        """Return the latents of an example's sound, which is silence if it has none, or None for a silent model."""
        if not self._sound_vae:
            return None
        stored = load_file(self._sound_path((sample, crop)))
        return EncodedSound(stored["mean"], stored["std"], bool(stored["is_audible"]))

    def _mask_path(self, item: Cropped) -> Path:
        mask, crop = item
        return self._path(self._vae.name, "mask", mask.channel, mask.digest, astuple(crop))

    def mask(self, mask: Sample, crop: Crop) -> Tensor:
        """Return the loss's weight at each position of the latents."""
        return load_file(self._mask_path((mask, crop)))["weights"]

    def _text_path(self, encoder: TextEncoderSpec, item: tuple[Text, Windows]) -> Path:
        (caption, image), windows = item
        seen = (image[0].digest, astuple(image[1])) if image and encoder.encode_with_picture else ()
        return self._path(encoder.name, caption, *seen, *(astuple(windows) if windows.max_tokens else ()))

    def text(self, texts: Sequence[Text], windows: Windows | None = None) -> Condition:
        """Return the frozen encoders' outputs for a batch. Shorter ones are padded with zeros, masks included.

        `windows` defaults to the captions'.
        """
        windows = windows or self._windows
        condition: Condition = {}
        stack: Any = stacked if windows.max_tokens else functools.partial(pad_sequence, batch_first=True)
        for encoder in self._encoders:
            stored = [load_file(self._text_path(encoder, (text, windows))) for text in texts]
            condition |= {name: stack([entry[name] for entry in stored]) for name in stored[0]}
        condition = windows.with_same_length(condition)
        on_cpu = self._model.family.denoiser.conditions_on_host
        return {
            name: tensor if name in on_cpu else upload(tensor, self._world.device) for name, tensor in condition.items()
        }

    @torch.no_grad()
    def prepare(self, crops: Sequence[Cropped], texts: Sequence[Text], prompts: Sequence[Text] = ()) -> None:
        """Encode what the cache lacks. One encoder is in memory at a time, and none afterwards.

        `prompts` are those of the samples, which are read whole whatever the captions' limit is.
        """
        whole = Windows.for_all_of(self._model, (text for text, _ in prompts))
        items = [(text, self._windows) for text in texts] + [(text, whole) for text in prompts]
        references = filter(None, itertools.starmap(reference_of, crops))
        if crops:
            self._fill("images", [*crops, *references], self._latent_path, self._load_autoencoder)
        if crops and self._sound_vae:
            self._fill("sounds", crops, self._sound_path, self._load_sound_autoencoder)
            self._report_sounds(crops)
        for spec in self._image_encoders:
            load = functools.partial(self._load_image_encoder, spec)
            self._fill("first frames", crops, functools.partial(self._first_frame_path, spec), load)
        if masks := [(sample.mask, crop) for sample, crop in crops if sample.mask]:
            self._fill("masks", masks, self._mask_path, lambda: self._encode_mask)
        for encoder in self._encoders:
            load = functools.partial(self._load_text_encoder, encoder)
            self._fill(f"captions for {encoder.name}", items, functools.partial(self._text_path, encoder), load)
        if self._world.local_rank == 0:
            self._lease.tidy(self._limit, "*/*")

    def _report_sounds(self, crops: Sequence[Cropped]) -> None:
        paths = {self._sound_path(item) for item in crops if item[0].playback}
        if paths and self._data.audio and self._world.is_main:
            audible = sum(bool(load_file(path)["is_audible"]) for path in paths)
            log.info("%d of the videos' %d window(s) have sound to learn from", audible, len(paths))

    def _fill(
        self, what: str, items: Sequence[object], path_of: Callable[[Any], Path], load: Callable[[], Encode]
    ) -> None:
        """Encode the items that the cache lacks, divided among the ranks. `load` is called only if there are any."""
        by_path = {path_of(item): item for item in items}
        if self._world.local_rank == 0:
            self._lease.claim(by_path)
        self._world.ranks.all_gather_object(None)  # No rank counts on an entry before it is claimed.
        items = list(by_path.values())
        world = self._world
        encode = None
        computed = 0
        # The second round finds work only on machines that do not share their cache.
        for index, count in ((world.ranks.index, world.ranks.size), (world.local_rank, world.local_ranks)):
            # Every rank needs the same list. The second round need not read again what the first found intact.
            items = [item for item in items if not _is_intact(path_of(item))]
            world.ranks.all_gather_object(None)  # Every rank has its list before any of them writes.
            with world.ranks.sync_input_errors():
                if mine := items[index::count]:
                    require_cache(self._folder)
                    encode = encode or load()
                    with progress_bar(f"encoding {what}", len(mine), shown=world.is_main) as bar:
                        for item in mine:
                            # One at a time, so that an entry does not depend on its neighbours in a batch.
                            _store(encode(item), path_of(item), item)
                            bar.update()
            computed += len(mine)
        computed = min(len(by_path), sum(world.ranks.all_gather_object(computed)))
        log.info("%s: %d encoded, %d from the cache", what, computed, len(by_path) - computed)
        if encode:
            del encode
            gc.collect()
            release_memory(world.device)

    def _load(self, name: str) -> Network:
        return load_alone(self._model, name, self._plan.components[name], self._world.device, self._merged.get(name))

    def _load_companion(self, name: str) -> object:
        return self._load(name) if name in self._model.source.networks else self._model.load_helper(name)

    def _load_autoencoder(self) -> Encode:
        vae = self._load(self._vae.name)
        decode = functools.lru_cache(1)(functools.partial(image_of, self._model, self._data))

        def encode(item: Cropped) -> Condition:
            sample, crop = item
            values = np.array([*map(crop.of, sample.images())] if sample.playback else crop.of(decode(sample)))
            pixels = (torch.from_numpy(values).movedim(-1, 0)[None] / 127.5 - 1).to(self._world.device, vae.dtype)
            mean, std = self._vae.encode(vae, pixels)
            first = self._animates and self._vae.encode_first_frame
            return {"mean": mean, "std": std} | ({"first_frame": first(vae, pixels)} if first else {})

        return encode

    def _load_sound_autoencoder(self) -> Encode:
        spec = self._sound_vae
        fps = self._data.fps
        assert spec and spec.sample_rate and fps
        vae = self._load(spec.name)
        rate = spec.sample_rate(vae.config)

        def encode(item: Cropped) -> Condition:
            sample, _ = item
            sound = sample.sound(rate) if self._data.audio else None
            waveform = silence(sample.frames, fps, rate) if sound is None else sound
            mean, std = spec.encode(vae, torch.from_numpy(waveform)[None])
            return {"mean": mean, "std": std, "is_audible": torch.tensor([sound is not None])}

        return encode

    def _load_image_encoder(self, encoder: ImageEncoderSpec) -> Encode:
        network = self._load(encoder.name)
        processor = self._model.load_helper(encoder.processor)
        return lambda item: encoder.encode(network, processor, item[1].of(item[0].image()))

    def _encode_mask(self, item: Cropped) -> Condition:
        mask, crop = item
        image = mask.image(functools.partial(loss_weights, channel=mask.channel))
        weights = crop.of(image).reduce(self._model.latent_space.factor)
        return {"weights": torch.from_numpy(np.array(weights))[None] / 255}

    def _load_text_encoder(self, encoder: TextEncoderSpec) -> Encode:
        network = self._load(encoder.name)
        if self._clip_skip and encoder.skip_layers:
            encoder.skip_layers(network, self._clip_skip)
        tokenizer = self._model.load_helper(encoder.tokenizer)
        companions = {name: self._load_companion(name) for name in encoder.companions}
        if encoder.keep_preamble:
            encoder.keep_preamble(network, tokenizer)
        processor = functools.cache(functools.partial(self._model.load_helper, encoder.processor or ""))

        def encode(item: tuple[Text, Windows]) -> Condition:
            (caption, image), windows = item
            if image and encoder.encode_with_picture:
                picture = image[1].of(image_of(self._model, self._data, image[0]))
                index = self._model.source.index
                return encoder.encode_with_picture(network, processor(), caption, picture, index, **companions)
            return windows.encode(self._model, encoder, network, tokenizer, [caption], **companions)

        return encode


def _window_key(sample: Sample) -> tuple[object, ...]:
    """Return the part of a cache key that says which frames of a video a sample has."""
    return (sample.starts[0], sample.frames, astuple(sample.playback)) if sample.playback else ()


def _store(encoding: Condition, path: Path, item: Any) -> None:
    """Write one cache entry with a checksum, unless a value is not finite."""
    if not all(tensor.isfinite().all() for tensor in encoding.values()):
        name = f"the caption {item[0][0]!r}" if isinstance(item[0], tuple) else item[0].name
        raise DiffloomError(f"the encoding of {name} is not finite; check the model's weights, or try dtype=fp32")
    tensors = {name: tensor[0].cpu() for name, tensor in encoding.items()}
    with atomically(path) as partial:
        save_tensors(tensors, partial, {"sha256": _digest(tensors)})


def _digest(tensors: Condition) -> str:
    return hashlib.sha256(save({name: tensor.contiguous() for name, tensor in tensors.items()})).hexdigest()


def _is_intact(path: Path) -> bool:
    """Return whether a cache entry exists and matches its checksum."""
    try:
        return read_header(path).metadata.get("sha256") == _digest(load_file(path))
    except InputError:
        return False
