"""Times a program's own loader, in the same way with and without `install()`."""

import itertools
import math
import random
import time

from benchmarks.speed.contenders import check, feeds

_REPEATS = 100  # of the list of files, so that no GPU could cache the set
_LEAST_WAVES = 3  # batches from each worker
_LONGER = 10  # times the time of other turns, since a pass has a start and an end


def _tensors(batch):
    return (
        [t for part in batch for t in _tensors(part)] if type(batch) in (list, tuple) else [batch]
    )


class Passes:
    """Whole passes over some of the files, by workers that stay. Its batches are a `share` of the
    usual size.

    A pass is timed from when the idle workers get their first indices until its last batch is ready
    on the device. So nothing is made ahead of the clock, and nothing runs between turns.
    """

    def __init__(self, work, images, device, cleanup, program, workers, share=1):
        import torch

        from benchmarks import programs

        files = images.paths(work.batches)
        if work.has_masks:
            files = list(zip(files, images.mask_paths(work.batches), strict=True))
        self.batch, self._device = math.ceil(images.batch * share), device
        self._workers, self._waves = workers, _LEAST_WAVES
        self._order = itertools.cycle(random.Random(0).sample(range(len(files)), len(files)))
        self.notes, self.taken = {"workers": workers, "batch": self.batch}, 0
        self._feed = getattr(programs, program)(files * _REPEATS, self.batch, workers, device)
        self.loader = getattr(self._feed, "loader", self._feed)  # within timm's prefetcher
        cleanup.callback(vars(self).clear)  # which ends the workers
        random.seed(0)  # for the erasing in timm's prefetcher
        torch.manual_seed(0)
        self.first = [[tensor.cpu() for tensor in batch] for batch in self._pass(2)]
        check(all(batch[0].std() > 0 for batch in self.first), "a batch is blank")

    def _pass(self, batches):
        indices = list(itertools.islice(self._order, batches * self.batch))
        self.loader.batch_sampler.sampler = indices
        for batch in self._feed:
            tensors = [tensor.to(self._device, non_blocking=True) for tensor in _tensors(batch)]
            self.taken += len(tensors[0])
            yield tensors

    def _time(self, waves):
        """The images of a pass, and its seconds."""
        before, start = self.taken, time.perf_counter()
        for _ in self._pass(waves * self._workers):
            pass
        feeds.wait_for_stream(self._device)
        return self.taken - before, time.perf_counter() - start

    def warm_up(self):
        self._time(1)

    def turn(self, seconds):
        """A pass that was too short only sets the length of the next."""
        while True:
            count, elapsed = self._time(self._waves)
            if elapsed >= _LONGER * seconds * 2 / 3:
                return {"rate": count / elapsed, "count": count}
            self._waves = math.ceil(self._waves * _LONGER * seconds / elapsed)
