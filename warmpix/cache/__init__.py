"""Decoded images in one blob of device memory, and the host's arrays that describe them."""
