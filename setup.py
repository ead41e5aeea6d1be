"""The one native helper. It only adds speed, so a failure to build it is not an error."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "warmpix.device._pack", ["warmpix/device/_pack.c"], optional=True, py_limited_api=True
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
