"""warmpix.torch.DataLoader over data sets that open their images themselves."""

import itertools
import pickle
import random
import signal
import threading

import numpy as np
import pytest
from PIL import Image

import warmpix
from tests.support.alarms import Rang, handling, ring
from tests.support.datasets import (
    FILES,
    FIXED,
    Pairs,
    Stream,
    T,
    assert_equal,
    expected,
    labels_of,
    pytestmark,  # noqa: F401
    seed_all,
    torch,
    with_bad,
)
from tests.support.own_data import (
    AUGMENT,
    Together,
    augmented,
    drawn_on,
    epochs_of,
    is_made_ahead,
    mixed_up,
    opened,
    own,
)
from warmpix.frontends.recorder import scope
from warmpix.torch import DataLoader, defer

data = torch.utils.data
ImageFolder = pytest.importorskip("torchvision.datasets").ImageFolder


class Drawing:
    """A batch sampler that draws as it goes."""

    def __iter__(self):
        return ([random.randrange(14) for _ in range(2)] for _ in range(9))


WAYS = {
    "getitem": (own(), {"batch_size": 4, "shuffle": True}),
    "getitems": (own(kind=Together), {"batch_size": 4, "shuffle": True}),
    "stream": (own(kind=Stream), {"batch_size": 4}),
    "unbatched": (own(), {"batch_size": None, "shuffle": True}),
    "unbatched stream": (own(kind=Stream), {"batch_size": None}),
    "collate_fn": (own(), {"batch_size": 4, "collate_fn": mixed_up}),
    "sampler": (own(), {"batch_sampler": Drawing()}),
}


def fixed(file):
    return FIXED(opened(file))


def assert_recorded(loader):
    assert loader.report()["images"] > 0 == loader.report()["on_host"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("way", WAYS)
def test_batches_and_draws_are_torchs(cpu, way, workers):
    dataset, options = WAYS[way]
    ours = DataLoader(dataset, num_workers=workers, engine=cpu, **options)
    theirs = data.DataLoader(dataset, num_workers=workers, **options)
    assert_equal(epochs_of(ours), epochs_of(theirs))
    assert_recorded(ours)


@pytest.mark.parametrize("workers", [0, 2])
def test_images_come_on_the_engines_device_and_targets_on_the_host(engine, workers):
    options = {"batch_size": 5, "num_workers": workers}
    ours = epochs_of(DataLoader(own(), engine=engine, pin_memory=True, **options))
    assert_equal(ours, epochs_of(data.DataLoader(own(), **options)))
    has_gpu = torch.cuda.is_available()
    for (images, labels), _ in ours:
        assert (str(images.device), labels.is_pinned()) == (engine.device, has_gpu)
    assert engine.stats()["decodes"] == len(FILES)


@pytest.mark.parametrize("way", ["getitem", "unbatched stream", "sampler"])
def test_persistent_workers_draw_as_torchs_after_an_epoch_that_is_left(cpu, way):
    dataset, options = WAYS[way]
    options = options | {"num_workers": 1, "persistent_workers": True}
    ours, theirs = DataLoader(dataset, engine=cpu, **options), data.DataLoader(dataset, **options)
    assert_equal(epochs_of(ours, (1, 3, None)), epochs_of(theirs, (1, 3, None)))
    assert_recorded(ours)


def test_spawned_workers_record(cpu):
    options = {"batch_size": 4, "num_workers": 1, "persistent_workers": True}
    ours = DataLoader(own(kind=Stream), engine=cpu, multiprocessing_context="spawn", **options)
    assert_equal(epochs_of(ours), epochs_of(data.DataLoader(own(kind=Stream), **options)))
    assert ours.report() == {"images": 28, "on_host": 0, "reasons": {}}


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("kind", [Pairs, Stream])
def test_batches_are_made_ahead(cpu, kind, persistent):
    options = {"num_workers": 1, "persistent_workers": persistent}
    assert is_made_ahead(DataLoader(own(kind=kind), engine=cpu, **options), cpu)


def test_a_folder_is_recorded_if_asked_or_if_no_reader_knows_a_step(root, cpu):
    unknown = T.Compose([lambda image: image.rotate(90), AUGMENT])
    for transform, record in (AUGMENT, True), (unknown, None):
        folder = ImageFolder(root, transform)
        ours = DataLoader(folder, 4, True, engine=cpu, record=record)
        assert_equal(epochs_of(ours), epochs_of(data.DataLoader(folder, 4, True)))
        assert_recorded(ours)
        assert ours.dataset is folder


@pytest.mark.filterwarnings("error")
def test_without_recording_no_engine_is_opened(monkeypatch):
    monkeypatch.setenv("WARMPIX_CACHE_SIZE", "no engine could be opened with this")
    ours = DataLoader(own(), 4, record=False)
    assert_equal(epochs_of(ours), epochs_of(data.DataLoader(own(), 4)))
    assert ours.report()["images"] == 0


@pytest.mark.parametrize("workers", [0, 2])
def test_the_report_names_the_line_that_needed_pixels(cpu, workers):
    dataset = Pairs(lambda n: (drawn_on if n < 3 else augmented)(FILES[n]), range(14))
    ours = DataLoader(dataset, 4, num_workers=workers, engine=cpu)
    assert_equal(epochs_of(ours), epochs_of(data.DataLoader(dataset, 4, num_workers=workers)))
    line = f"own_data.py:{drawn_on.__code__.co_firstlineno + 1} ImageDraw"
    assert ours.report() == {"images": 28, "on_host": 6, "reasons": {line: 6}}
    assert pickle.loads(pickle.dumps(DataLoader(own()))).report()["images"] == 0


def test_a_client_does_not_record():
    with warmpix.Client("http://127.0.0.1:1") as client:  # which is never called
        with pytest.raises(warmpix.InvalidArgumentError, match="needs an Engine"):
            DataLoader(own(), engine=client, record=True)
        with pytest.warns(UserWarning, match="only deferred images"):
            ((images, _),) = DataLoader(Pairs(fixed), 14, engine=client)
    assert_equal(images, expected(range(14)))


@pytest.mark.parametrize("option", [{"exif": True}, {"store_size": 20}, {"mode": "unchanged"}])
def test_an_option_for_deferred_images_is_not_ignored_in_silence(root, cpu, option):
    (name,) = option
    with pytest.raises(warmpix.InvalidArgumentError, match=name):
        DataLoader(own(), engine=cpu, record=True, **option)
    with pytest.raises(warmpix.InvalidArgumentError, match="ElasticTransform"):
        DataLoader(ImageFolder(root, T.ElasticTransform()), engine=cpu, **option)
    with pytest.warns(UserWarning, match=f"{name} does not apply"):
        ((images, _),) = DataLoader(Pairs(fixed), 14, engine=cpu, **option)
    assert_equal(images, expected(range(14)))


@pytest.mark.parametrize("workers", [0, 2])
def test_beside_placeholders_all_else_is_made_on_the_host(engine, workers):
    deferred = defer(FIXED)
    dataset = Pairs(deferred, target=lambda n: fixed(FILES[n]))
    loader = DataLoader(dataset, 4, num_workers=workers, engine=engine)
    firsts, seconds = map(torch.cat, zip(*loader, strict=True))
    assert_equal([firsts, seconds], [expected(range(14))] * 2)
    assert (str(firsts.device), str(seconds.device)) == (engine.device, "cpu")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Pairs, Together])
def test_a_file_that_pillow_refuses_is_skipped(cpu, kind, workers):
    files = with_bad([1, 4, 5, 6, 7])
    files[9] = files[9][:-200]
    loader = DataLoader(kind(fixed, files), 4, num_workers=workers, engine=cpu, on_error="skip")
    seen = []
    for images, labels in loader:
        assert_equal(images, expected(labels))
        seen.append(loader.last_indices)
        assert sorted(labels.tolist()) == seen[-1]
    assert seen == [[0, 2, 3], [8, 10, 11], [12, 13]]
    assert list(loader.errors) == [f"sample {n}" for n in (1, 4, 5, 6, 7, 9)]
    assert isinstance(loader.errors["sample 1"], warmpix.NotAnImageError)


def test_what_cannot_be_skipped_raises_as_under_torch(cpu):
    options = {"engine": cpu, "on_error": "skip"}
    with pytest.raises(Image.UnidentifiedImageError):
        list(DataLoader(Stream(fixed, with_bad([3])), 4, **options))
    with pytest.raises(Image.UnidentifiedImageError):
        list(DataLoader(Pairs(fixed, with_bad([3])), 4, engine=cpu))
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(Pairs(fixed, target=lambda n: 1 / n), 4, **options))


def test_ranks_stay_in_step_when_a_batch_is_wholly_bad(cpu, as_rank):
    as_rank(0)
    seen = []
    for images, labels in DataLoader(
        Pairs(fixed, with_bad(range(4, 12))), 4, engine=cpu, on_error="skip"
    ):
        assert_equal(images, expected(labels))
        seen.append(labels.tolist())
        images.zero_(), labels.zero_()
    assert seen == [[0, 1, 2, 3]] * 3 + [[12, 13]]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Pairs, Stream])
def test_a_seeded_pass_is_resumed_without_decoding_what_it_skips(open_engine, kind, workers):
    def loader(engine):
        return DataLoader(own(kind=kind), 2, num_workers=workers, seed=3, engine=engine)

    batches = iter(first := loader(open_engine("cpu")))
    given, state = list(itertools.islice(batches, 3)), first.state_dict()
    seed_all(9)
    (second := loader(engine := open_engine("cpu"))).load_state_dict(state)
    assert_equal(list(second), list(batches))
    assert engine.stats()["decodes"] == 14 - len(labels_of(given))


def test_a_recorded_stream_that_does_not_repeat_itself_is_not_resumed(cpu):
    first = DataLoader(own(kind=Stream), 2, seed=3, engine=cpu)
    next(batches := iter(first))
    second = DataLoader(own(FILES[::-1], Stream), 2, seed=3, engine=cpu)
    second.load_state_dict(first.state_dict())
    with pytest.raises(warmpix.InvalidArgumentError, match="does not give the files"):
        list(second)
    batches.close()


def test_a_loader_inside_a_data_set_gives_its_images_on_the_host(engine):
    class Outer(data.IterableDataset):
        def __iter__(self):
            for images, labels in DataLoader(Pairs(fixed), 7):
                yield images.numpy() * 1, labels

    for workers in 0, 1:
        for images, labels in DataLoader(Outer(), None, num_workers=workers, engine=engine):
            assert_equal(images, expected(labels))


def test_nothing_is_replaced_outside_the_data_sets_calls_or_for_other_threads(cpu):
    def members():
        owners = Image, Image.Image, np, torch, torch.Tensor, T.functional
        return [{k: v for k, v in vars(one).items() if callable(v)} for one in owners]

    def fetch(file):
        (other := threading.Thread(target=lambda: kinds.add(type(fixed(file))))).start()
        other.join()
        return fixed(file)

    list(DataLoader(Pairs(fixed), 14, engine=cpu))  # for what is imported late
    before, kinds = members(), set()
    for images, _ in (loader := DataLoader(Pairs(fetch), 7, engine=cpu)):
        assert members() == before
        kinds.add(type(images))
    assert kinds == {torch.Tensor}
    assert loader.report()["images"] == 14


@pytest.mark.parametrize("is_leaving", [False, True])
def test_a_signal_while_pillow_is_being_replaced_leaves_it_as_it_was(cpu, monkeypatch, is_leaving):
    fetched, members, set_member = [], dict(vars(Image.Image)), scope._set_member

    def interrupted(*given):
        set_member(*given)
        if bool(fetched) == is_leaving:
            signal.raise_signal(signal.SIGUSR1)

    loader = DataLoader(Pairs(fixed, target=fetched.append), collate_fn=list, engine=cpu)
    monkeypatch.setattr(scope, "_set_member", interrupted)
    with handling(signal.SIGUSR1, ring), pytest.raises(Rang):
        next(iter(loader))
    assert vars(Image.Image) == members
    assert type(fixed(FILES[0])) is torch.Tensor


def test_the_collate_fn_that_it_shows_passes_for_the_users(cpu):
    class Collate:
        scale = 1

        def __call__(self, samples):
            return data.default_collate(samples)[0] * self.scale

    loader = DataLoader(Pairs(fixed), 14, collate_fn=Collate(), engine=cpu)
    assert isinstance(loader.collate_fn, Collate)
    loader.collate_fn.scale += 1
    assert_equal(list(loader), [expected(range(14)) * 2])
