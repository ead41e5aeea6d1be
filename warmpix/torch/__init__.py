"""For PyTorch. Only this package needs it."""

from warmpix.torch.loader import IMAGENET, ImageLoader, Path
from warmpix.torch.processor import Processor

__all__ = ["IMAGENET", "ImageLoader", "Path", "Processor"]
