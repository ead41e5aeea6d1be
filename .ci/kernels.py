"""Checks that the installed warmpix has every kernel, and compiles them if NVRTC is there."""

import sys
from importlib import import_module
from importlib.util import find_spec

import warmpix
from warmpix.decoder.layout import PROGRAM as DECODER
from warmpix.device.program import OPTIONS
from warmpix.device.transfers import GATHER
from warmpix.transform.cuda import PROGRAM as RESAMPLER

assert warmpix.__file__.startswith(sys.prefix), f"{warmpix.__file__} is not the installed one"
if find_spec("cupy"):
    import_module("cuda.bindings.driver")  # for sharing
for program in (DECODER, GATHER, RESAMPLER):
    assert program.kernels()
    if find_spec("cupy"):
        from cupy.cuda import nvrtc

        handle = nvrtc.createProgram(program.source(), "warmpix.cu", (), ())
        nvrtc.compileProgram(handle, [*OPTIONS, "-arch=sm_90"])
    print("kernels:", *program.kernels())
