"""Fine-tune and run diffusion models on any hardware, split over any number of devices."""

from diffloom.api import load, train
from diffloom.errors import DiffloomError, InputError

__version__ = "0.1.0"
__all__ = ["DiffloomError", "InputError", "load", "train"]
