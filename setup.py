"""The one native helper. It only adds speed, so a failure to build it is not an error."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "warmpix.device._native",
            [f"warmpix/device/c/{name}.c" for name in ("module", "pack", "launch")],
            depends=["warmpix/device/c/native.h"],
            optional=True,
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
