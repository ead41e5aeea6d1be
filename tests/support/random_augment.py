"""Random lists of steps, with extreme values too, on which the kernels must equal the host.

python -m tests.support.random_augment COUNT   runs them under the sanitizers' build
"""

import random
import sys
from typing import get_args

import warmpix
from tests.support.emulated import EmulatedDevice
from tests.support.images import picture, save
from tests.support.masks import image_in
from warmpix.core.images import MODES
from warmpix.ops.resize.spec import Arithmetic


def _amount(rng, usual):
    most = rng.choice([usual] * 5 + [1e6])
    kind = rng.choice(["between", "among", "normal"])
    return {kind: sorted(rng.uniform(-most, most) for _ in "ab"), "whole": rng.random() < 0.2}


def _step(rng, depth):
    def sides(most):
        return [rng.randint(1, most) for _ in "ab"]

    fill = [rng.randrange(256) for _ in "rgb"]
    warp = {"filters": rng.sample(["nearest", "bilinear", "bicubic"], 2), "fill": fill}
    colours = [
        "brightness",
        "contrast",
        "saturation",
        "sharpness",
        "hue",
        "autocontrast",
        "equalize",
    ]
    steps = [
        {"step": rng.choice(colours), "amount": _amount(rng, 2)},
        {
            "step": rng.choice(["posterize", "solarize", "solarize_add"]),
            "amount": _amount(rng, 300),
        },
        {"step": "blur", "size": [2 * side - 1 for side in sides(20)], "sigma": (0.01, 6)},
        {"step": "pillow_blur", "amount": {"between": (0, rng.choice([2, 30]))}},
        {"step": "flip", "vertical": rng.random() < 0.5},
        {
            "step": "crop",
            "size": rng.choice([None, sides(40)]),
            "padding": sides(9) + sides(40),
            "pad_if_needed": rng.random() < 0.7,
            "centre": rng.random() < 0.3,
            "mode": rng.choice(["constant", "edge", "reflect", "symmetric"]),
            "fill": fill,
        },
        {"step": "resize", "size": sides(40), "filters": ["nearest", "bicubic"], "scale": (0.1, 1)},
        {"step": "resize", "size": sides(40), "arithmetic": rng.choice(get_args(Arithmetic))},
        {"step": "rotate", "amount": _amount(rng, 400), "expand": rng.random() < 0.5, **warp},
        {"step": rng.choice(["shear_x", "shift_x", "shift_y"]), "amount": _amount(rng, 3), **warp},
        {
            "step": "affine",
            "shear_y": _amount(rng, 90),
            "scale": rng.choice([(1e-6, 1e-5), (0.5, 2)]),
        }
        | warp,
    ]
    if depth and rng.random() < 0.2:
        options = [_steps(rng, depth - 1, 2) for _ in range(3)]
        steps = [{"step": "choose", "options": options, "count": 2, "repeat": rng.random() < 0.5}]
    return rng.choice(steps) | {"p": rng.choice([1, 0.5])}


def _steps(rng, depth, most):
    return [_step(rng, depth) for _ in range(rng.randint(0, most))]


def _transform(rng):
    fields = {"augment": _steps(rng, 1, 4), "layout": rng.choice(["NCHW", "NHWC"])}
    if rng.random() < 0.5:
        return warmpix.Transform(**fields, ragged=True)
    erasing = {"area": (0, 1), "count": (0, 3), "value": [7], "per_pixel": rng.random() < 0.5}
    fields |= {"dtype": (dtype := rng.choice(["uint8", "bfloat16", "float32"]))}
    erasing["deviation"] = [int(dtype != "uint8")]
    return warmpix.Transform(
        **fields, crop=(9, 14), channels=rng.choice(["RGB", "L"]), erase=[erasing]
    )


def compare(engine, host, count):
    for seed in range(count):
        rng = random.Random(seed)
        sizes = [
            (rng.choice([1, 2, 17, 40]), rng.choice([1, 3, 29])) for _ in range(rng.randint(1, 4))
        ]
        mode, spec = rng.choice(["RGB", *MODES]), _transform(rng)
        images = [picture(seed, *size, noise=90) for size in sizes]
        images = images if mode == "RGB" else [image_in(mode, seed, *size) for size in sizes]
        files = [save(image, "PNG") for image in images]
        options = {"seeds": range(seed, seed + len(files)), "on_error": "skip", "mode": "unchanged"}
        options["steps"] = [_steps(rng, 0, 2) for _ in files]
        ours, hosts = (side.batch(files, spec, **options) for side in (engine, host))
        assert (ours.shape, ours.indices) == (hosts.shape, hosts.indices), (seed, spec.to_dict())
        assert ours.numpy().tobytes() == hosts.numpy().tobytes(), (seed, spec.to_dict())


if __name__ == "__main__":
    with warmpix.Engine(EmulatedDevice(sanitize=True), 0) as ours, warmpix.Engine("cpu", 0) as host:
        compare(ours, host, int(sys.argv[1]))
