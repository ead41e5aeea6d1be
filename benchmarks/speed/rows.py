"""What is compared with what, and the targets."""

from dataclasses import dataclass, replace

from benchmarks.common import BATCH
from benchmarks.speed.contenders import CORES

OURS, BASELINE = "warmpix", "baseline"
PEER_NAMES = {
    "dali": "DALI",
    "dataloader": "torch's DataLoader on every core",
    "hugging_face": "transformers on the GPU",
    "pillow": "Pillow on every core",
    "torchvision": "torchvision on the GPU",
    BASELINE: "The baseline",
}

# In batches. A loader's files decode to eleven times its cache, unless they are all cached.
_LOADER_FILES, _LOADER_CACHE = 44, 4
_FEW_ENTRIES, _THREADS = 10_000, 32
# The README's rows, all of the paths that it shows.
_HEADLINES = {"folder-default", "record-crop", "record-timm", "record-dino", "record-wide"}


@dataclass(frozen=True)
class Work:
    """One side of a comparison: a class in the contender's module, and what it is opened with."""

    contender: str
    kind: str
    images: str  # a name in `inputs.SETS`
    batches: int  # of distinct files
    options: tuple = ()
    on_disk: bool = False
    own_process: bool = False  # where what other work leaves in memory would count, or `install()`

    def __str__(self):
        given = [self.images, f"{self.batches} batches", *(f"{k}={v}" for k, v in self.options)]
        return f"{self.contender} {self.kind}({', '.join(given + ['on disk'] * self.on_disk)})"

    @property
    def has_masks(self):
        return ("program", "segmentation") in self.options

    @property
    def has_shards(self):
        return self.kind == "Shards" or (self.contender, self.kind, self.on_disk) == (
            OURS,
            "Convert",
            False,
        )

    def by(self, contender):
        return replace(self, contender=contender)


def _work(contender, kind, images, batches, on_disk=False, own_process=False, **options):
    return Work(contender, kind, images, batches, tuple(options.items()), on_disk, own_process)


@dataclass(frozen=True)
class Row:
    """The bounds are the target: on our figure, and on its ratio to the peer's."""

    name: str
    title: str
    ours: Work
    peer: Work | None = None
    peer_name: str | None = None  # if the contender's is not enough
    figure: str = "rate"
    unit: str = "images/s"
    least_ratio: float | None = None
    most_ratio: float | None = None
    least: float | None = None
    most: float | None = None
    worst_round: bool = False  # the largest figure counts, since a median would hide a pause
    with_baseline: bool = True

    @property
    def headline(self):
        return self.name in _HEADLINES

    @property
    def reference(self):
        """The two sides with the baseline in our place, unless it is the peer already."""
        if not self.with_baseline or (self.peer and self.peer.contender == BASELINE):
            return None, None
        against_itself = self.peer and self.peer.contender == OURS
        return self.ours.by(BASELINE), self.peer.by(BASELINE) if against_itself else self.peer


def _at_least(name, title, ours, peer, least_ratio, **more):
    return Row(name, title, ours, peer, least_ratio=least_ratio, **more)


def _no_slower(name, title, ours):
    return Row(name, title, ours, ours.by(BASELINE), least_ratio=1)


def _loader_sides(kind, images, cached=False):
    cache = _LOADER_FILES if cached else _LOADER_CACHE
    return (
        _work(OURS, kind, images, _LOADER_FILES, on_disk=True, cache=cache),
        _work("dali", kind, images, _LOADER_FILES, on_disk=True, cached=cached),
    )


def _folder_sides(cached=False):
    ours, dali = _loader_sides("Loader", "photos", cached)
    options = *ours.options, ("recipe", "crop_and_flip")
    return replace(ours, kind="Recipe", options=options), dali


def _loaders():
    ours, dali = _folder_sides()
    small = replace(ours, options=(*ours.options, ("share", 1 / 8)))
    default = _work(OURS, "Defaults", "photos", _LOADER_FILES, on_disk=True)
    unset = "An ImageFolder, crop and flip, from files, with nothing set"
    title = "The same in batches an eighth the size"
    yield [
        _at_least("folder-files", "An ImageFolder, crop and flip, from files", ours, dali, 5),
        _at_least("folder-small", title, small, ours, 0.6, peer_name="In whole batches"),
        _at_least("folder-default", unset, default, dali, 5, with_baseline=False),
    ]
    title, sides = "An ImageFolder, crop and flip, all cached", _folder_sides(cached=True)
    yield [_at_least("folder-cached", title, *sides, 2.5, peer_name="DALI with its cache")]
    title = "`ImageLoader`, crop and flip, from files"
    yield [_at_least("loader-files", title, *_loader_sides("Loader", "photos"), 5)]
    title, sides = (
        "`ImageLoader`, crop and flip, all cached",
        _loader_sides("Loader", "photos", True),
    )
    yield [_at_least("loader-cached", title, *sides, 2.5, peer_name="DALI with its cache")]
    title = "Speed left to a loop of tiny torch calls beside a loader that gives 5,000/s"
    sides = _loader_sides("Loop", "photos")
    yield [_at_least("loop", title, *sides, 1, figure="speed left", unit="share", least=0.85)]


def _clients():
    cold, dali = _loader_sides("Loader", "photos")
    warm, _ = _loader_sides("Loader", "photos", True)

    def row(name, title, ours, least_ratio):
        sides = replace(ours, kind="ClientLoader"), dali, "DALI's own loader"
        return Row(f"client-{name}", title, *sides, least_ratio=least_ratio, with_baseline=False)

    yield [
        row("files", "`ImageLoader` on a sharing `Client`, from files", cold, 1),
        row("cached", "The same, all cached", warm, 4),
    ]


def _training():
    def sides(kind, **options):
        given = kind, "photos", _LOADER_FILES, kind != "Shards"
        ours = _work(OURS, *given, cache=_LOADER_CACHE, **options)
        return ours, _work("dataloader", *given, **options)

    def row(name, title, *more):
        return _at_least(f"train-{name}", title, *more, with_baseline=False)

    ours, torchs = sides("Recipe", recipe="rand_augment")
    dali = _work("dali", "Recipe", "photos", _LOADER_FILES, on_disk=True)
    yield [
        row("timm", "timm's RandAugment recipe with erasing, from files", ours, torchs, 30),
        row("timm-dali", "The same, against DALI's RandAugment", ours, dali, 1),
    ]
    title = "DINO's ten crops of each image, from files"
    yield [row("dino", title, *sides("Recipe", recipe="multi_crop"), 25)]
    yield [row("shards", "WebDataset tar shards, random crops", *sides("Shards"), 8)]


def _recorded():
    def sides(program, workers=4, **options):
        given = "Program", "photos", _LOADER_FILES, True
        options |= {"program": program, "workers": workers}
        return _work(OURS, *given, own_process=True, **options), _work(
            "dataloader", *given, **options
        )

    def row(name, title, ours, peer, least_ratio, peer_name="torch's DataLoader"):
        given = f"record-{name}", title, ours, peer, least_ratio
        return [_at_least(*given, peer_name=peer_name, with_baseline=False)]

    title = "Under `install()`, 4 workers each: an own Dataset, crop and flip"
    yield row("crop", title, *sides("crop_and_flip"), 10)
    title = "Likewise, timm's `create_loader` with RandAugment, mixup and its prefetcher"
    yield row("timm", title, *sides("timm"), 8)
    title = "Likewise, a class for DINO's ten crops, in batches a quarter the size"
    yield row("dino", title, *sides("dino", share=1 / 4), 6)
    title = "Likewise, an image and its PNG mask to 480x480, in batches an eighth the size"
    yield row("mask", title, *sides("segmentation", share=1 / 8), 6)
    title = "Likewise, crop and flip by OpenCV, which falls back, in batches a quarter the size"
    yield row("fallback", title, *sides("opencv", share=1 / 4), 0.9)
    title = "Under `install()`, crop and flip, with a worker for every core but one"
    ours, dali = sides("crop_and_flip", max(CORES - 1, 1))[0], _folder_sides()[1]
    yield row("wide", title, ours, dali, 1, "DALI")


def _cold():
    add, dali = _work(OURS, "Add", "photos", 12), _work("dali", "Decode", "photos", 12)
    evicting, by_path = _work(OURS, "Add", "photos", 12, cache=4), replace(add, on_disk=True)
    yield [
        _at_least("add", "Cold `add` of photos from bytes", add, dali, 6),
        _at_least("add-evicting", "Cold `add` into a full cache", evicting, dali, 6),
        _at_least("add-path", "Cold `add` by path", by_path, add, 0.7, peer_name="From bytes"),
    ]
    sides = _work(OURS, "Add", "webp", 1), _work("pillow", "Decode", "webp", 1)
    yield [_at_least("webp", "Cold WebP", *sides, 1.4)]
    large = _work(OURS, "Add", "large", 4)
    yield [_no_slower("add-large", "Cold `add` of camera photos, 14 at a time", large)]
    lone = _work(OURS, "Add", "one photo", 256, cache=64)
    yield [_no_slower("add-lone", "Cold `add` of one photo into a full cache", lone)]


def _png():
    def row(name, title, images, batches, peer, least_ratio, **more):
        sides = _work(OURS, "Add", images, batches), _work(*peer, images, batches)
        return [_at_least(name, title, *sides, least_ratio, with_baseline=False, **more)]

    dali, pillow, lone = ("dali", "Decode"), ("pillow", "Decode"), ("pillow", "Lone")
    yield row("png", "Cold `add` of PNG photos", "png", 2, dali, 15)
    yield row("png-generated", "The same, of generated pictures", "generated", 1, pillow, 15)
    yield row("png-screenshots", "The same, of screenshots", "screenshots", 1, pillow, 4)
    yield row("png-masks", "The same, of palette masks", "masks", 4, pillow, 1.5)
    yield row("png-lone", "Cold `add` of one PNG photo", "one png", 16, lone, 2, peer_name="Pillow")


def _web():
    def row(*given, **more):
        return _at_least(*given, with_baseline=False, **more)

    def cold(images, batches):
        return _work(OURS, "Add", images, batches), _work("dali", "Decode", images, batches)

    add, dali = cold("progressive", 8)
    deep = _work(OURS, "Add", "progressive", 8, together=8)
    yield [
        row("progressive", "Cold `add` of the web's progressive JPEGs", add, dali, 4),
        row("progressive-deep", "The same, eight batches in one call", deep, dali, 10),
    ]
    yield [row("mix", "Cold `add` of the web's JPEG mix", *cold("web mix", 8), 2)]
    ours, dali = _loader_sides("Loader", "web mix")
    held = replace(ours, options=(*ours.options, ("cores", 4)), own_process=True)
    yield [
        row("mix-loader", "`ImageLoader` on that mix from files", ours, dali, 3),
        row("mix-loader-4", "The same, held to 4 cores", held, dali, 1, peer_name="DALI on all"),
    ]
    yield [row("formats", "Cold `add` of all the web's formats", *cold("all formats", 4), 1)]
    title = "`ImageLoader` on all the web's formats, from files"
    yield [row("formats-loader", title, *_loader_sides("Loader", "all formats"), 2)]
    for name, images, count, title in (
        ("progressive-lone", "one progressive", 16, "Cold `add` of one progressive web photo"),
        ("progressive-large", "large progressive", 2, "The same, of a camera's size"),
    ):
        sides = _work(OURS, "Add", images, count), _work("pillow", "Lone", images, count)
        yield [row(name, title, *sides, 2, peer_name="Pillow")]


def _encoding():
    ours = _work(OURS, "Thumbnails", "photos", 12, side=256, quality=75)
    title = "Photo in, 256-pixel JPEG out, in memory"
    yield [_at_least("encode", title, ours, ours.by("torchvision"), 10, with_baseline=False)]


def _converting():
    options = {"side": 256, "quality": 95}
    pillow = _work("pillow", "Convert", "photos", 4, **options)

    def row(name, title, on_disk):
        ours = _work(OURS, "Convert", "photos", _LOADER_FILES, on_disk, **options)
        more = {"peer_name": "Pillow on every core, in memory", "with_baseline": False}
        return _at_least(name, title, ours, pillow, 6, **more)

    yield [
        row("convert", "`warmpix decode` of photos to 256-pixel JPEG files", True),
        row("convert-shards", "The same, from shards to shards", False),
    ]


def _hits():
    for call, title in (("read", "Hits, `read`"), ("batch", "Hits, `batch` to 224x224")):
        by_key = _work(OURS, "Hits", "photos", 4, call=call)
        by_path = replace(by_key, on_disk=True)
        yield [
            _at_least(f"{call}-path", f"{title} by path", by_path, by_key, 0.7, peer_name="By key"),
            _no_slower(f"{call}-key", f"{title} by key", by_key),
        ]
    lone = _work(OURS, "Hits", "one photo", 256, call="get")
    yield [_no_slower("get-key", "Hits, a lone `get` by key", lone)]


def _single_images():
    sides = (_work(contender, "Inputs", "one photo", 1) for contender in (OURS, "hugging_face"))
    yield [_at_least("clip-lone", "One CLIP input alone", *sides, 1.5)]
    threads = _work(OURS, "Calls", "photos", 4, threads=_THREADS, size=1)

    def row(name, title, size):
        peer = _work(OURS, "Calls", "photos", 4, threads=1, size=size)
        return _at_least(name, title, threads, peer, 1 / 3, peer_name=f"Batches of {size}")

    yield [
        row("threads", f"{_THREADS} threads that each ask for one new image", _THREADS),
        row("threads-whole", "The same, against whole batches", BATCH),
    ]


def _memory(batches):
    work = _work(OURS, "DeviceMemory", "photos", _LOADER_FILES, on_disk=True, own_process=True)
    title = "Device memory of a DataLoader with nothing set, its batches included"
    yield [Row("device-memory", title, work, figure="taken", unit="GiB", most=1.5)]
    work = _work(OURS, "Memory", "tiny", batches, on_disk=True, own_process=True)
    title, limit = "Host memory for each cached file, with its path", {"unit": "bytes", "most": 300}
    yield [
        Row("memory-rss", title, work, figure="resident", **limit),
        Row("memory-stats", "That memory by `host_index_bytes`", work, figure="counted", **limit),
    ]


def _scale(entries):
    few = min(_FEW_ENTRIES, entries // 2)
    sides = [_work(OURS, "Scale", "tiny", 0, own_process=True, entries=n) for n in (entries, few)]

    def row(figure, title, unit, **target):
        names = f"scale-{figure}", f"{title}, at {entries:,} entries"
        return Row(*names, *sides, f"At {few:,}", figure, unit, with_baseline=False, **target)

    yield [
        row("hit", "Each hit of a `read`", "µs", most_ratio=1.5),
        row("miss", "Each evicting miss of an `add`", "µs", most_ratio=1.5),
        row("longest", "The longest of those calls", "ms", most=20, worst_round=True),
        row("collector", "A full garbage collection", "ms", most_ratio=1.5),
    ]


def groups(batch, files, entries):
    """Lists of rows. Those in one list share their rounds, and the sides they have in common."""
    return [
        *_loaders(),
        *_clients(),
        *_training(),
        *_recorded(),
        *_cold(),
        *_png(),
        *_web(),
        *_encoding(),
        *_converting(),
        *_hits(),
        *_single_images(),
        *_memory(-(-files // batch)),
        *_scale(entries),
    ]
