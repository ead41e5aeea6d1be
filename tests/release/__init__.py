"""Holds today's code to what was released. `python -m tests.release.record COMMIT` moves the pin.

Only public behaviour and the released import paths are used here, so that a change to warmpix's
insides needs no change in this folder.
"""
