"""The JPEG encoder, whose files are Pillow's. docs/encoding.md has the method."""
