"""Values that users store or reproduce: keys, and the boxes that seeds give."""

from itertools import product

import warmpix

_FILES = {"no bytes": b"", "one chunk": b"warmpix", "many chunks": bytes(range(256)) * 40}
_SEEDS = [0, 1, 2, 12345, -1, (1 << 63) - 1]
_SIZES = [(375, 500), (500, 375), (1, 1), (3000, 4000), (10, 2000), (224, 224)]
_BOUNDS = [{}, {"scale": (0.5, 0.9), "ratio": (0.5, 2.0)}, {"scale": (2.0, 3.0)}]


def describe_keys():
    keys = {name: warmpix.Key.of(data) for name, data in _FILES.items()}
    for name, exif, size in product(_FILES, (True, False), (None, 1, 256, 65535)):
        key = warmpix.Key.of(_FILES[name], exif=exif, store_size=size)
        keys[f"{name}, exif={exif}, store_size={size}"] = key
    return keys


def describe_boxes():
    return {
        f"{bounds}, seed {seed}, size {size}": str(box)
        for bounds in _BOUNDS
        for seed, size, box in zip(
            _SEEDS, _SIZES, warmpix.RandomBoxes(_SEEDS, **bounds).draw(_SIZES).tolist(), strict=True
        )
    }
