"""Fine-tune and run diffusion models on any hardware, split over any number of devices."""

from diffloom.api import caption, distill, export, generate, load, plan, train
from diffloom.errors import DiffloomError, InputError

__version__ = "0.1.0"
__all__ = ["DiffloomError", "InputError", "caption", "distill", "export", "generate", "load", "plan", "train"]
