"""GPU time of each kernel, for one batch launched whole: python -m benchmarks.kernels FOLDER..."""

import statistics
import sys
from collections import defaultdict
from contextlib import closing

import cupy
import numpy as np

import warmpix
from benchmarks.common import batch_size_for, fresh_batch, read_folder
from warmpix.device import Scratch
from warmpix.device.base import aligned
from warmpix.sources.files import Files

# Holds the stream back while the host queues, so that no interval includes a wait for the host.
_DELAY = cupy.RawKernel(
    'extern "C" __global__ void delay() { for (auto t = clock64(); clock64() - t < 200000;); }',
    "delay",
)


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
        codec = engine._runtime.codec
        codec.kernels = {name: timed(name, kernel) for name, kernel in codec.kernels.items()}
        group = Files(files, list(map(len, files)), None, engine._runtime.paths)
        for _ in range(repeats):
            with closing(codec.inspect(group, exif=True)) as inspection:
                inspection.send(may_start_early=True)
                (work,), rejected = inspection.plan(np.arange(len(files)))
                sizes = list(map(aligned, (3 * work.sides.prod(axis=1)).tolist()))
                with Scratch(codec.device, sizes, inspection.stream) as targets:
                    inspection.begin(work)
                    inspection.decode(work, np.array(targets))
                    if rejected or inspection.verdicts(work, inspection.stream.record()):
                        raise SystemExit("the kernels declined a file")
    elapsed = cupy.cuda.get_elapsed_time
    return {name: statistics.median(elapsed(*e) for e in pairs) for name, pairs in events.items()}


def main(folders):
    for folder in folders:
        files = read_folder(folder)
        for count in (batch_size_for(files), 1):
            times = kernel_times(fresh_batch(files, count))
            total = sum(times.values())
            print(f"{folder}, batch {count}: {total:.3f} ms, {count / total * 1000:,.0f} images/s")
            print("  " + ", ".join(f"{name} {ms:.3f}" for name, ms in times.items()))


if __name__ == "__main__":
    main(sys.argv[1:])
