"""Damaged files through the decoder's kernels, built as host C++ under ASan and UBSan.

    python -m tests.support.fuzz_kernels COUNT [SEED [KIND]]

KIND is sequential, progressive or png; without it there are both kinds of JPEG. A crash, a stray
access, a hang or a pixel that is not Pillow's ends the run, and leaves its batch in build/fuzz.
`replay FILE...` in place of COUNT decodes files one at a time, to tell which it was.
"""

import ctypes
import faulthandler
import itertools
import json
import os
import random
import subprocess
import sys
import time
import warnings
from collections import Counter
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np

import warmpix
from tests.support import damage
from tests.support.emulated import BUILD, EmulatedDevice, sanitizer_environment
from tests.support.images import assert_same
from tests.support.mutants import lenient_reference
from tests.support.png_writer import SIGNATURE
from warmpix.codecs.ingest import SMALL_BYTES, Ingest, StagedFiles
from warmpix.codecs.jpeg.codec import JpegCodec
from warmpix.codecs.limits import Limits
from warmpix.codecs.pillow.reading import jpeg_orientation
from warmpix.codecs.png.codec import PngCodec
from warmpix.core.images import CHANNELS
from warmpix.device import Completions, Scratch, Sizing, Transfers
from warmpix.sources.files import Files
from warmpix.sources.keys import Options, digests_of

FAILURES = BUILD.with_name("fuzz")
HANG_SECONDS = 120  # for one batch, which takes some tens of milliseconds
# A stray access shows only where it leaves an array, and a batch's files share theirs. So many
# batches are small, and only half start early, which leaves room to spare.
BATCH_SIZES = (1, 2, 3, 8, 50)
# The inbox decides the subsequences' size too.
OPTIONS = ({}, {"mode": "unchanged"}, {"background": (250, 9, 99)})
WAYS = list(itertools.product((False, True), (0, SMALL_BYTES), OPTIONS))


@contextmanager
def open_decoder():
    """The two codecs, an engine that has Pillow's pixels, and the way in for files."""
    device = EmulatedDevice(sanitize=True)
    completions = Completions(device)
    try:
        transfers = Transfers(device, completions, Sizing(1.1, 0), 64 << 20)
        limits = Limits(1 << 20, 1 << 20, 256)
        codec = JpegCodec(device, limits, 1 << 30, jpeg_orientation)
        png = PngCodec(device, limits, 1 << 30)
        png.compile()
        with warmpix.Engine("cpu", 0, pillow_threads=1) as host:
            yield codec, png, host, Ingest(transfers, uploads=True)
    finally:
        completions.close()


def run_plan(decoder, decoding, plan, files, options, stage="header"):
    (codec, _, host, _), ends = decoder, [f"{stage}: {why}" for why in plan.rejected.values()]
    for work in plan.rounds:
        shapes = np.column_stack((work.sides, CHANNELS[work.modes]))
        sizes = shapes.prod(axis=1).tolist()
        with Scratch(codec.device, sizes, decoding.stream) as targets:
            decoding.begin(work)
            decoding.decode(work, np.array(targets))
            doubts = decoding.rejections(work, decoding.stream.record())
            for place, shape, target, size in zip(work.places, shapes, targets, sizes, strict=True):
                ends.append(f"scan: {doubts[place]}" if place in doubts else "decoded")
                if place not in doubts:
                    got = np.frombuffer(ctypes.string_at(target, size), np.uint8).reshape(shape)
                    if files[place].startswith(SIGNATURE):
                        expected = host.get(files[place], **options).numpy()
                    else:
                        expected = lenient_reference(files[place], host)
                        got = np.broadcast_to(got, expected.shape)
                    assert_same(got, expected, f"in file {place}")
    for slow in plan.slow:
        with closing(slow):
            assert slow.start(0)
            ends += run_plan(decoder, slow, slow.plan(), files, options, "scan")
    return ends


def decode(decoder, files, way):
    """How each file ends: `header: REASON`, `scan: REASON` or `decoded`. `way` is one of WAYS."""
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    (codec, png, _, ingest), (early, small, options) = decoder, way
    codec.recent_misses = 100
    with mock.patch("warmpix.codecs.ingest.SMALL_BYTES", small):
        staged = StagedFiles(ingest, Files(files, list(map(len, files)), None, None))
    with closing(staged), closing(codec.inspect(staged, Options(**options))) as inspection:
        staged.send()
        inspection.read_headers(early)
        assert (staged.digests() == digests_of(files)).all()
        with nullcontext() if early else mock.patch.object(inspection, "_start_early"):
            plan = inspection.plan(np.arange(len(files)))
        _, rejected, slow = png.take_over(staged, Options(**options), plan.rejected)
        plan = plan._replace(rejected=rejected, slow=[*plan.slow, *slow])
        return run_plan(decoder, inspection, plan, files, options)


def batch_of(seed, number, kind):
    rng = random.Random(f"{seed}/{number}")
    return damage.mutants(rng, rng.choice(BATCH_SIZES), kind)


def work(count, seed, kind):
    """Names each batch before it starts, as a sanitizer's report ends the process."""
    outcomes, number = Counter(), 0
    with open_decoder() as decoder:
        while left := count - outcomes.total():
            print(number, flush=True)
            files = batch_of(seed, number, kind)[:left]
            outcomes.update(decode(decoder, files, WAYS[number % len(WAYS)]))
            number += 1
    print(json.dumps(outcomes))


def replay(paths):
    with open_decoder() as decoder:
        for path in paths:
            print(path, end=": ", flush=True)
            for way in WAYS:
                ends = decode(decoder, [Path(path).read_bytes()], way)
            print(*ends)


def run(count, seed, kind=""):
    """Returns how the files ended."""
    command = [sys.executable, "-m", __spec__.name, "work", str(count), str(seed), kind]
    done = subprocess.run(
        command, cwd=BUILD.parents[1], env=sanitizer_environment(), stdout=subprocess.PIPE
    )
    assert done.stdout, "the kernels did not build or load"
    last = json.loads(done.stdout.splitlines()[-1])
    if isinstance(last, int):
        FAILURES.mkdir(parents=True, exist_ok=True)
        suffix = "png" if kind == "png" else "jpg"
        for place, data in enumerate(batch_of(seed, last, kind)):
            (FAILURES / f"{seed}-{last}-{place:02}.{suffix}").write_bytes(data)
        raise AssertionError(f"a batch failed; its files are {FAILURES}/{seed}-{last}-*.{suffix}")
    done.check_returncode()
    return Counter(last)


def main(first, *rest):
    warnings.simplefilter("ignore")  # Pillow's, about damaged EXIF
    if first == "work":
        work(int(rest[0]), *rest[1:])
    elif first == "replay":
        if "libasan" not in os.environ.get("LD_PRELOAD", ""):
            os.execve(sys.executable, sys.orig_argv, sanitizer_environment())
        replay(rest)
    else:
        count, start = int(first), time.monotonic()
        outcomes = run(count, *rest or [0])
        for outcome, number in sorted(outcomes.items()):
            print(f"{number:9,} {outcome}")
        declined = sum(n for outcome, n in outcomes.items() if outcome.startswith("header"))
        print(
            f"{count:,} files in {time.monotonic() - start:.0f} s, with no fault; "
            f"{1 - declined / count:.0%} reached the entropy stage"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
