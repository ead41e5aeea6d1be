"""GPU time of each kernel, for one batch launched whole: python -m benchmarks.kernels CORPUS"""

import statistics
import sys
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import cupy
import numpy as np

import warmpix
from benchmarks.common import BATCH
from benchmarks.speed.inputs import ImageSet
from warmpix.codecs.ingest import StagedFiles
from warmpix.device import Scratch
from warmpix.device.base import aligned
from warmpix.sources.files import Files
from warmpix.sources.keys import Options

# Holds the stream back while the host queues, so that no interval includes a wait for the host.
_DELAY = cupy.RawKernel(
    'extern "C" __global__ void delay() { for (auto t = clock64(); clock64() - t < 200000;); }',
    "delay",
)


def _decode(device, decoding, plan):
    declined = plan.rejected
    for work in plan.rounds:
        sizes = list(map(aligned, (3 * work.sides.prod(axis=1)).tolist()))
        with Scratch(device, sizes, decoding.stream) as targets:
            decoding.begin(work)
            decoding.decode(work, np.array(targets))
            declined |= decoding.rejections(work, decoding.stream.record())
    if declined:
        raise SystemExit(f"the kernels declined files: {declined}")
    for slow in plan.slow:
        with closing(slow):
            slow.start(0)
            _decode(device, slow, slow.plan())


def kernel_times(files, repeats=9):
    """Median milliseconds by kernel. The kernels run one at a time here."""
    events = defaultdict(list)

    def timed(name, kernel):
        def launch(stream, *args, **options):
            cupy.cuda.runtime.deviceSynchronize()
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            _DELAY.kernel((1,), (1,), (), 0, stream)
            cupy.cuda.runtime.eventRecord(start.ptr, stream.ptr)
            kernel(stream, *args, **options)
            cupy.cuda.runtime.eventRecord(end.ptr, stream.ptr)
            events[name].append((start, end))

        return launch

    with warmpix.Engine("cuda:0", 0, scratch_budget="16GiB") as engine:
        codec, ingest = engine._runtime.codec, engine._runtime.ingest
        (png := engine._runtime.png).compile()
        for kernels in codec.kernels, ingest.kernels, png.header_kernels, png.kernels:
            kernels.update({name: timed(name, kernel) for name, kernel in kernels.items()})
        group = Files(files, list(map(len, files)), None, engine._runtime.paths)
        for _ in range(repeats):
            staged = StagedFiles(ingest, group)
            with closing(staged), closing(codec.inspect(staged, Options())) as inspection:
                staged.send()
                inspection.read_headers(may_start_early=True)
                plan = inspection.plan(np.arange(len(files)))
                _decode(codec.device, inspection, plan._replace(rejected={}))
                _decode(codec.device, None, png.take_over(staged, Options(), plan.rejected))
    elapsed = cupy.cuda.get_elapsed_time
    return {name: statistics.median(elapsed(*e) for e in pairs) for name, pairs in events.items()}


def show(name, files):
    times = kernel_times(files)
    total = sum(times.values())
    print(f"{name}, batch {len(files)}: {total:.3f} ms, {len(files) / total * 1000:,.0f} images/s")
    print("  " + ", ".join(f"{kernel} {ms:.3f}" for kernel, ms in times.items()))


def main(corpus):
    for name in (
        "photos",
        "large",
        "one photo",
        "progressive",
        "one progressive",
        "large progressive",
        *("png", "one png", "generated", "screenshots", "masks"),
    ):
        batch = BATCH // 2 if name == "screenshots" else BATCH  # or they would be cut into parts
        images = ImageSet.load(name, Path(corpus), batch, "")
        show(name, list(map(images.copy, range(images.batch))))


if __name__ == "__main__":
    main(sys.argv[1])
