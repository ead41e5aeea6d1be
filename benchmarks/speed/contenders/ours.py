"""warmpix, through its public names only wherever an earlier build runs the same code."""

import dataclasses
import functools
import gc
import hashlib
import io
import itertools
import math
import os
import random
import shutil
import tarfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, redirect_stderr, suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

import warmpix
from benchmarks import recipes
from benchmarks.speed.contenders import CORES, check, feeds
from benchmarks.speed.contenders.passes import Passes
from benchmarks.speed.inputs import pillow_image

_SHORTER_SIDE = 256
_TO_MODEL = warmpix.Transform(
    resize=_SHORTER_SIDE,
    crop=feeds.SIDE,
    mean=feeds.MEAN,
    std=feeds.STD,
    dtype="float32",
    layout="NCHW",
)
_TO_MODEL_IN_HALVES = dataclasses.replace(_TO_MODEL, dtype="float16")
_COUNTERS = "hits", "misses", "decodes", "failures", "evictions", "rejections"
_CHECKED = 8  # images of a transformed batch
_REPEATS = 100  # of a list of files
_link_numbers = itertools.count()


def start(device, with_torch):
    """Imports torch as a training program would, and meets the costs of a first engine."""
    if with_torch and find_spec("torch"):
        import torch

        torch.zeros(1, device=device)
    warmpix.Engine(device, "1MiB").close()
    package = Path(warmpix.__file__).parent
    name = f"warmpix {warmpix.__version__}"
    return {"name": name, "folder": str(package), "compiled": any(package.rglob("*.so"))}


@functools.cache
def _pillow_digest(data):
    image = pillow_image(data)
    return (image.height, image.width, 3), hashlib.sha256(image.tobytes()).digest()


def _check_pixels(tensor, original):
    pixels = tensor.numpy()
    found = pixels.shape, hashlib.sha256(pixels.tobytes()).digest()
    check(found == _pillow_digest(original), "pixels differ from Pillow's")


def _check_transformed(got, original, may_be_flipped=False):
    """To within float16's rounding, which is far less than one level of a pixel."""
    image = pillow_image(original)
    size = [_SHORTER_SIDE * side // min(image.size) for side in image.size]
    left, top = (round((side - feeds.SIDE) / 2) for side in size)
    resized = np.asarray(image.resize(size, Image.Resampling.BILINEAR))
    cropped = resized[top : top + feeds.SIDE, left : left + feeds.SIDE]
    expected = ((cropped / 255 - feeds.MEAN) / feeds.STD).transpose(2, 0, 1)
    allowed = [expected, expected[..., ::-1]] if may_be_flipped else [expected]
    check(any(abs(got - one).max() < 2e-3 for one in allowed), "a batch differs from Pillow's")


def _check_thumbnail(file, original, side, quality):
    image, expected = pillow_image(original), io.BytesIO()
    size = [side * length // min(image.size) for length in image.size]
    pixels = np.asarray(image.resize(size, Image.Resampling.BILINEAR))
    Image.fromarray(pixels).save(expected, "JPEG", quality=quality)
    check(file == expected.getvalue(), "a file differs from Pillow's")


def _room_for(images, batches, cache=None):
    """A cache that holds all of the batches, or only `cache` of them."""
    size = images.decoded_bytes(batches)
    return size * cache // batches if cache and cache < batches else size * 5 // 4 + (1 << 20)


class _Work:
    def __init__(self, images, device, cleanup, cache_size):
        self._images, self._device = images, device
        self._engine = self._open_engine(cleanup, cache_size)
        self._counters = dict.fromkeys(_COUNTERS, 0)
        self.notes = {"cache bytes": cache_size}

    def _open_engine(self, cleanup, cache_size):
        return cleanup.enter_context(warmpix.Engine(self._device, cache_size, "lru"))

    def _wait(self):
        if self._device == "cuda":
            import cupy

            cupy.cuda.runtime.deviceSynchronize()

    def _counted(self):
        """The rise of each counter since the last call."""
        stats, before = self._engine.stats(), self._counters
        self._counters = {name: stats[name] for name in _COUNTERS}
        self.notes["decoders"] = stats["decodes_by_decoder"]
        return {name: stats[name] - before[name] for name in _COUNTERS}

    def _count_misses(self, count, evicting):
        """How many of the last `count` images were decoded and stored, which must be all.

        Eviction may spare or refuse a few, which then take time and do not count.
        """
        rise = self._counted()
        stored = min(rise["misses"], rise["decodes"]) - rise["rejections"]
        enough = (0.99 if evicting else 1) * count <= stored <= count
        check(enough and not rise["failures"], f"not all of {count} were real misses: {rise}")
        check(bool(rise["evictions"]) == evicting, f"there were {rise['evictions']} evictions")
        return stored

    def _cold_rate(self, seconds, run):
        """Times `run`, which returns its number of images. The cache is emptied, untimed."""
        elapsed = count = 0
        while elapsed < seconds:
            self._engine.clear()
            self._wait()
            start = time.perf_counter()
            count += run()
            elapsed += time.perf_counter() - start
        return {"rate": self._count_misses(count, evicting=False) / elapsed}

    def _check_hits(self, count):
        rise = self._counted()
        check(rise["hits"] >= count and not rise["misses"], f"not all of {count} hit: {rise}")


class Add(_Work):
    """Passes over distinct files. The cache is too small for a pass, or is emptied, untimed.

    A call takes `together` batches.
    """

    def __init__(self, work, images, device, cleanup, cache=None, together=1):
        super().__init__(images, device, cleanup, _room_for(images, work.batches, cache))
        images = self._images = dataclasses.replace(images, batch=images.batch * together)
        self._numbers, self._evicting = images.numbers(work.batches // together), bool(cache)
        self._bytes = not work.on_disk and [list(map(images.copy, n)) for n in self._numbers]
        self._checked = False
        sources = list(itertools.chain(*self._batches()))
        warm_up = sources if cache else sources[: -(-len(sources) // 4)]
        for at in range(0, len(warm_up), images.batch):
            self._engine.add(warm_up[at : at + images.batch])
        self._counted()

    def _batches(self):
        """Paths go through a new link each time, since an engine remembers those it has seen."""
        if self._bytes:
            return self._bytes
        link = f"{self._images.folder}-{os.getpid()}-{next(_link_numbers)}"
        os.symlink(os.path.basename(self._images.folder), link)
        return [[self._images.path(n, link) for n in numbers] for numbers in self._numbers]

    def turn(self, seconds):
        elapsed = count = 0
        while elapsed < seconds:
            if not self._evicting:
                self._engine.clear()
            batches = self._batches()
            self._wait()
            start = time.perf_counter()
            for batch in batches:
                results = self._engine.add(batch)
            self._wait()
            elapsed += time.perf_counter() - start
            count += len(batches) * self._images.batch
        count = self._count_misses(count, self._evicting)
        if not self._checked:
            self._check_last_batch(results)
        return {"rate": count / elapsed}

    def _check_last_batch(self, results):
        pairs = zip(self._numbers[-1], results, strict=True)
        kept = [(number, result) for number, result in pairs if result.key in self._engine]
        check(kept, "nothing of the last batch is cached")
        for number, result in kept[: len(self._images.originals)]:
            with self._engine.get(result.key) as lease:
                _check_pixels(lease, self._images.original(number))
        self._counted()
        self._checked = True


class Thumbnails(_Work):
    """`encode` of distinct files, from bytes to bytes. The cache is emptied, untimed."""

    def __init__(self, work, images, device, cleanup, side, quality):
        super().__init__(images, device, cleanup, _room_for(images, work.batches))
        self._batches = [list(map(images.copy, n)) for n in images.numbers(work.batches)]
        spec = warmpix.Transform(resize=side)
        self._encode = functools.partial(self._engine.encode, transform=spec, quality=quality)
        for file, original in zip(self._encode(self._batches[0]), images.originals, strict=False):
            _check_thumbnail(file, original, side, quality)
        self._counted()

    def turn(self, seconds):
        return self._cold_rate(seconds, lambda: sum(map(len, map(self._encode, self._batches))))


class Convert(_Work):
    """`warmpix decode`, from its search of a folder to the last file, on an engine that is open.

    It takes shards unless the files are on disk. Its outputs are removed, untimed.
    """

    def __init__(self, work, images, device, cleanup, side, quality):
        super().__init__(images, device, cleanup, 512 << 20)
        self._work, self._out = work, Path(f"{images.folder}-{os.getpid()}-out")
        self._side, self._quality = side, quality
        self._pass()
        if work.on_disk:
            paths = (
                images.path(number, self._out) for number in range(min(_CHECKED, images.batch))
            )
            files = [Path(path).with_suffix(".jpg").read_bytes() for path in paths]
        else:
            with tarfile.open(self._out / Path(images.shards()[0]).name) as tar:
                files = [tar.extractfile("0.jpg").read()]
        for number, file in enumerate(files):
            _check_thumbnail(file, images.original(number), side, quality)
        shutil.rmtree(self._out)

    def _pass(self):
        """Returns the images and the seconds. Paths are new to the engine, through a new link."""
        from warmpix.cli.convert import job, outputs, plan
        from warmpix.sources.keys import Options

        link = f"{self._images.folder}-{os.getpid()}-{next(_link_numbers)}"
        os.symlink(os.path.basename(self._images.folder), link)
        sources = [link] if self._work.on_disk else self._images.shards()
        recipe = outputs.Recipe(warmpix.Transform(resize=self._side), Options(), self._quality)
        self._engine.clear()
        with redirect_stderr(io.StringIO()) as printed:
            start = time.perf_counter()
            status = job.convert(self._engine, plan.plan(sources, self._out, "jpeg"), recipe)
            elapsed = time.perf_counter() - start
        rise = self._counted()
        check(not (status or rise["hits"]), f"{printed.getvalue()[-500:]}; it counted {rise}")
        return rise["decodes"], elapsed

    def turn(self, seconds):
        elapsed = count = 0
        while elapsed < seconds:
            images, more = self._pass()
            count, elapsed = count + images, elapsed + more
            shutil.rmtree(self._out)
        return {"rate": count / elapsed}


class Hits(_Work):
    """`read`, `batch` or `get`, by path if the files are on disk, and else by key."""

    def __init__(self, work, images, device, cleanup, call):
        super().__init__(images, device, cleanup, _room_for(images, work.batches))
        engine, self._batches = self._engine, []
        for numbers in images.numbers(work.batches):
            sources = list(map(images.path if work.on_disk else images.copy, numbers))
            keys = [result.key for result in engine.add(sources)]
            self._batches.append(sources if work.on_disk else keys)
        self._call = {
            "read": engine.read,
            "batch": lambda sources: engine.batch(sources, _TO_MODEL_IN_HALVES),
            "get": lambda sources: engine.get(sources[0]).release(),
        }[call]
        self._check_output(call, self._batches[0])
        for batch in self._batches:
            self._call(batch)
        self._counted()

    def _check_output(self, call, sources):
        originals = self._images.originals
        if call == "batch":
            for got, original in zip(
                self._call(sources).numpy()[:_CHECKED], originals, strict=False
            ):
                _check_transformed(got, original)
        else:
            tensors = self._call(sources) if call == "read" else [self._engine.get(sources[0])]
            for tensor, original in zip(tensors, originals, strict=False):
                _check_pixels(tensor, original)

    def turn(self, seconds):
        self._wait()
        start, count = time.perf_counter(), 0
        while not count or time.perf_counter() < start + seconds:
            for batch in self._batches:
                self._call(batch)
            count += len(self._batches) * self._images.batch
        self._wait()
        elapsed = time.perf_counter() - start
        self._check_hits(count)
        return {"rate": count / elapsed}


class Calls(_Work):
    """Threads that each make one `batch` call after another, of `size` new files."""

    def __init__(self, work, images, device, cleanup, threads, size):
        super().__init__(images, device, cleanup, _room_for(images, work.batches))
        files = list(map(images.copy, range(work.batches * images.batch)))
        calls = [files[at : at + size] for at in range(0, len(files), size)]
        self._shares, self._count = [calls[n::threads] for n in range(threads)], len(files)
        self._threads = cleanup.enter_context(ThreadPoolExecutor(threads))
        for number, last in enumerate(self._threads.map(self._call_all, self._shares)):
            if last is not None:
                place = range(number, len(calls), threads)[-1] * size
                _check_transformed(last.numpy()[0], images.original(place))
        self._counted()

    def _call_all(self, calls):
        """Returns the last batch."""
        batch = None
        for sources in calls:
            batch = self._engine.batch(sources, _TO_MODEL)
        return batch

    def _run_threads(self):
        list(self._threads.map(self._call_all, self._shares))
        self._wait()
        return self._count

    def turn(self, seconds):
        return self._cold_rate(seconds, self._run_threads)


class Inputs(_Work):
    """CLIP's input from one new file, by a Processor with its own engine."""

    def __init__(self, work, images, device, cleanup):
        import torch
        import transformers

        from warmpix.torch import Processor

        reference = transformers.CLIPImageProcessor()
        self._processor = Processor(reference, warmpix.Engine("cpu") if device == "cpu" else None)
        super().__init__(images, device, cleanup, self._processor.engine.settings.cache_size)
        original = images.original(0)
        expected = reference([pillow_image(original)], return_tensors="pt")["pixel_values"]
        got = self._processor([original])["pixel_values"].cpu()
        check(torch.equal(got, expected), "the input differs from the processor's")
        self._inputs = feeds.LoneInputs(self._processor, images, device)
        self._counted()

    def _open_engine(self, cleanup, cache_size):
        return cleanup.enter_context(self._processor.engine)

    def turn(self, seconds):
        figures, rise = self._inputs.rate(seconds), self._counted()
        check(rise["decodes"] == figures["count"], f"not all were real misses: {rise}")
        return figures


def _hold_to(cores):
    """This process's threads, and so all that they start."""
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), allowed)


def _epochs(loader):
    while True:
        yield from loader


class Loader(_Work):
    """Shuffled files to random resized crops, flipped and normalised, as torch tensors."""

    measure = staticmethod(feeds.rate)

    def __init__(self, work, images, device, cleanup, cache, cores=None):
        if cores:
            _hold_to(cores)
        from warmpix.torch import ImageLoader

        super().__init__(images, device, cleanup, _room_for(images, work.batches, cache))
        self._cached = cache >= work.batches
        samples = [(path, number) for number, path in enumerate(images.paths(work.batches))]
        options = {"engine": self._engine, "batch_size": images.batch, "transform": _TO_MODEL}
        options |= {"shuffle": True, "random_flip": True, "prefetch": feeds.PREFETCH}

        # A loader does not tell which boxes it drew, so pixels are checked on centre crops.
        for batch, numbers in ImageLoader(samples[: images.batch], **options):
            for got, number in zip(batch[:_CHECKED].cpu().numpy(), numbers.tolist(), strict=False):
                _check_transformed(got, images.original(number), may_be_flipped=True)

        loader = ImageLoader(samples, random_crop=True, **options)
        self._feed = cleanup.enter_context(closing(_epochs(loader)))
        feeds.skip(self._feed, work.batches)
        feeds.check_batch(next(self._feed)[0], images.batch, device)
        self._counted()

    def turn(self, seconds):
        figures = self.measure(self._feed, self._images.batch, self._device, seconds)
        self._wait()
        rise = self._counted()
        check(rise["hits"] + rise["misses"] and not rise["failures"], f"the engine counted {rise}")
        share = rise["hits"] / (rise["hits"] + rise["misses"])
        check(share == 1 if self._cached else share <= 0.1, f"{share:.1%} were hits")
        return figures | {"share of hits": share}


class ClientLoader(Loader):
    """On a server with its default settings, but for the cache."""

    def _open_engine(self, cleanup, cache_size):
        from tests.support.server import Server

        flags = "--device", self._device, "--cache-size", cache_size, "--share", "on"
        server = cleanup.enter_context(Server(*flags))
        return cleanup.enter_context(warmpix.Client(server.url, share=True))


class Loop(Loader):
    measure = staticmethod(feeds.speed_left)


class Recipe(Loader):
    """An unchanged ImageFolder, or one with `defer` for several views, through our DataLoader.

    Its batches are a `share` of the usual size.
    """

    def __init__(self, work, images, device, cleanup, cache, recipe, share=1):
        from torchvision.datasets import ImageFolder

        from warmpix.torch import defer

        _Work.__init__(self, images, device, cleanup, _room_for(images, work.batches, cache))
        transform = getattr(recipes, recipe)()
        transform = defer(transform) if isinstance(transform, list) else transform
        folder = ImageFolder(images.folder, transform)
        self._images = dataclasses.replace(images, batch=math.ceil(images.batch * share))
        self.measure = functools.partial(feeds.rate, joined=round(1 / share))
        fill = work.batches if cache >= work.batches else 0
        sampler = feeds.endless_sampler(folder)
        self._open(folder, feeds.SIDES[recipe], cleanup, fill, sampler=sampler)

    def _open(self, dataset, sides, cleanup, fill=0, **options):
        """So many batches `fill` the cache, if it is to hold the whole set."""
        from warmpix.torch import DataLoader

        batch, self._cached = self._images.batch, fill > 0
        loader = DataLoader(dataset, batch, engine=self._engine, prefetch=feeds.PREFETCH, **options)
        self._feed = cleanup.enter_context(closing(iter(loader)))
        feeds.check_views(next(self._feed)[0], batch, sides, self._device)
        feeds.skip(self._feed, 16 + fill)
        self._counted()


class Shards(Recipe):
    """WebDataset in a worker for each core, to random resized crops."""

    measure = staticmethod(functools.partial(feeds.rate, workers=CORES))

    def __init__(self, work, images, device, cleanup, cache):
        from warmpix.torch import defer

        _Work.__init__(self, images, device, cleanup, _room_for(images, work.batches, cache))
        dataset = recipes.endless_shards(images.shards(), defer(recipes.crop_and_flip()))
        self._open(dataset, [feeds.SIDE], cleanup, num_workers=CORES)


def _default_loader(images):
    """As the README makes it. The files are listed so often that no GPU could cache the set."""
    from torchvision.datasets import ImageFolder

    from warmpix.torch import DataLoader

    folder = ImageFolder(images.folder, recipes.crop_and_flip())
    folder.samples *= _REPEATS
    return DataLoader(folder, images.batch, shuffle=True)


class Defaults:
    """The rate of a DataLoader with nothing set."""

    def __init__(self, work, images, device, cleanup):
        self._batch, self._device, self.notes = images.batch, device, {}
        self._feed = cleanup.enter_context(closing(_epochs(_default_loader(images))))
        feeds.check_batch(next(self._feed)[0].to(device), images.batch, device)
        feeds.skip(self._feed, work.batches)

    def turn(self, seconds):
        return feeds.rate(self._feed, self._batch, self._device, seconds)


class Program(Passes):
    """Under `install()`, with nothing set. No earlier build has that, so this may look inside."""

    def __init__(self, work, images, device, cleanup, **options):
        import torch

        from warmpix.torch import hooks, install

        if device == "cpu":
            os.environ["WARMPIX_DEVICE"] = device
        with ExitStack() as plainly:
            expected = Passes(work, images, device, plainly, **options).first
        gc.collect()  # or a forked worker might free that loader's tensors, which needs CUDA
        install()
        super().__init__(work, images, device, cleanup, **options)
        pairs = zip(itertools.chain(*self.first), itertools.chain(*expected), strict=True)
        is_equal = all(a.dtype == b.dtype and torch.equal(a, b) for a, b in pairs)
        check(is_equal, "a batch differs from torch's")
        self._maker = hooks._finishers[id(self.loader)].maker
        self._falls_back = options["program"] == "opencv"
        self.warm_up()

    def turn(self, seconds):
        figures, counts = super().turn(seconds), self._maker.report.counts.as_dict()
        self.notes |= counts
        if self._falls_back:
            check(counts["on_host"] == counts["images"] > 0, f"not all fell back: {counts}")
            return figures
        is_recorded = counts["images"] >= self.taken and not counts["on_host"]
        check(is_recorded, f"not all of {self.taken} were recorded: {counts}")
        if self._device == "cuda":  # on the host, the default engine has a cache
            stats = self._maker.caller.engine.stats()
            self.notes["decoders"] = stats["decodes_by_decoder"]
            check(stats["decodes"] >= 0.9 * self.taken, f"{stats['decodes']} files were decoded")
        return figures


def _resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class DeviceMemory:
    """The most GiB that a DataLoader with nothing set takes of the GPU, as the driver counts them.

    Its model is first slower than the loader, and then faster. It is measured once, in a turn, when
    no other contender is busy. On `cpu`, the process's resident memory stands in.
    """

    _STEPS, _SLOW_STEP = 48, 0.02  # of each kind; seconds

    def __init__(self, work, images, device, cleanup):
        self._images, self._device, self.notes = images, device, {}
        self._loader, self._figures = _default_loader(images), None

    def _in_use(self):
        import torch

        if self._device == "cpu":
            return _resident_bytes()
        free, total = torch.cuda.mem_get_info()
        return total - free

    def turn(self, seconds):
        if self._figures is None:
            self._figures = {"taken": self._measure() / (1 << 30)}
            del self._loader
            gc.collect()
        return self._figures

    def _measure(self):
        import torch

        torch.ones(1 << 20, device=self._device).mean().item()  # the model's context and kernels
        time.sleep(1)  # in which other contenders' pools give their idle memory back
        before = most = self._in_use()
        with closing(iter(self._loader)) as batches:
            for step in range(2 * self._STEPS):
                images, _ = next(batches)
                check(math.isfinite(images.mean()), "a batch is not finite")
                time.sleep(self._SLOW_STEP * (step < self._STEPS))
                most = max(most, self._in_use())
        return most - before


class Memory(_Work):
    """Bytes of host memory for each file that is cached by path. The caller keeps nothing."""

    _WARM_UP = 2  # batches

    def __init__(self, work, images, device, cleanup):
        super().__init__(images, device, cleanup, _room_for(images, work.batches))
        batches = images.numbers(work.batches)
        check(len(batches) > self._WARM_UP, "there are too few files")
        resident, entries = self._add(batches[: self._WARM_UP])
        more_resident, more_entries = self._add(batches[self._WARM_UP :])
        self._count_misses(work.batches * images.batch, evicting=False)
        self._figures = {"resident": (more_resident - resident) / (more_entries - entries)}
        if counted := self._engine.stats().get("host_index_bytes"):
            self._figures["counted"] = counted / more_entries
        self.notes |= {"entries": more_entries, "length of a path": len(images.path(more_entries))}

    def _add(self, batches):
        """The resident bytes afterwards, without pixels, and the number of entries."""
        for numbers in batches:
            self._engine.add(list(map(self._images.path, numbers)))
        gc.collect()
        stats = self._engine.stats()
        pixels = stats["used_bytes"] if self._device == "cpu" else 0
        return _resident_bytes() - pixels, stats["entries"]

    def turn(self, seconds):
        return self._figures


class Scale(_Work):
    """The cost of calls on a cache that is full with `entries` tiny images."""

    _FILLING_BATCH = 4096
    _KEPT_KEYS = 100_000

    def __init__(self, work, images, device, cleanup, entries):
        each = images.decoded_bytes(1) // images.batch
        super().__init__(images, device, cleanup, entries * each)
        # Hits are drawn from the newest third, which no miss has evicted yet.
        self._stride = -(-entries // 3 // self._KEPT_KEYS) or 1
        self._keys = deque(maxlen=max(entries // 3 // self._stride, 1))
        self._serials = itertools.count()
        size = min(self._FILLING_BATCH, max(entries // 4, 1))
        longest = max(self._add(size) for _ in range(entries // size + 1))
        self._add(images.batch)
        self._read(list(self._keys))
        found = self._engine.stats()["entries"]
        check(found >= 0.95 * entries, f"the cache holds only {found} entries")
        self._counted()
        self.notes |= {"entries": found, f"longest add of {size} while filling, ms": longest * 1e3}

    def _add(self, count):
        files = list(map(self._images.copy, itertools.islice(self._serials, count)))
        start = time.perf_counter()
        results = self._engine.add(files)
        self._wait()
        elapsed = time.perf_counter() - start
        # Encoded, so that the benchmark's own keys give the collector nothing to visit.
        self._keys.extend(results[at].key.encode() for at in range(0, count, self._stride))
        return elapsed

    def _read(self, kept):
        drawn = random.sample(kept, min(self._images.batch, len(kept)))
        keys = [warmpix.Key(key.decode()) for key in drawn]
        start = time.perf_counter()
        tensors = self._engine.read(keys)
        self._wait()
        elapsed = time.perf_counter() - start
        _check_pixels(tensors[0], self._images.original(0))
        return elapsed

    def turn(self, seconds):
        batch = self._images.batch
        misses = _repeat(lambda: self._add(batch), seconds)
        miss_count = self._count_misses(len(misses) * batch, evicting=True)
        kept = list(self._keys)
        hits = _repeat(lambda: self._read(kept), seconds)
        hit_count = len(hits) * min(batch, len(kept))
        self._check_hits(hit_count)
        start = time.perf_counter()
        gc.collect()
        return {
            "collector": (time.perf_counter() - start) * 1e3,
            "hit": sum(hits) / hit_count * 1e6,
            "miss": sum(misses) / miss_count * 1e6,
            "longest": max(hits + misses) * 1e3,
        }


def _repeat(call, seconds):
    """What it returned each time."""
    end, values = time.perf_counter() + seconds, [call()]
    while time.perf_counter() < end:
        values.append(call())
    return values
