"""warmpix.torch.DataLoader beside torch's."""

import dataclasses
import gc
import io
import itertools
import os
import pickle
import random
import sys
import tempfile
from concurrent.futures import Future
from contextlib import ExitStack

import pytest
from PIL import Image

import warmpix
from tests.conftest import GPU
from tests.support.datasets import (
    FILES,
    FIXED,
    RANDOM,
    Pairs,
    Stream,
    T,
    assert_equal,
    expected,
    opening,
    pytestmark,  # noqa: F401
    torch,
    with_bad,
    write_tree,
)
from tests.support.images import picture, save
from tests.support.server import Server
from warmpix.torch import DataLoader, defer
from warmpix.torch.outputs import SideStreams

data = torch.utils.data
ImageFolder = pytest.importorskip("torchvision.datasets").ImageFolder
SMALLER = T.Compose([T.Resize((8, 8)), T.ToTensor()])


def test_an_image_folder_gives_torchs_batches_in_torchs_order(root, engine):
    folder = ImageFolder(root, FIXED)
    before, epochs = dict(vars(folder)), []
    for loader in data.DataLoader(folder, 4, True), DataLoader(folder, 4, True, engine=engine):
        torch.manual_seed(3)
        epochs.append([list(loader), list(loader), torch.rand(1), len(loader)])
    assert_equal(*epochs)
    assert isinstance(loader, data.DataLoader)
    assert (vars(folder), loader.dataset.classes) == (before, folder.classes)
    assert engine.stats()["decodes"] == len(FILES)
    assert str(epochs[1][0][0][0].device) == engine.device


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shape", ["split", "joined", "two transforms", "with another kind"])
def test_folders_inside_other_data_sets(root, cpu, shape, workers):
    def build(wrap):
        folder = ImageFolder(root, FIXED, target_transform=lambda n: n * 2)
        parts = data.random_split(folder, [9, 5], torch.Generator().manual_seed(0))
        other = T.Compose([T.Resize((16, 16)), T.ToTensor()])
        return {
            "split": parts[0],
            "joined": data.Subset(parts[1] + (ImageFolder(root, FIXED) + parts[0]), range(2, 27)),
            "two transforms": parts[0] + ImageFolder(root, other),
            "with another kind": parts[0] + Pairs(wrap(other)),
        }[shape]

    def options():
        return {"shuffle": True, "generator": torch.Generator().manual_seed(1), "drop_last": True}

    ours = DataLoader(build(defer), 4, num_workers=workers, engine=cpu, **options())
    assert_equal(list(ours), list(data.DataLoader(build(opening), 4, **options())))


@pytest.mark.parametrize("transform", [RANDOM, [RANDOM, SMALLER]])
def test_a_folder_takes_no_python_step_for_each_sample(root, cpu, transform, monkeypatch):
    monkeypatch.setattr("warmpix.torch.calls.CHECK_SECONDS", 60)  # each wake-up takes steps
    folder = ImageFolder(root, defer(transform) if isinstance(transform, list) else transform)
    many, counts = data.Subset(folder + folder, list(range(28)) * 4), []
    for size in (8, 8, 56):
        loader = DataLoader(many, batch_sampler=[range(10, 10 + size)], engine=cpu)
        lines = itertools.count()

        def trace(frame, event, argument, lines=lines):
            return trace if "threading" not in frame.f_code.co_filename and next(lines) else None

        gc.collect()  # or other tests' finalizers could count
        sys.settrace(trace)
        try:
            list(loader)
        finally:
            sys.settrace(None)
        counts.append(next(lines))
    assert counts[2] < counts[1] + 48


def test_a_folder_may_be_changed_between_epochs(root, cpu):
    folder = ImageFolder(root, FIXED)
    loader = DataLoader(folder, 14, engine=cpu)
    list(loader)
    folder.samples.reverse()
    loader.dataset.transform = SMALLER
    assert_equal(list(loader), list(data.DataLoader(folder, 14)))


def test_without_recording_a_step_that_no_reader_knows_is_named_at_once(root):
    with pytest.raises(warmpix.InvalidArgumentError, match="ElasticTransform"):
        DataLoader(ImageFolder(root, T.Compose([T.ElasticTransform(), FIXED])), record=False)


@pytest.mark.filterwarnings("error")
def test_a_data_set_without_images_is_left_alone(monkeypatch):
    monkeypatch.setenv("WARMPIX_CACHE_SIZE", "no engine could be opened with this")
    assert_equal(list(DataLoader(range(9), 4)), list(data.DataLoader(range(9), 4)))


def test_loaders_without_an_engine_share_one(root):
    first, second = (DataLoader(ImageFolder(root, FIXED), 14) for _ in range(2))
    assert_equal(next(iter(first))[0], expected(range(14)))
    assert_equal(list(pickle.loads(pickle.dumps(first))), list(second))
    assert first._maker.caller.engine.stats()["decodes"] == 14


@pytest.mark.parametrize("workers", [0, 2])
def test_every_kind_of_source(root, engine, workers):
    paths = sorted(root.glob("*/*.jpg"))
    kinds = [
        lambda n: paths[n],
        lambda n: str(paths[n]),
        lambda n: FILES[n],
        lambda n: memoryview(FILES[n]),
        lambda n: io.BytesIO(FILES[n]),
        lambda n: {"bytes": FILES[n], "path": None},
        lambda n: {"bytes": None, "path": str(paths[n])},
        lambda n: Image.open(paths[n]),
        lambda n: Image.open(io.BytesIO(FILES[n])),
    ]
    deferred = defer(FIXED)
    dataset = Pairs(lambda n: deferred(kinds[n % len(kinds)](n)), range(14))
    loader = DataLoader(dataset, 4, num_workers=workers, pin_memory=True, engine=engine)
    for images, labels in (batches := list(loader)):
        assert_equal(images, expected(labels))
        assert labels.is_pinned() == images.is_cuda
    assert len(batches) == 4


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_hand_files_of_every_decoder_to_an_open_engine(kernels, method):
    files = [save(picture(1), "PNG"), save(picture(2), progressive=True), *FILES[:5]]
    files.append(save(picture(4), "BMP"))
    kernels.add(save(picture(3), "BMP"))
    options = {"multiprocessing_context": method, "persistent_workers": True, "engine": kernels}
    loader = DataLoader(Pairs(defer(FIXED), files), 2, num_workers=1, **options)
    wanted = list(data.DataLoader(Pairs(opening(FIXED), files), 2))
    next(iter(loader))
    assert_equal([list(loader), list(loader)], [wanted, wanted])
    kernels.close()  # while the worker lives


def test_no_descriptor_outlasts_its_batch(cpu):
    loader = DataLoader(Pairs(defer(FIXED)), 2, num_workers=1, engine=cpu)
    assert len(list(loader)) == 7
    links = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    assert not [link for link in links if "memfd:batch" in link]


@pytest.mark.parametrize("name", ["cpu", GPU])
def test_a_client_gives_the_engines_batches(root, open_engine, name):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        server = stack.enter_context(Server("--device", name, "--share", f"{folder}/share"))
        engines = stack.enter_context(warmpix.Client(server.url, share=True)), open_engine(name)
        for dataset in ImageFolder(root, RANDOM), Pairs(defer([RANDOM, SMALLER]), with_bad([3])):
            options = {"num_workers": 1, "seed": 1, "on_error": "skip"}
            assert_equal(*(list(DataLoader(dataset, 4, engine=e, **options)) for e in engines))


@dataclasses.dataclass(frozen=True)
class Collated:
    images: object
    words: list
    boxes: object


def annotation(n):
    return {"caption": "a " * n, "boxes": torch.full((n % 3, 4), n)}


def longest_first(samples):
    samples.sort(key=lambda sample: -len(sample[1]["caption"]))
    words = [target.pop("caption") for _, target in samples]
    boxes = torch.cat([target["boxes"] for _, target in samples])
    return Collated(torch.stack([image for image, _ in samples]), words, boxes)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("bad", [[], [1, 6, 7]])
def test_targets_of_any_kind_stay_with_their_images(engine, bad, workers):
    steps = [[n for n in range(at, min(at + 4, 14)) if n not in bad] for at in range(0, 14, 4)]
    options = {"num_workers": workers, "on_error": "skip", "engine": engine}

    def both(transform, collate):
        dataset = Pairs(defer(transform), with_bad(bad), annotation)
        ours = DataLoader(dataset, 4, collate_fn=collate, **options)
        dataset = Pairs(opening(transform), FILES, annotation)
        theirs = data.DataLoader(dataset, batch_sampler=steps, collate_fn=collate)
        yield from zip(ours, theirs, strict=True)
        assert sorted(ours.errors) == [f"sample {n}" for n in bad]

    for ours, theirs in both(FIXED, longest_first):
        assert_equal([ours.images, ours.boxes], [theirs.images, theirs.boxes])
        assert ours.words == theirs.words
    for transform in FIXED, T.Compose([T.Resize(20), T.ToTensor()]):  # as for detection
        for ours, theirs in both(transform, lambda samples: tuple(zip(*samples, strict=True))):
            assert_equal(ours[0], theirs[0])
            assert [t["caption"] for t in ours[1]] == [t["caption"] for t in theirs[1]]


def test_no_targets_no_batching_and_a_collate_fn_that_transforms(cpu):
    deferred, good = defer(FIXED), [0, 2, 3]
    options, files = {"engine": cpu, "on_error": "skip"}, with_bad([1])[:4]
    placeholders = list(map(deferred, files))
    assert_equal(list(DataLoader(placeholders, 4, **options)), [expected(good)])
    assert_equal(list(DataLoader(placeholders, None, **options)), list(expected(good)))

    def collate(numbers, more=()):
        return {"x": torch.stack([deferred(files[n]) for n in numbers]), "y": numbers, **dict(more)}

    (batch,) = DataLoader(range(4), 4, collate_fn=collate, **options)
    assert_equal(batch, {"x": expected(good), "y": good})
    loader = DataLoader(range(4), 4, collate_fn=lambda n: collate(n, {"z": [1]}), **options)
    with pytest.raises(warmpix.InvalidArgumentError, match="cannot skip"):
        list(loader)


@pytest.mark.parametrize("way", ["list", "two deferred transforms", "one stack"])
def test_views_of_one_image_decode_it_once_without_a_cache(open_engine, device, way):
    engine, first, second = open_engine(device, 0), defer(FIXED), defer(SMALLER)
    views = defer([FIXED, SMALLER, SMALLER])
    if way == "two deferred transforms":
        views = lambda file: [first(file), second(file), second(file)]  # noqa: E731

    def small_ones_together(samples):
        crops, labels = zip(*samples, strict=True)
        small = torch.stack([crop[view] for view in (1, 2) for crop in crops])
        return [torch.stack([crop[0] for crop in crops]), small], labels

    collate = small_ones_together if way == "one stack" else None
    for (large, *small), labels in DataLoader(Pairs(views), 5, collate_fn=collate, engine=engine):
        assert_equal(large, expected(labels))
        assert_equal(torch.cat(small), expected([*labels, *labels], SMALLER))
    assert engine.stats()["decodes"] == 14


@pytest.mark.filterwarnings("ignore:skipping")
def test_joined_batches_are_written_straight_into_their_own_tensors(
    open_engine, kernel_device, monkeypatch
):
    def epoch(device):
        dataset = Pairs(defer([RANDOM, SMALLER, RANDOM]), with_bad([2, 7]) * 4)
        return list(DataLoader(dataset, 4, engine=open_engine(device), seed=0, on_error="skip"))

    alone, counts, outputs = epoch("cpu"), [], SideStreams.outputs
    monkeypatch.setattr(Future, "done", lambda self: False)  # as when the program has to wait
    monkeypatch.setattr(SideStreams, "outputs", lambda *a: counts.append(len(a[1])) or outputs(*a))
    monkeypatch.delattr(SideStreams, "_copy_of")
    joined = epoch(kernel_device)
    assert max(counts) > 3
    assert_equal(joined, alone)
    storages = {view.untyped_storage().data_ptr() for views, _ in joined for view in views}
    assert len(storages) == 3 * len(joined)


def test_a_seed_gives_the_same_batches_however_they_are_made(root, engine):
    def two_epochs(dataset, seed=1, **options):
        loader = DataLoader(dataset, 4, True, engine=engine, seed=seed, **options)
        return [list(loader), list(loader)]

    first = two_epochs(ImageFolder(root, RANDOM))
    for options in {"prefetch": 0}, {"prefetch": 3}, {"num_workers": 2, "persistent_workers": True}:
        assert_equal(two_epochs(Pairs(defer(RANDOM)), **options), first)
    epochs = [*first, *two_epochs(Pairs(defer(RANDOM)), seed=2)]
    assert len({row.cpu().numpy().tobytes() for e in epochs for x, _ in e for row in x}) == 4 * 14


def test_torchs_generator_decides_the_draws_and_a_repeated_sample_gets_its_own(root, cpu):
    def batch(seed):
        torch.manual_seed(seed)
        return next(iter(DataLoader(ImageFolder(root, RANDOM), 2, sampler=[5, 5], engine=cpu)))[0]

    assert_equal(batch(0), batch(0))
    assert not torch.equal(batch(0), batch(1))
    assert not torch.equal(*batch(0))


def test_a_stream_that_shuffles_by_pythons_generator_follows_its_seed(cpu):
    def order():
        return next(iter(DataLoader(Stream(defer(FIXED)), 14, engine=cpu)))[1].tolist()

    orders = []
    for rank in range(2):
        torch.manual_seed(rank)
        random.seed(0)
        orders.append([order(), order()])
    assert orders[0] == orders[1]
    assert orders[0][0] != orders[0][1]


def test_a_bad_file_raises_with_its_name_after_the_batches_before_it(tmp_path, cpu):
    write_tree(tmp_path, files := with_bad([9]))
    records = [{"bytes": file, "path": f"row{n}.jpg"} for n, file in enumerate(files)]
    for dataset, workers, name in (
        (ImageFolder(tmp_path, FIXED), 0, r"09\.jpg"),
        (Pairs(defer(FIXED), files), 2, "sample 9"),
        (Pairs(defer(FIXED), records), 0, r"row9\.jpg"),
        (Pairs(defer(FIXED), [*FILES[:9], None]), 1, "sample 9.*None"),
    ):
        batches = iter(DataLoader(dataset, 4, num_workers=workers, engine=cpu))
        assert [next(batches)[1][0] for _ in range(2)] == [0, 4]
        with pytest.raises(warmpix.SourceError, match=name):
            next(batches)


@pytest.mark.parametrize(
    ("name", "method"), [("cpu", "spawn"), pytest.param("cuda:0", "fork", marks=GPU.marks)]
)
def test_a_loader_that_is_built_from_its_parts_gives_tensors(tmp_path, open_engine, name, method):
    engine = open_engine(name)
    write_tree(tmp_path, with_bad([9]))
    ours = DataLoader(ImageFolder(tmp_path, FIXED), 7, pin_memory=True, engine=engine)
    names = "dataset", "batch_sampler", "collate_fn", "pin_memory"
    parts = {name: getattr(ours, name) for name in names}
    batches = iter(data.DataLoader(**parts, num_workers=1, multiprocessing_context=method))
    assert_equal(next(batches)[0], expected(range(7)))
    with pytest.raises(warmpix.NotAnImageError, match=r"09\.jpg"):
        next(batches)


def test_a_data_sets_own_error_comes_in_its_turn(cpu):
    batches = iter(DataLoader(Pairs(defer(FIXED), target=lambda n: 1 / (n - 9)), 4, engine=cpu))
    assert [len(next(batches)[0]) for _ in range(2)] == [4, 4]
    with pytest.raises(ZeroDivisionError):
        next(batches)


@pytest.mark.parametrize("workers", [0, 1])
def test_torchs_loader_gives_placeholders_that_explain_themselves(workers):
    images, _ = next(iter(data.DataLoader(Pairs(defer(FIXED)), 4, num_workers=workers)))
    assert images.shape == (4, 3, 16, 16)
    for use in (
        lambda x: x.to("cpu"),
        lambda x: x * 2,
        lambda x: x[0],
        lambda x: x.dtype,
        lambda x: x.numpy(),
        lambda x: torch.ones(1) + x,
        lambda x: torch.cat([x, x]),
        torch.nn.Conv2d(3, 1, 1),
    ):
        with pytest.raises(warmpix.InvalidArgumentError, match=r"warmpix\.torch\.DataLoader"):
            use(images)


def test_a_placeholder_pickles_its_transform_once_for_a_batch():
    deferred = defer(RANDOM)
    one, many = (len(pickle.dumps([deferred(b"%d" % n) for n in range(c)])) for c in (1, 101))
    assert many - one < 100 * 80


def test_a_decoded_image_is_refused_with_the_remedy():
    closed = Image.open(io.BytesIO(FILES[0]))
    closed.close()
    for image in Image.open(io.BytesIO(FILES[0])).convert("RGB"), picture(0), closed:
        with pytest.raises(warmpix.InvalidArgumentError, match="decode=False"):
            defer(FIXED)(image)


@pytest.mark.parametrize(
    "options",
    [{"engine": 1}, {"seed": -1}, {"prefetch": 0.5}, {"on_error": "ignore"}, {"record": 1}],
)
def test_a_wrong_argument_is_named(options):
    with pytest.raises(warmpix.InvalidArgumentError, match=next(iter(options))):
        DataLoader([], **options)


@pytest.mark.parametrize("collate", [None, lambda samples: samples[0]])
def test_one_placeholder_twice_gives_two_tensors(cpu, collate):
    samples = [(image := defer(FIXED)(file), image) for file in FILES[:2]]
    ((first, second),) = DataLoader(samples, 2, collate_fn=collate, engine=cpu)
    first.zero_()
    assert second.any()


@pytest.mark.filterwarnings("ignore:skipping")
def test_skipping_lets_collate_fn_change_a_sample_only_once(cpu):
    def collate(samples):
        for _, tensor, array in samples:
            tensor += 100
            array += 100
        return data.default_collate(samples)

    samples = [(defer(FIXED)(f), torch.ones(1), torch.ones(1).numpy()) for f in (b"x", FILES[0])]
    ((_, *targets),) = DataLoader(samples, 2, collate_fn=collate, on_error="skip", engine=cpu)
    assert [target.tolist() for target in targets] == [[[101]]] * 2


class TwoCrops:
    def __init__(self, transform):
        self.transform = transform

    def __call__(self, image):
        return [self.transform(image), self.transform(image)]


def test_a_folders_transform_may_be_a_class_around_deferred(root, cpu):
    ours = DataLoader(ImageFolder(root, TwoCrops(defer(FIXED))), 4, engine=cpu)
    assert_equal(list(data.DataLoader(ImageFolder(root, TwoCrops(FIXED)), 4)), list(ours))
    assert cpu.stats()["decodes"] == len(FILES)
    with pytest.raises(warmpix.InvalidArgumentError, match=r"TwoCrops.*defer\(pipeline\)"):
        DataLoader(ImageFolder(root, TwoCrops(FIXED)), 4, record=False)
