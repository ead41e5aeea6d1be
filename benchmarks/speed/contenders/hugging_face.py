"""transformers' own processor on the device, after torchvision's decoder."""

import warnings

import transformers

from benchmarks.processors import with_torchvision
from benchmarks.speed.contenders import feeds


def start(device, with_torch):
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    return {"name": f"transformers {transformers.__version__}"}


class Inputs:
    def __init__(self, work, images, device, cleanup):
        make = with_torchvision(transformers.CLIPImageProcessor(), device, {"return_tensors": "pt"})
        self._inputs, self.notes = feeds.LoneInputs(make, images, device), {}

    def turn(self, seconds):
        return self._inputs.rate(seconds)
