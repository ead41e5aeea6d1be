"""Records what a program's own code does to images, so that a device can do it instead.

Each lazy image and tensor is described twice. Its calls, as Pillow and torch got them, make it on
the host whenever the program needs its values. Its picture says how the op table makes it.
"""
