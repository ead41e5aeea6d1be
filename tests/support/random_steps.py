"""Random combinations of a Transform's steps, on the kernels and on `cpu`.

python -m tests.support.random_steps COUNT SEED runs them on the sanitized kernels.
"""

import random
import sys

import warmpix
from tests.support.emulated import EmulatedDevice
from tests.support.images import assert_same, picture, save
from warmpix import Patches, Tiles, Transform

_FILTERS = {
    "pillow": ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"),
    "torch": ("bilinear", "bicubic", "lanczos"),
    "torch_float": ("bilinear", "bicubic"),
    "opencv": ("bilinear",),
}
_FILES = 4


def _side(rng):
    return int(2 ** rng.uniform(0, 7))


def _pair(rng):
    return _side(rng), _side(rng)


def _shaping(rng):
    rule = rng.choice(["shorter", "longer", "longer_floor", "sam", "timm_longer"])
    sizing = {"resize": _pair(rng), "resize_rule": rule}
    crop = {"crop": _pair(rng), "crop_rounding": rng.choice(["even", "floor", "truncate"])}
    size, merge = rng.randint(1, 7), rng.randint(1, 3)
    patches = Patches(size, merge, frames=rng.randint(1, 3))
    counted = Patches(size, merge, count=merge**2 * rng.randint(1, 30))
    return rng.choice(
        [
            crop,
            sizing | crop,
            sizing | {"pad": rng.choice(["largest", 128]), "pad_value": rng.choice([None, 3])},
            sizing | {"ragged": True, "layout": "NHWC"},
            {"tiles": Tiles(rng.randint(1, 40), most=rng.randint(1, 9))},
            {"multiple": size * merge, "max_area": 4000, "patches": patches, "layout": "NCHW"},
            {"resize_rule": "patches", "patches": counted, "layout": "NHWC"},
        ]
    )


def _transform(rng):
    arithmetic = rng.choice(list(_FILTERS))
    fields = {
        "arithmetic": arithmetic,
        "filter": rng.choice(_FILTERS[arithmetic]),
        "fill": tuple(rng.randbytes(3)),
        "grey": rng.choice([None, None, "before_resize", "after_resize"]),
        "channels": rng.choice(["RGB", "BGR", "L"]),
        "dtype": rng.choice(["uint8", "float16", "bfloat16", "float32"]),
        "layout": rng.choice(["NHWC", "NCHW", "channels_last"]),
    }
    return Transform(**fields | _shaping(rng))


def _box(rng):
    """It may lie partly or wholly outside the image."""
    return rng.choice([None, (rng.randint(-20, 40), rng.randint(-20, 40), *_pair(rng))])


def run(engine, count, seed):
    rng = random.Random(seed)
    files = [save(picture(n, *_pair(rng), noise=120), "PNG") for n in range(40)]
    with warmpix.Engine("cpu", "8MiB") as host:
        for _ in range(count):
            sources, spec = rng.sample(files, _FILES), _transform(rng)
            items = {"boxes": [_box(rng) for _ in sources]}
            items["flips"] = [rng.random() < 0.5 for _ in sources]
            got, expected = (side.batch(sources, spec, **items) for side in (engine, host))
            assert_same(got.numpy(), expected.numpy(), f"for {spec.to_dict()} with {items}")


if __name__ == "__main__":
    # With no cache, each image has an allocation of its own, whose bounds the sanitizer knows.
    with warmpix.Engine(EmulatedDevice(sanitize=True), 0) as sanitized:
        run(sanitized, *map(int, sys.argv[1:]))
