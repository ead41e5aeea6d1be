"""warmpix.torch.ImageLoader."""

import gc
import math
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import warmpix
from tests.conftest import GPU
from tests.support.images import assert_same, jpeg, unfinished
from tests.support.pipeline import expected_batch
from tests.support.server import Server
from tests.support.waiting import wait_until
from tests.support.workers import before_each_decode

torch = pytest.importorskip("torch")

from warmpix.torch import IMAGENET, ImageLoader, calls  # noqa: E402

SMALL = warmpix.Transform(resize=20, crop=16)
FILES = [jpeg(seed, 40 + seed, 50) for seed in range(11)]


@pytest.fixture
def paths(tmp_path):
    listed = [tmp_path / ("cat" if n < 4 else "dog") / f"{n:02}.JPG" for n in range(len(FILES))]
    for path, data in zip(listed, FILES, strict=True):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
    (tmp_path / ".ipynb_checkpoints").mkdir()
    return listed


def epoch(loader):
    images, labels = zip(*loader, strict=True)
    return torch.cat(images).cpu().numpy(), torch.cat(labels).tolist()


def numbered(paths, engine, **options):
    return ImageLoader(paths, engine, 4, SMALL, labels=range(len(paths)), **options)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("name", ["cpu", GPU])
def test_an_image_folder(paths, tmp_path, name, remote):
    with ExitStack() as stack:
        if remote:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            server = stack.enter_context(Server("--device", name, "--share", f"{folder}/share"))
        engine = warmpix.Client(server.url, share=True) if remote else warmpix.Engine(name, "1MiB")
        loader = ImageLoader(tmp_path, stack.enter_context(engine), 4)
        assert (loader.classes, len(loader)) == (["cat", "dog"], 3)
        for _ in range(2):
            images, labels = epoch(loader)
            assert_same(images, expected_batch(FILES, IMAGENET))
            assert labels == [0] * 4 + [1] * 7
        assert engine.stats()["decodes"] == len(FILES)
        assert {str(tensor.device) for tensor in next(iter(loader))} == {name}


def test_shuffled_labels_stay_with_their_images_in_a_cache_that_is_too_small(
    paths, open_engine, device
):
    loader = numbered(paths, open_engine(device, 30_000), shuffle=True)
    orders = []
    for _ in range(3):
        images, labels = epoch(loader)
        assert_same(images, expected_batch(FILES, SMALL)[labels])
        assert sorted(labels) == list(range(11))
        orders.append(tuple(labels))
    assert len(set(orders)) == 3


def test_seed_and_epoch_decide_everything(paths, open_engine):
    engine, options = (
        open_engine("cpu"),
        {"shuffle": True, "random_crop": True, "random_flip": True},
    )
    loader = numbered(paths, engine, seed=1, **options)
    first, second = epoch(loader), epoch(loader)
    resumed = numbered(paths, engine, seed=1, prefetch=0, **options)
    resumed.set_epoch(1)
    assert_same(epoch(resumed)[0], second[0])
    assert first[0].shape == (11, 16, 16, 3)
    assert epoch(numbered(paths, engine, seed=2, **options))[1] != first[1]
    crops = [images[np.argsort(labels)] for images, labels in (first, second)]
    assert all((a != b).any() for a, b in zip(*crops, strict=True))


def test_flips(paths, open_engine):
    images, _ = epoch(numbered(paths, open_engine("cpu"), random_flip=True))
    flips = (images != expected_batch(FILES, SMALL)).any(axis=(1, 2, 3))
    assert 0 < flips.sum() < 11
    assert_same(images, expected_batch(FILES, SMALL, flips=flips))


def test_each_rank_keeps_its_own_images(paths, open_engine):
    shards = []
    for rank in range(3):
        loader = numbered(
            paths, open_engine("cpu"), shuffle=True, seed=rank, rank=rank, world_size=3
        )
        seen = [sorted(epoch(loader)[1]) for _ in range(3)]
        assert seen == [seen[0]] * 3
        assert len(seen[0]) == 4
        shards += set(seen[0])
    assert sorted(shards) == list(range(11))


def test_drop_last_and_leaving_early(paths, open_engine):
    engine = open_engine("cpu")
    loader = numbered(paths, engine, drop_last=True)
    next(iter(loader))
    assert (len(loader), epoch(loader)[1]) == (2, list(range(8)))
    assert engine.stats()["scratch_used_bytes"] == 0


def test_files_that_are_passed_over_are_counted(paths, tmp_path, open_engine):
    (tmp_path / "cat/a.jxl").touch()
    with pytest.warns(UserWarning, match=r"passed over 1 file\(s\): 1 \.jxl"):
        assert ImageLoader(tmp_path, open_engine("cpu")).passed_over == {".jxl": 1}


def test_gaps_and_cut_files(paths, open_engine):
    paths[1].write_bytes(FILES[1][:-100])
    loader = numbered([*paths[:3], None], open_engine("cpu"), on_error="skip", allow_truncated=True)
    with pytest.warns(UserWarning, match="sample 3"):
        assert epoch(loader)[1] == [0, 1, 2]


def test_bad_files(paths, open_engine):
    paths[5].write_bytes(b"junk")
    with pytest.raises(warmpix.NotAnImageError, match=r"05\.JPG"):
        epoch(numbered(paths, open_engine("cpu")))
    loader = numbered(paths, open_engine("cpu"), on_error="skip")
    with pytest.warns(UserWarning, match=r"05\.JPG"):
        images, labels = epoch(loader)
    assert (labels, list(loader.errors)) == ([0, 1, 2, 3, 4, 6, 7, 8, 9, 10], [paths[5]])
    assert_same(images, expected_batch(FILES, SMALL)[labels])
    for data in (paths, paths[0].parent, paths[0].parent / "absent", []):
        with pytest.raises(warmpix.InvalidArgumentError):
            ImageLoader(data, open_engine("cpu"))


@pytest.mark.filterwarnings("ignore:skipping")
@pytest.mark.parametrize("bad", [[], [1, 5], [0, 1, 2, 3, 8]])
def test_batches_are_the_same_however_many_are_made_together(
    paths, open_engine, kernel_device, monkeypatch, bad
):
    for number in bad:
        paths[number].write_bytes(b"no image")
    paths, sizes, task = paths * 8, [], calls.BatchTask
    monkeypatch.setattr(calls, "BatchTask", lambda *a: sizes.append(len(a[0])) or task(*a))
    monkeypatch.setattr(Future, "done", lambda self: False)  # as when the program has to wait
    one_batch = 4 * math.prod(SMALL.output_size) * 3 * SMALL.values.itemsize
    options = {"on_error": "skip", "random_crop": True, "random_flip": True, "seed": 0}
    expected = list(numbered(paths, open_engine("cpu"), prefetch=0, **options))
    kept = [number for number in range(len(paths)) if number % len(FILES) not in bad]
    assert epoch(expected)[1] == kept
    for prefetch, joined in ((0, 1), (2, 4), (3, 1), (1, 2)):
        sizes.clear()
        engine = open_engine(kernel_device, max_output_size=joined * one_batch)
        got = list(numbered(paths, engine, prefetch=prefetch, **options))
        assert max(sizes) == 4 * joined
        for ours, theirs in zip(got, expected, strict=True):
            assert all(map(torch.equal, (part.cpu() for part in ours), theirs))


def test_a_slow_program_has_no_more_made_ahead_than_it_asks_for(paths, kernels):
    files = [(jpeg(seed), seed) for seed in range(24)]
    batches = iter(ImageLoader(files, kernels, 1, SMALL, prefetch=2))
    for taken in range(1, 20):
        next(batches)
        wait_until(lambda: all(step.promised[0].call.done() for step in batches._steps))
        assert kernels.stats()["misses"] <= taken + (2 if taken > 8 else 6)


def test_dropping_an_iterator_ends_its_thread_and_its_work(kernels, monkeypatch):
    def threads():
        return [thread for thread in threading.enumerate() if thread.name == "loader"]

    gc.collect()
    go_on, before = threading.Event(), threads()
    before_each_decode(monkeypatch, lambda *_: go_on.wait(60))
    files = [(data, 0) for data in (jpeg(0), jpeg(1), jpeg(2), unfinished(3))]
    batches = iter(ImageLoader(files, kernels, 2, SMALL))
    next(batches)
    wait_until(lambda: kernels.stats()["misses"] == 4)
    del batches
    go_on.set()
    assert (threads(), kernels.stats()["leased_entries"]) == (before, 0)


def test_an_iterator_may_be_collected_under_a_lock_that_its_calls_need(engine, monkeypatch):
    (known,), is_locked, is_waiting = engine.add(jpeg(0)), threading.Event(), threading.Event()
    batches = iter(ImageLoader([(jpeg(n), 0) for n in range(1, 4)], engine, 1, SMALL, prefetch=0))
    next(batches)
    owners = [batches]

    def use_cache_late(request):
        is_waiting.set()
        assert is_locked.wait(30)
        engine.stats()

    def collect(slots):
        is_locked.set()
        owners.clear()  # as the garbage collector may, at any point

    monkeypatch.setattr("warmpix.torch.calls._sources_of", use_cache_late)
    monkeypatch.setattr(engine._runtime.cache._policy, "touch", collect)
    batches._take(batches._begun.jobs, 1)
    assert is_waiting.wait(30)
    del batches
    engine.get(known.key).release()
    assert not owners


def test_a_clients_requests_overlap(paths, monkeypatch):
    with Server() as server, warmpix.Client(server.url) as client:
        together, batch = threading.Barrier(3, timeout=30), client.batch
        monkeypatch.setattr(client, "batch", lambda *a, **k: (together.wait(), batch(*a, **k))[1])
        assert epoch(numbered(paths, client))[1] == list(range(len(paths)))


def test_a_call_starts_while_the_one_before_waits_for_an_index_pass(
    paths, open_engine, kernel_device, monkeypatch
):
    paths[0].write_bytes(jpeg(0, progressive=True))
    engine, go_on = open_engine(kernel_device), threading.Event()
    monkeypatch.setattr("warmpix.codecs.jpeg.progressive.await_flag", lambda *_: go_on.wait(60))
    with ThreadPoolExecutor(1) as thread:
        whole = thread.submit(epoch, numbered(paths, engine))
        try:
            wait_until(lambda: engine.stats()["entries"] == len(paths) - 1)
        finally:
            go_on.set()
        assert whole.result()[1] == list(range(len(paths)))


def test_a_bad_file_raises_after_the_batches_before_it(paths, open_engine):
    paths[5].write_bytes(b"no image")
    batches = iter(numbered(paths, open_engine("cpu")))
    assert next(batches)[1].tolist() == [0, 1, 2, 3]
    with pytest.raises(warmpix.SourceError, match=r"05\.JPG"):
        next(batches)


def test_changing_one_batch_leaves_the_gradients_of_another(paths, open_engine):
    _, (first, _), (second, _), *_ = ImageLoader(
        paths, open_engine("cpu"), 4, labels=range(len(paths))
    )
    weight = torch.ones((), requires_grad=True)
    loss = (first * weight).sum()
    second.zero_()
    loss.backward()
    assert weight.grad == first.sum()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"engine": 64}, "engine must be"),
        ({"seed": None}, "seed must be"),
        ({"prefetch": -1}, "prefetch must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"rank": 1}, "larger world_size"),
        ({"world_size": 99}, "too few"),
    ],
)
def test_a_wrong_argument_is_named(paths, open_engine, options, words):
    with pytest.raises(warmpix.InvalidArgumentError, match=words):
        ImageLoader([(path, 0) for path in paths], **{"engine": open_engine("cpu")} | options)


def test_an_epoch_may_be_a_tensor_but_no_fraction(paths, open_engine):
    loader = numbered(paths, open_engine("cpu"), shuffle=True)
    loader.set_epoch(torch.tensor(2))
    order = epoch(loader)[1]
    loader.set_epoch(2)
    assert epoch(loader)[1] == order
    with pytest.raises(warmpix.InvalidArgumentError, match="epoch"):
        loader.set_epoch(1.5)


RANDOM = {"shuffle": True, "random_crop": True, "random_flip": True}


def test_a_loader_that_is_rebuilt_for_each_epoch_does_not_repeat_itself(paths, open_engine):
    engine = open_engine("cpu")
    epochs = [epoch(numbered(paths, engine, **RANDOM)) for _ in range(3)]
    assert len({tuple(labels) for _, labels in epochs}) == 3
    assert len({images[labels.index(0)].tobytes() for images, labels in epochs}) == 3
    together = [numbered(paths, engine, **RANDOM) for _ in range(2)]
    assert epoch(together[0])[1] == epoch(together[1])[1]
    told = numbered(paths, engine, **RANDOM)
    told.set_epoch(0)
    assert epoch(told)[1] == epoch(numbered(paths, engine, seed=0, **RANDOM))[1]


@pytest.mark.parametrize("steps", [0, 2, 3])
def test_a_state_resumes_within_an_epoch_or_after_it(paths, open_engine, steps):
    loader = numbered(paths, open_engine("cpu"), **RANDOM)
    epoch(loader)
    batches = iter(loader)
    for _ in range(steps):
        next(batches)
    state, expected = loader.state_dict(), list(batches) or list(loader)
    resumed = numbered(paths, engine := open_engine("cpu"), **RANDOM)
    resumed.load_state_dict(state)
    resumed.set_epoch(2 if steps == 3 else 1)
    torch.testing.assert_close(list(resumed), expected, rtol=0, atol=0)
    assert engine.stats()["decodes"] == (3 if steps == 2 else 11)


def test_a_random_transform_follows_the_seed(paths, open_engine):
    transforms = pytest.importorskip("torchvision.transforms")
    spec = warmpix.Transform.like(transforms.RandomResizedCrop(16))
    samples, engine = [(path, 0) for path in paths], open_engine("cpu")
    first, again, other = (epoch(ImageLoader(samples, engine, 4, spec, seed=n)) for n in (1, 1, 2))
    assert_same(first[0], again[0])
    assert (first[0] != other[0]).any()


@pytest.mark.filterwarnings("ignore:skipping")
@pytest.mark.parametrize("bad", [range(4), range(4, 8), range(8), range(8, 11)])
def test_a_batch_of_only_bad_files_is_left_out(open_engine, bad):
    files = [bytearray(b"junk" if n in bad else data) for n, data in enumerate(FILES)]
    loader = numbered(files, open_engine("cpu"), on_error="skip")
    assert all(labels.tolist() == loader.last_indices for _, labels in loader)
    images, labels = epoch(loader)
    assert_same(images, expected_batch(FILES, SMALL)[labels])
    assert labels == [n for n in range(11) if n not in bad]
    assert list(loader.errors) == [f"sample {n}" for n in bad]
    with pytest.raises(warmpix.SourceError, match="every file"):
        list(numbered([b"junk"] * 5, open_engine("cpu"), on_error="skip"))


def test_float64_labels_are_not_rounded(paths, open_engine):
    engine, values = open_engine("cpu"), 1_700_000_000.25 + np.arange(11)
    for labels in (values, torch.tensor(values), list(values)):
        assert epoch(ImageLoader(paths, engine, 4, SMALL, labels=labels))[1] == values.tolist()
    assert epoch(ImageLoader(zip(paths, values, strict=True), engine))[1] == values.tolist()
    assert next(iter(ImageLoader([(paths[0], 0.5)], engine)))[1].dtype == torch.float32


def test_a_data_set_that_it_cannot_take_is_sent_to_the_data_loader(paths, open_engine):
    class ByName(torch.utils.data.Dataset):
        def __getitem__(self, name):
            return {"a": (paths[0], 0)}[name]

    for data in ([{"image": paths[0], "label": 0}], ByName(), [(torch.zeros(3, 4, 4), 0)]):
        with pytest.raises(warmpix.InvalidArgumentError, match=r"warmpix\.torch\.DataLoader"):
            ImageLoader(data, open_engine("cpu"))


@pytest.mark.filterwarnings("ignore:skipping")
def test_a_batch_that_keeps_ranks_in_step_has_its_labels_anew(paths, open_engine):
    for path in paths[4:8]:
        path.write_bytes(b"no image")
    seen, twice = [], [path for path in paths for _ in range(2)]
    options = {"labels": np.arange(22) // 2, "on_error": "skip", "rank": 1, "world_size": 2}
    for _, labels in ImageLoader(twice, open_engine("cpu"), 4, SMALL, **options):
        seen.append(labels.tolist())
        labels += 100
    assert seen == [[0, 1, 2, 3], [0, 1, 2, 3], [8, 9, 10]]


@pytest.mark.parametrize(
    ("change", "cause"), [({"seed": 2}, "seed"), ({"world_size": 2}, "world_size was 1")]
)
def test_a_state_of_another_order_is_refused(paths, cpu, change, cause):
    options = {"shuffle": True, "seed": 1}
    next(iter(loader := numbered(paths, cpu, **options)))
    other = numbered(paths, cpu, **options | change)
    other.load_state_dict(loader.state_dict())
    with pytest.raises(warmpix.InvalidArgumentError, match=cause):
        list(other)
