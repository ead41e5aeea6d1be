"""What every loader must make, and the timing of contenders that work ahead of their consumer.

A feed is an endless iterator over batches.
"""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import recipes
from benchmarks.speed.contenders import check

SIDE, MEAN, STD = recipes.SIDE, recipes.MEAN, recipes.STD
SIDES = {  # of each recipe's views
    "crop_and_flip": [SIDE],
    "rand_augment": [SIDE],
    "multi_crop": [SIDE] * 2 + [recipes.SMALL_SIDE] * recipes.SMALL_CROPS,
}
PREFETCH = 2  # batches; the default of both loaders
PACE = 5000  # images a second

# More batches than a feed has ready when its turn begins, though it makes two in each call.
_HEAD_START = 2 * (PREFETCH + 2)
_LEAST_TIMED, _LEAST_PACED = 12, 8


def skip(feed, batches):
    for _ in range(batches):
        next(feed)


def wait_for_stream(device):
    import torch

    if device == "cuda":
        torch.cuda.current_stream().synchronize()


def check_batch(images, batch, device):
    found = tuple(images.shape), str(images.dtype), images.device.type
    check(found == ((batch, 3, SIDE, SIDE), "torch.float32", device), f"a batch is {found}")
    lowest, highest = float(images.min()), float(images.max())
    check(-2.2 < lowest < highest < 2.7, f"a batch has values from {lowest} to {highest}")


def check_views(views, batch, sides, device):
    """For augmented batches, whose values have no bounds."""
    views = views if isinstance(views, list) else [views]
    found = [(tuple(view.shape), str(view.dtype), view.device.type) for view in views]
    expected = [((batch, 3, side, side), "torch.float32", device) for side in sides]
    check(found == expected, f"a batch is {found}")
    check(all(0 < float(view.std()) < 3 for view in views), "a batch is blank, or not normalised")


def endless_sampler(dataset):
    import torch

    return torch.utils.data.RandomSampler(dataset, num_samples=1 << 40)


def rate(feed, batch, device, seconds, workers=0, joined=1):
    """Images a second in the steady state, until the last is ready on torch's stream.

    `workers` have two batches ready each, and deliver in waves, of which whole ones are timed.
    A loader may make `joined` small batches in place of each that it has ready.
    """
    ahead = _HEAD_START * joined + 2 * workers
    skip(feed, ahead)
    wait_for_stream(device)
    start, taken = time.perf_counter(), 0
    while taken < max(_LEAST_TIMED, 3 * workers) or time.perf_counter() < start + seconds:
        skip(feed, workers or 1)
        taken += workers or 1
    wait_for_stream(device)
    each = (time.perf_counter() - start) / taken
    # The feed works ahead, and must not in another's turn.
    time.sleep(ahead * each)
    return {"rate": batch / each}


class LoneInputs:
    """Times `make([file])`, a processor's call, on one new file after another. Each is awaited."""

    def __init__(self, make, images, device):
        self._make, self._device = make, device
        self._files = map(images.copy, itertools.count())
        check_views(make([next(self._files)])["pixel_values"], 1, [SIDE], device)
        self.rate(0)

    def rate(self, seconds):
        elapsed = count = 0
        while count < _LEAST_TIMED or elapsed < seconds:
            file, start = next(self._files), time.perf_counter()
            self._make([file])
            wait_for_stream(self._device)
            elapsed, count = elapsed + time.perf_counter() - start, count + 1
        return {"rate": count / elapsed, "count": count}


def _tiny_calls(device, go_on):
    """Hundreds of torch calls a second."""
    import torch

    value = torch.zeros(16, device=device)
    start = time.perf_counter()
    for hundreds in itertools.count(1):
        for _ in range(100):
            value.add_(1)
        if not go_on():
            wait_for_stream(device)
            return hundreds / (time.perf_counter() - start)


def _tiny_calls_alone(device, seconds):
    end = time.perf_counter() + seconds
    return _tiny_calls(device, lambda: time.perf_counter() < end)


def _take_at_pace(feed, batches, period):
    start = time.perf_counter()
    for number in range(1, batches + 1):
        next(feed)
        time.sleep(max(start + number * period - time.perf_counter(), 0))


def speed_left(feed, batch, device, seconds):
    """The share of its speed that a loop keeps while another thread takes images at `PACE`."""
    period = batch / PACE
    batches = max(_LEAST_PACED, round(2 * seconds / period))
    before = _tiny_calls_alone(device, seconds / 2)
    with ThreadPoolExecutor(1) as thread:
        start = time.perf_counter()
        taking = thread.submit(_take_at_pace, feed, batches, period)
        beside = _tiny_calls(device, lambda: not taking.done())
        taking.result()
    skip(feed, PREFETCH)  # takes no time, unless the feed has lived off its head start
    each = (time.perf_counter() - start) / batches
    time.sleep(PREFETCH * each)
    alone = (before + _tiny_calls_alone(device, seconds / 2)) / 2
    return {"speed left": beside / alone, "pace": period / each, "calls alone": 100 * alone}
