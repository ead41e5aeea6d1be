"""Runs warmpix and its peers in alternating rounds, and writes the results as JSON.

CORPUS has the folders `photos`, `large` and `web`. The command fails if a row could not be measured
or gave wrong pixels, but not for a missed target.
"""

import argparse
import json
import platform
import signal
import subprocess
import sys
import tempfile
import time
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.common import BATCH
from benchmarks.speed import rows, tables
from benchmarks.speed.contenders import CORES
from benchmarks.speed.inputs import ImageSet
from benchmarks.speed.rounds import Contest
from benchmarks.speed.verdicts import judge


def _positive(kind):
    def positive(text):
        if not kind(text) > 0:
            raise ValueError
        return kind(text)

    return positive


def parse_arguments():
    """The options, and the groups of the chosen rows."""
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add, count, duration = parser.add_argument, _positive(int), _positive(float)
    add("corpus", type=Path, metavar="CORPUS")
    add("--baseline", type=Path, metavar="DIR", help="an earlier build, which has DIR/warmpix")
    add("--rows", default="*", help="names or patterns, with commas, such as 'loader-*,png'")
    add("--out", type=Path, default=Path("build/speed.json"))
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the code out")
    add("--rounds", type=count, default=5)
    add("--seconds", type=duration, default=0.15, help="least time of a side in one round")
    add("--timeout", type=duration, default=60, help="seconds for any one step of a contender")
    add("--batch", type=count, default=BATCH)
    add("--files", type=count, default=100_000, help="for the memory rows")
    add("--entries", type=count, default=2_000_000, help="for the scale rows")
    args = parser.parse_args()

    if args.baseline:
        args.baseline = args.baseline.resolve()
        if not (args.baseline / "warmpix/__init__.py").is_file():
            parser.error(f"{args.baseline} holds no warmpix")
    groups, chosen = rows.groups(args.batch, args.files, args.entries), set()
    names = [row.name for group in groups for row in group]
    for pattern in args.rows.split(","):
        if not (matches := {name for name in names if fnmatch(name, pattern)}):
            parser.error(f"no row is called {pattern!r}; there are {', '.join(names)}")
        chosen |= matches
    groups = [[row for row in group if row.name in chosen] for group in groups]
    return args, list(filter(None, groups))


def describe_machine(device):
    name = "No GPU"
    if device == "cuda":
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        try:
            name = subprocess.check_output(command, text=True, timeout=20).partition("\n")[0]
        except (OSError, subprocess.SubprocessError) as error:
            raise SystemExit(f"found no GPU ({error}); --device cpu needs none") from None
    return {"device": name, "cores": CORES, "python": platform.python_version()}


def make_sets(sides, args, scratch):
    sets = {}
    for name in dict.fromkeys(side.images for side in sides):
        sets[name] = ImageSet.load(name, args.corpus, args.batch, scratch)
        stored = [side.batches for side in sides if side.images == name and side.on_disk]
        sets[name].write(max(stored, default=0))
        if packed := [s.batches for s in sides if s.images == name and s.has_shards]:
            sets[name].write_shards(max(packed))
        if masked := [s.batches for s in sides if s.images == name and s.has_masks]:
            sets[name].write_masks(max(masked))
    return sets


def measure(args, groups, contest, scratch):
    """Yields the judged rows of each group."""
    sides = [side for group in groups for side in contest.sides(group)]
    for side in sides:
        contest.process(side)
    sets = make_sets(sides, args, scratch)
    for side in sides:
        if side.own_process:
            contest.open(side, sets)
    for group in groups:
        records = contest.run(group, sets, args.rounds, args.seconds)
        yield [judge(row, records) for row in group]


def show(row, seconds):
    cells = list(tables.cells(row).items())[1:]
    figures = "; ".join(f"{heading} {text}" for heading, text in cells if text)
    print(f"[{seconds:3.0f} s] {row['name']}: {figures}", flush=True)
    for problem in row["problems"]:
        print(f"        {problem}", flush=True)


def save(results, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{path.name}.part")
    unfinished.write_text(json.dumps(results, indent=1, default=str) + "\n")
    unfinished.replace(path)


def main():
    start = time.monotonic()
    args, groups = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    contest = Contest(args.device, args.baseline, args.timeout)
    results = {"machine": describe_machine(args.device), "options": vars(args)}
    results |= {"versions": contest.versions, "seconds": 0, "rows": []}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for judged in measure(args, groups, contest, scratch):
                results["rows"] += judged
                results["seconds"] = time.monotonic() - start
                save(results, args.out)
                for row in judged:
                    show(row, results["seconds"])
        finally:
            contest.stop()
    print(f"wrote {args.out}")
    if len({v["compiled"] for v in contest.versions.values() if "compiled" in v}) > 1:
        print("only one of the two builds has its C helper, so they do not compare")
    if failed := [row["name"] for row in results["rows"] if row["outcome"] == "failed"]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
