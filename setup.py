"""The one native helper. It only adds speed, so a failure to build it is not an error."""

from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "warmpix.device._native",
            sorted(glob("warmpix/device/c/*.c")),
            depends=["warmpix/device/c/native.h", "warmpix/transform/kernels/view.cuh"],
            extra_compile_args=["-ffp-contract=off"],  # so that it rounds as NumPy does
            libraries=["m"],
            optional=True,
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
