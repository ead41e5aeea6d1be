"""For PyTorch. Only this package needs it."""

from warmpix.torch.data_loader import DataLoader
from warmpix.torch.hooks import install
from warmpix.torch.image_loader import IMAGENET, ImageLoader, Path
from warmpix.torch.placeholders import defer
from warmpix.torch.processor import Processor

__all__ = ["IMAGENET", "DataLoader", "ImageLoader", "Path", "Processor", "defer", "install"]
