"""Crop, resize, flip and normalise, to the same bytes as torchvision's Pillow pipeline."""
