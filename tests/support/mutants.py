"""The check that damaged files give Pillow's pixels or a named error, and harm no good ones.

    python -m tests.support.mutants DEVICE COUNT [SEED [KIND]]

DEVICE is cpu, cuda:N, emulated, or sanitized: emulated, under ASan (to be preloaded) and UBSan.
KIND is sequential, progressive or png; without it there are both kinds of JPEG.
"""

import faulthandler
import multiprocessing
import random
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import warmpix
from tests.support import damage, png_damage, png_writer
from tests.support.emulated import EmulatedDevice
from tests.support.images import assert_same, reference
from tests.support.pipeline import expected_batch
from warmpix.settings import usable_cores

BATCH = 100
MOST_PROCESSES = 8  # each has a CUDA context, and they take turns on the GPU
HANG_SECONDS = 120


def check_mutant(engine, host, data, result):
    if result.error is not None:
        assert isinstance(result.error, warmpix.SourceError)
        return result.error.code
    got = engine.get(result.key).numpy()
    assert_same(got, lenient_reference(data, host), f"from {result.decoder} for {data.hex()}")
    return result.decoder


def lenient_reference(data, host):
    """We promise more than Pillow for a missing end marker, and for EXIF that it chokes on.
    Deep greyscale is not Pillow's either, so a PNG is compared with the engine's own Pillow."""
    if data.startswith(png_writer.SIGNATURE):
        return host.get(data).numpy()
    try:
        return reference(data)
    except Exception:
        return host.get(data).numpy()


def run(engine, count, seed, progress=lambda: None, kind=None):
    """Decodes `count` mutants in batches with good files. Returns how each ended."""
    rng = random.Random(seed)
    good = damage.originals() + damage.progressive_originals()[:3]
    if kind == "png":
        good = good[:2] + png_damage.originals()[-6:]
    expected = [reference(data) for data in good]
    outcomes, host = Counter(), warmpix.Engine("cpu", 0, pillow_threads=1)
    for first in range(0, count, BATCH):
        progress()
        engine.clear()
        files = damage.mutants(rng, min(BATCH, count - first), kind)
        half = len(files) // 2
        results = engine.add([*files[:half], *good, *files[half:]])
        for pixels in expected:
            assert_same(engine.get(results.pop(half).key).numpy(), pixels)
        spec = warmpix.Transform(resize=rng.randint(1, 50), crop=9, filter="bicubic")
        assert_same(engine.batch(good, spec).numpy(), expected_batch(good, spec))
        outcomes.update(
            check_mutant(engine, host, *two) for two in zip(files, results, strict=True)
        )
    host.close()
    return outcomes


def _rewind_watchdog():
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)


def _run_share(device, count, seed, kind):
    warnings.simplefilter("ignore")
    if device in ("emulated", "sanitized"):
        device = EmulatedDevice(sanitize=device == "sanitized")
    with warmpix.Engine(device, "256MiB", max_pixels=1 << 20, pillow_threads=2) as engine:
        outcomes = run(engine, count, seed, _rewind_watchdog, kind)
    faulthandler.cancel_dump_traceback_later()
    return outcomes


def main(device, count, seed=0, kind=None):
    """The files depend on the count and the seed, and not on the number of cores."""
    count = int(count)
    shares = min(MOST_PROCESSES, -(-count // (10 * BATCH)))
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(shares, usable_cores()), spawn) as processes:
        futures = [
            processes.submit(_run_share, device, (count + i) // shares, f"{seed}/{i}", kind)
            for i in range(shares)
        ]
        print(dict(sum((future.result() for future in futures), Counter())))


if __name__ == "__main__":
    main(*sys.argv[1:])
