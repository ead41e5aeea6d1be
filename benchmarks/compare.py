"""warmpix beside every installed peer, in one run.

    python -m benchmarks.compare FOLDER... [--out DIR] [--only NAME,NAME]

The first folder is also saved again as 4:2:0 at quality 85. Each contender has the GPU to itself,
in a process of its own. Writes results.json and, if matplotlib is installed, chart.svg.
"""

import argparse
import importlib
import io
import json
import multiprocessing
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import Images, read_folder

CONTENDERS = {
    "warmpix": "ours",
    "warmpix-nvjpeg": "ours_nvjpeg",
    "nvjpeg": "nvjpeg",
    "dali": "dali",
    "nvimgcodec": "nvimgcodec",
    "torchvision": "torchvision",
    "pynvjpeg": "pynvjpeg",
    "pillow": "pillow",
}
SECONDS_EACH = 120


def against_pillow(files, decoded):
    worst = []
    for data, got in zip(files, decoded, strict=True):
        expected = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
        worst.append(int((np.maximum(got, expected) - np.minimum(got, expected)).max()))
    return {"equal": worst.count(0), "of": len(files), "largest difference": max(worst)}


def run_contender(name, sets, path):
    """Appends a line for each measurement, so that a crash loses only the rest."""
    with open(path, "a", buffering=1) as log:
        try:
            measure = importlib.import_module(f"benchmarks.contenders.{CONTENDERS[name]}").measure
            for label, folder in sets.items():
                images = Images(folder)
                for work, settings, value in measure(images):
                    value = against_pillow(images.files, value) if "pixels" in work else value
                    row = {"set": label, "work": work, "contender": name, "settings": settings}
                    print(json.dumps(row | {"value": value}), file=log)
        except ImportError as error:
            print(f"{name} is left out: {error}")


def best_of(rows):
    """By set and work, each contender's best row."""
    best = {}
    for row in rows:
        contenders = best.setdefault((row["set"], row["work"]), {})
        if (
            row["contender"] not in contenders
            or row["value"] > contenders[row["contender"]]["value"]
        ):
            contenders[row["contender"]] = row
    return best


def draw(results, path):
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    panels = {key[0]: rows for key, rows in best_of(results["rows"]).items() if key[1] == "cold"}
    figure, axes = pyplot.subplots(
        1, len(panels), figsize=(4.2 * len(panels), 3.2), squeeze=False, layout="constrained"
    )
    for plot, (label, rows) in zip(axes[0], panels.items(), strict=True):
        names = sorted(rows, key=lambda name: rows[name]["value"])
        colours = ["#d9480f" if name.startswith("warmpix") else "#adb5bd" for name in names]
        plot.bar_label(
            plot.barh(names, [rows[n]["value"] for n in names], color=colours),
            fmt="{:,.0f}",
            padding=3,
        )
        plot.set(title=label, xticks=[])
        plot.margins(x=0.25)
        plot.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Cold decoding, images per second, {results['gpu']}")
    figure.savefig(path)


def report(rows):
    for (label, work), contenders in best_of(rows).items():
        values = {name: row["value"] for name, row in contenders.items()}
        if "pixels" not in work:
            unit = 1e6 if work == "latency" else 1
            values = {name: f"{value * unit:,.0f}" for name, value in values.items()}
        heading = "latency in us" if work == "latency" else work
        print(
            f"{label}, {heading}: " + "; ".join(f"{name} {value}" for name, value in values.items())
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--only", default=",".join(CONTENDERS))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for number, data in enumerate(read_folder(args.folders[0])):
            image = Image.open(io.BytesIO(data)).convert("RGB")
            image.save(f"{scratch}/{number}.jpg", quality=85, subsampling="4:2:0")
        sets = {folder.name: folder for folder in args.folders} | {
            f"{args.folders[0].name} 4:2:0": scratch
        }
        log = Path(scratch, "rows")
        for name in args.only.split(","):
            process = multiprocessing.get_context("spawn").Process(
                target=run_contender, args=(name, sets, log)
            )
            process.start()
            process.join(SECONDS_EACH)
            if process.exitcode != 0:
                print(f"{name} did not finish")
                process.kill()
        rows = [json.loads(line) for line in log.read_text().splitlines()]
    gpu = subprocess.getoutput("nvidia-smi -i 0 --query-gpu=name --format=csv,noheader")
    results = {"gpu": gpu, "rows": rows}
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "results.json").write_text(json.dumps(results, indent=1))
    report(rows)
    with suppress(ImportError):
        draw(results, args.out / "chart.svg")


if __name__ == "__main__":
    main()
