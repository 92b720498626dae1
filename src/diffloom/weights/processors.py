"""transformers' processors without their video part, which needs torchvision. That seldom fits a vendor's torch."""

import functools
from pathlib import Path
from typing import Any

from diffloom.io.storage import read_json

_CONFIGS = "processor_config.json", "preprocessor_config.json", "tokenizer_config.json"


@functools.cache
def _without_video(stock: Any) -> Any:
    """Return a subclass of a processor class that needs no video processor."""
    attributes = [name for name in stock.get_attributes() if name != "video_processor"]
    return type(stock.__name__, (stock,), {"get_attributes": functools.partial(list, attributes)})


def _as_stock(processor: Any, stock: Any) -> Any:
    """Turn a processor of that subclass into one of the stock class, which pipelines check for and record."""
    processor.get_attributes = processor.get_attributes
    processor.__class__ = stock
    return processor


def build_processor(stock: Any, image_processor: object, tokenizer: object, **options: object) -> Any:
    """Build a processor of this class from an image processor and a tokenizer."""
    return _as_stock(_without_video(stock)(image_processor, tokenizer, **options), stock)


def load_processor(stock: Any, folder: Path) -> Any:
    """Load a processor of this class from a folder."""
    return _as_stock(_without_video(stock).from_pretrained(folder, trust_remote_code=False), stock)


def tokenizer_in(component: Any) -> Any:
    """Return the tokenizer that a processor holds, or the component itself if it is a tokenizer."""
    return component.tokenizer if hasattr(component, "get_attributes") else component


def processor_class_in(folder: Path) -> str | None:
    """Return the name of the processor class that a folder's configs give, which `AutoProcessor` would load."""
    configs = (read_json(folder / name) for name in _CONFIGS if (folder / name).is_file())
    return next(filter(None, (config.get("processor_class") for config in configs)), None)
