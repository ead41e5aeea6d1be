"""Checked reads from many streams against a small cache: python -m benchmarks.stress [READS]

Eight threads, each on its own stream, read from a working set ten times the cache. A kernel
compares every byte with Pillow's. Now and then a stream is held back, so that its reads are
still queued when their entries are evicted.
"""

import io
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
from PIL import Image

import warmpix

THREADS, IMAGES, BATCH, LEASED = 8, 2000, 250, 10

_KERNELS = cupy.RawModule(
    code="""
extern "C" __global__ void compare(const long long* jobs, unsigned long long* counts) {
  const long long* job = jobs + 3 * blockIdx.x;
  for (long long i = threadIdx.x; i < job[2]; i += blockDim.x)
    if (((const char*)job[0])[i] != ((const char*)job[1])[i]) atomicAdd(counts + 1, 1);
  if (threadIdx.x == 0) atomicAdd(counts, 1);
}
extern "C" __global__ void delay() { for (auto t = clock64(); clock64() - t < 40000000;); }
"""
)


def working_set():
    rng = np.random.default_rng(0)
    for number in range(IMAGES):
        coarse = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8))
        file = io.BytesIO()
        coarse.resize(rng.integers(24, 160, 2).tolist()).save(
            file, "JPEG", progressive=number % 200 == 199
        )
        yield file.getvalue(), cupy.asarray(np.asarray(Image.open(file)))


def reader(engine, files, expected, seed, reads):
    """Returns the images compared, and the wrong bytes among them."""
    compare, delay = _KERNELS.get_function("compare"), _KERNELS.get_function("delay")
    rng = np.random.default_rng(seed)
    weights = 1 / np.arange(1, IMAGES + 1)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        counts = cupy.zeros(2, cupy.uint64)
        for picks in rng.choice(
            IMAGES, (reads // BATCH, BATCH), p=weights / weights.sum()
        ).tolist():
            if rng.random() < 0.2:
                delay((1,), (1,), ())
            images = engine.read([files[pick] for pick in picks[LEASED:]], stream=stream)
            images[:0] = [engine.get(files[pick], stream=stream) for pick in picks[:LEASED]]
            jobs = [
                (image._address, expected[pick].data.ptr, expected[pick].nbytes)
                for image, pick in zip(images, picks, strict=True)
            ]
            compare((BATCH,), (256,), (cupy.asarray(jobs, cupy.int64), counts))
            del images
        return counts.get()


def main(reads=1_000_000):
    files, expected = zip(*working_set(), strict=True)
    cupy.cuda.runtime.deviceSynchronize()
    start = time.perf_counter()
    cache_size = sum(pixels.nbytes for pixels in expected) // 10
    with warmpix.Engine("cuda:0", cache_size) as engine, ThreadPoolExecutor(THREADS) as threads:
        share = int(reads) // THREADS
        work = [threads.submit(reader, engine, files, expected, n, share) for n in range(THREADS)]
        checked, wrong = sum(future.result() for future in work).tolist()
        stats = engine.stats()
    print(f"{checked:,} reads checked, {wrong} wrong bytes, {time.perf_counter() - start:.0f} s")
    print({name: stats[name] for name in ("hits", "misses", "evictions", "rejections")})
    sys.exit(wrong > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
