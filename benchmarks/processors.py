"""Models' inputs from JPEG bytes, cold: python -m benchmarks.processors CORPUS [--six]

`Processor` against transformers' own processor on the same device, after torchvision's decoder.
They take turns, and each batch has files that the cache has not seen. `--six` takes six larger
models in place of CLIP and Qwen2-VL.
"""

import argparse
import statistics
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from torchvision.io import ImageReadMode, decode_jpeg

import warmpix
from benchmarks.common import BATCH, fresh_batch, median_seconds, read_folder
from warmpix.device import open_device
from warmpix.torch import Processor

MODELS = {"CLIP": "CLIPImageProcessor", "Qwen2-VL": "Qwen2VLImageProcessor"}
CACHE_SIZE = "2GiB"
IN_A_ROW = 6
BATCH_OF_SIX = 64
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
# At the sizes of real models: the class, its settings, and the keywords of its call.
SIX = {
    "Gemma 3": (
        "Gemma3ImageProcessor",
        {"size": {"height": 896, "width": 896}},
        {
            "do_pan_and_scan": True,
            "pan_and_scan_min_crop_size": 256,
            "pan_and_scan_max_num_crops": 4,
            "pan_and_scan_min_ratio_to_activate": 1.2,
        },
    ),
    "Qwen3-VL": (
        "Qwen2VLImageProcessor",
        {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 1 << 24}, **_HALF},
        {},
    ),
    "SmolVLM": (
        "SmolVLMImageProcessor",
        {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
        {},
    ),
    "LLaVA-OneVision": ("LlavaOnevisionImageProcessor", _HALF, {}),
    "DINOv3": ("DINOv3ViTImageProcessor", {}, {}),
    "Depth Anything": (
        "DPTImageProcessor",
        {"size": {"height": 518, "width": 518}, "keep_aspect_ratio": True, "ensure_multiple_of": 14}
        | _IMAGENET,
        {"return_tensors": None},  # a list, as their sizes differ
    ),
}


def as_samples(images, reference):
    """SmolVLM would take a flat list for the images of one sample."""
    return [[one] for one in images] if hasattr(reference, "do_image_splitting") else images


def with_torchvision(reference, device, arguments):
    def run(files):
        encoded = [torch.frombuffer(data, dtype=torch.uint8) for data in files]
        images = decode_jpeg(encoded, ImageReadMode.RGB, device)
        return reference(as_samples(images, reference), device=device, **arguments)

    return run


def rate_of(make_inputs, files, args, in_a_row):
    """The host waits for the GPU after so many batches."""

    def run(*batches):
        for batch in batches:
            make_inputs(batch)
        if args.device != "cpu":
            torch.cuda.synchronize(args.device)

    def prepare():
        return [fresh_batch(files, args.batch) for _ in range(in_a_row)]

    return in_a_row * args.batch / median_seconds(run, prepare, args.seconds, warm_up=1, least=2)


def compare(name, reference, engine, files, args, **arguments):
    arguments = {"return_tensors": "pt"} | arguments
    processor = Processor(reference, engine, **arguments)
    contenders = [
        lambda batch: processor(as_samples(batch, reference)),
        with_torchvision(reference, args.device, arguments),
    ]
    contenders[0](fresh_batch(files, 1))  # its first call is checked on the host
    for in_a_row in (1,) if args.six else (1, IN_A_ROW):
        rounds = [
            [rate_of(each, files, args, in_a_row) for each in contenders]
            for _ in range(args.rounds)
        ]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        ratios = sorted(a / b for a, b in rounds)
        print(
            f"{name}, {in_a_row} in a row: warmpix {ours:,.0f} and transformers {theirs:,.0f} "
            f"images a second, {statistics.median(ratios):.1f} times "
            f"({ratios[0]:.1f} to {ratios[-1]:.1f})",
            flush=True,
        )
    if (report := processor.report())["on_host"]:
        print(f"{name}: {report}")


def counting_device(device, launches):
    def counted(name, kernel):
        return lambda *args, **options: (launches.update([name]), kernel(*args, **options))[1]

    load = device.load
    device.load = lambda program: {name: counted(name, k) for name, k in load(program).items()}
    return device


def count_launches(references, device, files, batch):
    """On an engine of its own, since counting takes time."""
    launches = Counter()
    with warmpix.Engine(counting_device(device, launches), CACHE_SIZE) as engine:
        for name, reference in references.items():
            processor, counts = Processor(reference, engine), []
            for size in (max(batch // 4, 1), batch):
                for _ in range(2):  # the first also has the processor's check
                    launches.clear()
                    processor(fresh_batch(files, size))
                counts.append(f"{launches.total()} for {size} images")
            print(f"{name}, launches with decoding: {', '.join(counts)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="has the folder photos")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--six", action="store_true", help=", ".join(SIX))
    parser.add_argument("--batch", type=int, help=f"{BATCH}, or {BATCH_OF_SIX} with --six")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.15, help="of each turn")
    args = parser.parse_args()
    args.batch = args.batch or (BATCH_OF_SIX if args.six else BATCH)
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    files = read_folder(args.corpus / "photos")
    references = {name: getattr(transformers, kind)() for name, kind in MODELS.items()}
    with warmpix.Engine(args.device, CACHE_SIZE) as engine:
        print(f"{engine.description}, transformers {transformers.__version__}")
        if args.six:
            for name, (kind, settings, arguments) in SIX.items():
                reference = getattr(transformers, kind)(**settings)
                compare(name, reference, engine, files, args, **arguments)
            return
        for name, reference in references.items():
            compare(name, reference, engine, files, args)
        assert engine.stats()["hits"] == 0
        budget = engine.settings.scratch_budget
    count_launches(references, open_device(args.device, budget), files, args.batch)


if __name__ == "__main__":
    main()
