"""`install()`: torch's own loaders record, also inside libraries."""

import copy
import gc
import itertools
import multiprocessing
import os
import random
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support.datasets import (
    FILES,
    FIXED,
    Pairs,
    Stream,
    assert_equal,
    expected,
    pytestmark,  # noqa: F401
    seed_all,
    torch,
    write_shards,
)
from tests.support.own_data import AUGMENT, epochs_of, is_made_ahead, mixed_up, opened, own
from warmpix.torch import DataLoader, default_engines, devices, hooks, install

data = torch.utils.data


@pytest.fixture(autouse=True)
def _uninstalled(monkeypatch):
    monkeypatch.setattr(hooks, "_is_installed", False)
    with mock.patch.dict(os.environ):  # in which frameworks leave notes
        yield


@pytest.fixture
def default(monkeypatch, cpu):
    """The engine that loaders open for themselves."""
    monkeypatch.setattr(default_engines, "_shared", {})
    monkeypatch.setattr(default_engines, "_open", lambda *_, **__: (cpu, False))
    return cpu


@pytest.fixture
def both_ways(default):
    """Checks that a function gives the same after `install`, and only then uses the engine."""

    def check(run):
        wanted = run()
        assert default.stats()["decodes"] == 0
        install()
        assert_equal(run(), wanted)
        assert default.stats()["decodes"] == len(FILES)

    return check


def fixed(file):
    return FIXED(opened(file))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Pairs, Stream])
def test_a_subclass_that_was_made_before_gives_torchs_batches(both_ways, kind, workers):
    class Loader(data.DataLoader):
        def __iter__(self):
            return (batch | {"sum": batch["labels"].sum()} for batch in super().__iter__())

    loader = Loader(own(kind=kind), 4, num_workers=workers, collate_fn=mixed_up)
    both_ways(lambda: epochs_of(loader))
    assert loader.collate_fn is mixed_up


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_persistent_workers_of_any_kind(default, method):
    options = {"shuffle": True, "num_workers": 1, "persistent_workers": True}
    wanted = epochs_of(data.DataLoader(own(), 2, **options), (1, 3, None))
    install()
    loader = data.DataLoader(own(), 2, multiprocessing_context=method, **options)
    assert_equal(epochs_of(loader, (1, 3, None)), wanted)
    assert default.stats()["decodes"] == len(FILES)


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_images_come_on_the_gpu_and_may_still_be_pinned(workers, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.pin_memory)
    hooks._let_pinning_pass.cache_clear()
    loader = data.DataLoader(own(), 4, num_workers=workers, pin_memory=True)
    wanted, _ = epochs_of(loader), torch.ones(1, device="cuda")
    install()
    assert_equal(got := epochs_of(loader), wanted)
    for (images, labels), _ in got:
        assert (images.pin_memory().is_cuda, labels.is_pinned()) == (True, True)


class Pinning:
    def __init__(self, samples):
        self.images, self.labels = data.default_collate(samples)

    def pin_memory(self):
        self.images, self.labels = self.images.pin_memory(), self.labels.pin_memory()
        return self


def test_a_batch_may_pin_itself(default, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor + 100)
    install()
    batches = iter(data.DataLoader(Pairs(fixed), 14, collate_fn=Pinning))
    batches._pin_memory = True  # as where there is a GPU
    batch = next(batches)
    assert_equal([batch.images, batch.labels], [expected(range(14)), torch.arange(100, 114)])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_without_images_is_left_alone(monkeypatch, workers):
    monkeypatch.setenv("WARMPIX_CACHE_SIZE", "no engine could be opened with this")
    monkeypatch.setattr(devices.ProgramsDevice, "now", None)
    samples = [{"tokens": torch.arange(4) + n, "volume": torch.ones(3, 8, 8)} for n in range(9)]
    loader = data.DataLoader(samples, 4, True, num_workers=workers)
    wanted = epochs_of(loader)
    install()
    assert_equal(epochs_of(loader), wanted)
    assert next(iter(data.DataLoader([samples], None, collate_fn=lambda same: same))) is samples


def test_images_that_begin_late_in_a_pass_are_recorded_from_their_second_batch(default):
    install()
    batches = list(data.DataLoader(data.ConcatDataset([range(40), Pairs(fixed)])))
    assert_equal(torch.cat(batches[:40]), torch.arange(40))
    assert_equal(torch.cat([images for images, _ in batches[40:]]), expected(range(14)))
    assert default.stats()["decodes"] == 13


def test_our_loader_and_its_parts_change_no_other(default):
    ours = DataLoader(Pairs(fixed), 7)
    list(data.DataLoader(Pairs(fixed), 7))
    assert default.stats()["decodes"] == 0
    for images, labels in data.DataLoader(ours.dataset, 7, collate_fn=ours.collate_fn):
        assert_equal(images, expected(labels))
    assert ours.report()["images"] == default.stats()["decodes"] == 14
    list(data.DataLoader(Pairs(fixed), 7))
    assert default.stats()["hits"] == 0


def test_our_loader_still_follows_its_own_arguments(default):
    install()
    for kind in Pairs, Stream:
        for images, labels in DataLoader(kind(fixed), 7, record=False):
            assert_equal(images, expected(labels))
    assert default.stats()["decodes"] == 0


def test_an_error_costs_only_its_batch_and_workers_end_with_their_iterator(default):
    install()
    before = set(multiprocessing.active_children())
    batches = iter(data.DataLoader(Pairs(fixed, target=lambda n: 1 / (n - 3)), 2, num_workers=1))
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert_equal(next(batches)[0], expected([4, 5]))
    gc.collect()  # the error's traceback
    del batches
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("workers", [0, 1])
def test_loaders_inside_a_data_set_stay_right(both_ways, workers):
    class Outer(data.IterableDataset):
        early = None

        def __iter__(self):
            for images, labels in itertools.chain(self.early, data.DataLoader(Pairs(fixed), 7)):
                yield images.flip(3), labels

    def run():
        Outer.early = iter(data.DataLoader(Pairs(fixed), 7))
        return list(data.DataLoader(Outer(), None, num_workers=workers))

    both_ways(run)


def test_a_fork_of_a_process_that_has_used_cuda_stays_on_the_host(default, monkeypatch, capsys):
    install()
    begun = iter(data.DataLoader(Pairs(fixed), 14))
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    monkeypatch.setenv("WARMPIX_RUN", "report")
    for loader in begun, data.DataLoader(Pairs(fixed), 14), DataLoader(Pairs(fixed), 14):
        assert_equal(next(iter(loader))[0], expected(range(14)))
    assert default.stats()["decodes"] == 0
    assert "Pairs (14 samples) is neither recorded nor checked: a fork" in capsys.readouterr().err


def test_an_unknown_iterator_or_torch_warns_and_is_left_alone(default, monkeypatch):
    class Doubling(data.dataloader._SingleProcessDataLoaderIter):
        def _next_data(self):
            return super()._next_data()[0] * 2

    install()
    with pytest.warns(UserWarning, match="does not know the iterator.*Doubling"):
        assert_equal(list(Doubling(data.DataLoader(Pairs(fixed), 14))), [expected(range(14)) * 2])
    monkeypatch.setattr(hooks, "hook_iterators", hooks.hook_iterators.__wrapped__)
    monkeypatch.delattr(data.dataloader._BaseDataLoaderIter, "_next_data")
    with pytest.warns(UserWarning, match="does not know the DataLoader of torch"):
        install()
    list(data.DataLoader(Pairs(fixed), 14))
    assert default.stats()["decodes"] == 0


@pytest.mark.parametrize(
    ("current", "reserved", "has_model", "variables", "wanted"),
    [
        (None, {}, False, {}, "cuda:0"),
        (None, {}, False, {"LOCAL_RANK": "2"}, "cuda:2"),
        (None, {}, True, {}, "cpu"),
        (0, {}, True, {}, "cpu"),
        (0, {0: 1, 1: 1}, True, {}, "cuda:0"),
        (0, {0: 1, 2: 9}, True, {}, "cuda:2"),
        (1, {0: 1}, True, {}, "cuda:1"),
        (0, {0: 1}, True, {"WARMPIX_DEVICE": "cpu"}, "cpu"),
    ],
)
def test_the_device_is_the_one_that_the_program_uses(
    monkeypatch, current, reserved, has_model, variables, wanted
):
    cuda = SimpleNamespace(
        device_count=lambda: 4,
        is_available=lambda: True,
        is_initialized=lambda: current is not None,
        current_device=lambda: int(current),
        memory_reserved=reserved.get,
    )
    monkeypatch.setattr(devices, "torch", SimpleNamespace(cuda=cuda, nn=torch.nn))
    objects = [torch.nn.Parameter()] * has_model
    monkeypatch.setattr(devices, "gc", SimpleNamespace(get_objects=lambda: objects))
    os.environ.update({"WARMPIX_DEVICE": "", "LOCAL_RANK": ""} | variables)
    assert (device := devices.ProgramsDevice()).now() == wanted
    current = 3  # set late
    assert device.now() == variables.get("WARMPIX_DEVICE", "cuda:3")


def test_a_pass_follows_the_program_to_another_device(monkeypatch, open_engine):
    engines = {name: open_engine("cpu") for name in ("first", "second")}
    names = itertools.chain(["first"] * 2, itertools.repeat("second"))
    monkeypatch.setattr(default_engines, "_shared", {})
    monkeypatch.setattr(default_engines, "_open", lambda name, *_, **__: (engines[name], False))
    monkeypatch.setattr(devices.ProgramsDevice, "now", lambda self: next(names))
    install()
    for images, labels in data.DataLoader(Pairs(fixed), 2):
        assert_equal(images, expected(labels))
    assert [engine.stats()["decodes"] for engine in engines.values()] == [4, 10]


@pytest.fixture
def accelerator():
    accelerate = pytest.importorskip("accelerate")
    yield accelerate.Accelerator(cpu=True)
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


@pytest.mark.parametrize("kind", [Pairs, Stream])
def test_accelerate(both_ways, accelerator, kind):
    loader = accelerator.prepare(data.DataLoader(own(kind=kind), 4, num_workers=2))
    both_ways(lambda: [epochs_of(loader), epochs_of(accelerator.skip_first_batches(loader, 1))])


@pytest.mark.parametrize("installed", [False, True])
def test_batches_are_made_ahead_under_accelerate(default, accelerator, installed):
    if installed:
        install()
    loader = (data.DataLoader if installed else DataLoader)(Pairs(fixed), num_workers=1)
    assert is_made_ahead(accelerator.prepare(loader), default, held=1)


def test_trainer(both_ways, accelerator, tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(torch.nn.Linear):
        def forward(self, images, labels):
            self.seen.append([images, labels])
            return {"loss": super().forward(images.mean()[None]).sum()}

    def run():
        (model := Model(1, 1)).seen = []
        options = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=4, num_train_epochs=2, use_cpu=True,
            dataloader_num_workers=1, dataloader_pin_memory=False, remove_unused_columns=False,
            save_strategy="no", report_to=[], disable_tqdm=True,
        )  # fmt: skip
        transformers.Trainer(model, options, mixed_up, own()).train()
        return model.seen

    both_ways(run)


@pytest.mark.filterwarnings("ignore")
def test_lightning(both_ways):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def training_step(self, batch, index):
            self.seen.append(batch)
            return self.layer(batch[0].mean()[None]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-6)

    def run():
        seed_all(0)
        model = Model()
        model.seen, model.layer = [], torch.nn.Linear(1, 1)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True)
        trainer.fit(model, data.DataLoader(own(), 4, True, num_workers=1))
        return model.seen

    both_ways(run)


@pytest.mark.parametrize("multi_epochs", [False, True])
def test_timm(both_ways, root, multi_epochs):
    timm = pytest.importorskip("timm.data")

    def run():
        seed_all(0)
        loader = timm.create_loader(
            timm.create_dataset("", str(root)), (3, 16, 16), 2, is_training=True, num_workers=1,
            auto_augment="rand-m9-mstd0.5", re_prob=0.5, device=torch.device("cpu"),
            collate_fn=timm.FastCollateMixup(cutmix_alpha=1, num_classes=14),
            use_multi_epochs_loader=multi_epochs,
        )  # fmt: skip
        return epochs_of(loader)

    both_ways(run)


def test_web_loader(both_ways, tmp_path):
    webdataset = pytest.importorskip("webdataset")
    shards = webdataset.WebDataset(write_shards(tmp_path), shardshuffle=False)
    samples = shards.shuffle(4, rng=random).decode("pil").to_tuple("jpg", "cls")
    batches = samples.map_tuple(AUGMENT, int).batched(3)
    both_ways(lambda: epochs_of(webdataset.WebLoader(batches, batch_size=None, num_workers=2)))


class Counting(data.IterableDataset):
    given = 0

    def __iter__(self):
        while self.given < len(FILES):
            self.given += 1
            yield fixed(FILES[self.given - 1])

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [own, Counting])
def test_torchdatas_stateful_loader_saves_the_same_states(both_ways, make, workers):
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def run():
        seed_all(0)
        first, second = (kind(make(), 2, num_workers=workers) for _ in range(2))
        seen = [(batch, copy.deepcopy(first.state_dict())) for batch in first]
        second.load_state_dict(seen[2][1])
        states.append(repr([state for _, state in seen]))
        return [[batch for batch, _ in seen], list(second)]

    states = []
    both_ways(run)
    assert states[0] == states[1]
