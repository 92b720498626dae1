"""Translating ai-toolkit's options for a model of video with sound."""

from collections.abc import Sequence
from typing import Any

from diffloom.interop.trainers.datasets.options import Count, Record
from diffloom.interop.trainers.options import validated
from diffloom.interop.trainers.translation import Translation

_WITHOUT_EQUIVALENT = {
    "do_i2v": "diffloom gives this model no first frame in training",
    "audio_normalize": "diffloom leaves the volume as it is",
}


def translate(translation: Translation, datasets: Sequence[Record]) -> None:
    """Translate the datasets' frame rate, and whether and how their sound is learnt."""
    ours = translation.ours
    videos = [dataset for dataset in datasets if dataset.get("num_frames") not in (None, 1)]
    if rate := _shared_value(translation, videos or datasets, "fps", default=24):
        ours["data.fps"] = validated(rate, Count, "fps", translation.path)
    if not videos:
        ours["data.frames"] = [1]
        return
    has_sound = _shared_value(translation, videos, "do_audio", default=False)
    if has_sound is not None:
        ours["data.audio"] = validated(has_sound, bool, "do_audio", translation.path)
        translation.without_effect.pop("do_audio", None)
        translation.translated["do_audio"] = None
    if has_sound is not False:
        translation.copy("train.audio_loss_multiplier")
        translation.notes.append(
            "A video that is sped up or slowed down to its frames keeps its sound's pitch, whatever "
            "audio_preserve_pitch says. Beyond half or twice its speed, it counts as silent."
        )
    for key, reason in _WITHOUT_EQUIVALENT.items():
        if any(video.get(key) and (key == "do_i2v" or video.get("do_audio")) for video in videos):
            translation.refuse(key, reason)


def _shared_value(translation: Translation, datasets: Sequence[Record], key: str, default: object) -> Any:
    """Return the value that all datasets have for an option. If they differ, refuse the option and return None."""
    values = [default if dataset.get(key) is None else dataset[key] for dataset in datasets] or [default]
    if translation.is_ignored(key) or any(value != values[0] for value in values):
        translation.refuse(key, "the datasets differ in it, but a run has one value")
        return None
    return values[0]
