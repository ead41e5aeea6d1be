"""An unchanged ResNet-50 script on four cores, under `warmpix run` and plainly."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile

from benchmarks.speed.process import ROOT
from benchmarks.training.common import write_tree

_CORES = 4
_PLAIN_STEPS = 8  # in a round, since they are slow: two from each worker


def _run(name, launcher, root, args, steps):
    """Prints the script's rate. Returns the digest of its first batches, and its standard error."""
    script = "-m", "benchmarks.training.script", root, args.device, args.batch, args.side, steps
    done = subprocess.run(
        [sys.executable, *launcher, *map(str, script)],
        cwd=ROOT,
        env=os.environ | ({"WARMPIX_DEVICE": "cpu"} if args.device == "cpu" else {}),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise SystemExit(f"{done.stderr}{name} failed")
    found = json.loads(done.stdout)
    rate, ceiling = statistics.median(found["rates"]), max(found["preloaded"])
    rounds = ", ".join(f"{one:,.0f}" for one in found["rates"])
    share = f"{rate / ceiling:.0%} of preloaded, {ceiling:,.0f}"
    print(f"{name}: {rate:,.0f} images/s ({rounds}), {share}", flush=True)
    return found["first"], done.stderr


def main(args):
    cores = sorted(os.sched_getaffinity(0))[:_CORES]
    os.sched_setaffinity(0, cores)  # and so the scripts, with their workers
    print(f"ResNet-50 on {len(cores)} cores, from files", flush=True)
    with tempfile.TemporaryDirectory() as root:
        write_tree(args.folder, root, args.files)
        launcher = "-m", "warmpix", "run", "--report"
        ours, report = _run("warmpix run", launcher, root, args, args.steps)
        torchs, _ = _run("plain torch", (), root, args, min(args.steps, _PLAIN_STEPS))
    counts = re.search(r"([\d,]+) images, 0 on the host", report)
    if not counts or int(counts[1].replace(",", "")) < 4 * args.steps * args.batch:
        raise SystemExit(f"{report}not every image was recorded")
    if ours != torchs:
        raise SystemExit("the first batches differ from torch's")
    print(f"{counts[0]}, and the first batches equal torch's")
