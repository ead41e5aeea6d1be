"""warmpix beside every installed peer, in one run.

    python -m benchmarks.compare FOLDER... [--out DIR] [--only NAME,NAME]

The first folder is also saved again as 4:2:0 at quality 85. Each contender has the GPU to itself,
in a process of its own. Writes results.json and chart.svg. Fails if a contender is installed and
does not finish.
"""

import argparse
import importlib
import io
import json
import multiprocessing
import subprocess
import sys
import tempfile
from importlib.util import find_spec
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
SECONDS_FOR_A_SET = 60
ABSENT = 3  # an exit status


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
            for label, images in sets.items():
                for work, settings, value in measure(images):
                    value = against_pillow(images.files, value) if "pixels" in work else value
                    row = {"set": label, "work": work, "contender": name, "settings": settings}
                    print(json.dumps(row | {"value": value}), file=log)
        except ImportError as error:
            print(f"{name} is left out: {error}")
            sys.exit(ABSENT)


def run_all(names, sets):
    """The rows, and how each contender's run ended."""
    outcomes = {}
    with tempfile.NamedTemporaryFile("r") as log:
        for name in names:
            process = multiprocessing.get_context("spawn").Process(
                target=run_contender, args=(name, sets, log.name)
            )
            process.start()
            process.join(SECONDS_FOR_A_SET * len(sets))
            endings = {0: "finished", ABSENT: "absent", None: "timed out"}
            outcomes[name] = endings.get(process.exitcode, "failed")
            process.kill()
        return [json.loads(line) for line in log], outcomes


def read_sets(folders):
    labels = [folder.name for folder in folders]
    if "" in labels or len(set(labels)) < len(labels):
        labels = list(map(str, folders))
    sets = {label: read_folder(folder) for label, folder in zip(labels, folders, strict=True)}
    sets[f"{labels[0]} 4:2:0"] = list(map(saved_again, sets[labels[0]]))
    return {label: Images(files) for label, files in sets.items()}


def saved_again(data):
    file = io.BytesIO()
    Image.open(io.BytesIO(data)).convert("RGB").save(file, "JPEG", quality=85, subsampling="4:2:0")
    return file.getvalue()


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

    pyplot.rcParams.update({"svg.fonttype": "none", "text.parse_math": False})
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
    names = args.only.split(",")
    if unknown := set(names) - set(CONTENDERS):
        parser.error(f"no contender is called {min(unknown)!r}; there are {', '.join(CONTENDERS)}")
    sets = read_sets(args.folders)
    args.out.mkdir(parents=True, exist_ok=True)
    rows, outcomes = run_all(dict.fromkeys(names), sets)
    status, gpu = subprocess.getstatusoutput(
        "nvidia-smi -i 0 --query-gpu=name --format=csv,noheader"
    )
    results = {"gpu": "no GPU" if status else gpu, "contenders": outcomes, "rows": rows}
    report(rows)
    table, chart = args.out / "results.json", args.out / "chart.svg"
    table.write_text(json.dumps(results, indent=1))
    print(f"wrote {table}")
    chart.unlink(missing_ok=True)
    if not find_spec("matplotlib"):
        print('the chart needs matplotlib: pip install ".[benchmark]"')
    elif rows:
        draw(results, chart)
        print(f"wrote {chart}")
    if unfinished := [
        f"{n} {end}" for n, end in outcomes.items() if end not in ("finished", "absent")
    ]:
        sys.exit(", ".join(unfinished))
    if not rows:
        sys.exit("none of the contenders is installed")


if __name__ == "__main__":
    main()
