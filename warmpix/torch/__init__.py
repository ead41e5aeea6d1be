"""For PyTorch. Only this package needs it."""

from warmpix.torch.loader import IMAGENET, ImageLoader, Path

__all__ = ["IMAGENET", "ImageLoader", "Path"]
