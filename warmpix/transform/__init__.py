"""Crop, resize, pad, arrange and normalise, to the same bytes as the libraries that models use."""
