"""The recipes of docs/deferred.md."""

import random

import pytest

from tests.conftest import GPU
from tests.support.datasets import (
    FILES,
    FIXED,
    RANDOM,
    Pairs,
    assert_equal,
    expected,
    pytestmark,  # noqa: F401
    torch,
    with_bad,
    write_shards,
)
from warmpix.torch import DataLoader, defer

BAD = [3, 8]


@pytest.fixture(params=["cpu", GPU])
def options(open_engine, request):
    return {"engine": open_engine(request.param), "num_workers": 2, "on_error": "skip"}


def check(pairs):
    seen = []
    for images, labels in pairs:
        assert_equal(images, expected(labels))
        seen += labels.tolist()
    assert sorted(seen) == [n for n in range(len(FILES)) if n not in BAD]


@pytest.mark.parametrize("batched", [False, True])
def test_webdataset(tmp_path, options, batched):
    wds = pytest.importorskip("webdataset")
    shards = wds.WebDataset(write_shards(tmp_path, with_bad(BAD)), shardshuffle=False).shuffle(5)
    dataset = shards.to_tuple("jpg", "cls", "txt").map_tuple(defer(FIXED), int, bytes.decode)
    loader = DataLoader(*((dataset.batched(4), None) if batched else (dataset, 4)), **options)
    batches = list(loader)
    check(batch[:2] for batch in batches)
    for _, labels, captions in batches:
        assert list(captions) == [f"no. {n}" for n in labels]


def test_webdataset_resumes(tmp_path, options):
    wds, shards = pytest.importorskip("webdataset"), write_shards(tmp_path)

    def loader():
        dataset = wds.WebDataset(shards, shardshuffle=2, seed=0).shuffle(5, rng=random)
        return DataLoader(
            dataset.to_tuple("jpg", "cls").map_tuple(defer(RANDOM), int), 2, **options
        )

    first, second = loader(), loader()
    batches = iter(first)
    for _ in range(3):
        next(batches)
    second.load_state_dict(first.state_dict())
    assert_equal(rest := list(second), list(batches))
    assert len(rest) == 5


@pytest.fixture
def parquet_files(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [{"image": {"bytes": f, "path": None}, "label": n} for n, f in enumerate(with_bad(BAD))]
    for number in range(2):
        table = arrow.Table.from_pylist(rows[number::2])
        parquet.write_table(table, tmp_path / f"{number}.parquet", row_group_size=3)
    return sorted(map(str, tmp_path.glob("*.parquet")))


@pytest.mark.parametrize("streaming", [False, True])
def test_hugging_face_datasets(tmp_path, parquet_files, options, streaming):
    datasets, deferred = pytest.importorskip("datasets"), defer(FIXED)
    kind = datasets.IterableDataset if streaming else datasets.Dataset
    dataset = kind.from_parquet(parquet_files, cache_dir=str(tmp_path / "cache"))
    dataset = dataset.cast_column("image", datasets.Image(decode=False))
    if streaming:
        dataset = dataset.map(
            lambda row: {"pixels": deferred(row["image"])}, remove_columns="image"
        )
    else:
        dataset = dataset.with_transform(
            lambda rows: {"pixels": list(map(deferred, rows["image"])), "label": rows["label"]}
        )
    check((batch["pixels"], batch["label"]) for batch in DataLoader(dataset, 4, **options))


def test_parquet(parquet_files, options):
    parquet, deferred = pytest.importorskip("pyarrow.parquet"), defer(FIXED)

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            for file in parquet_files[worker.id :: worker.num_workers]:
                for group in parquet.ParquetFile(file).iter_batches(3):
                    for row in group.to_pylist():
                        yield deferred(row["image"]), row["label"]

    check(DataLoader(Rows(), 4, **options))


def test_lmdb(tmp_path, options):
    lmdb, deferred = pytest.importorskip("lmdb"), defer(FIXED)
    with lmdb.open(str(tmp_path)) as database, database.begin(write=True) as writing:
        for n, file in enumerate(with_bad(BAD)):
            writing.put(b"%d" % n, file)

    def read(n):
        reading = lmdb.open(str(tmp_path), readonly=True, lock=False)
        with reading, reading.begin(buffers=True) as transaction:
            return deferred(transaction.get(b"%d" % n))

    check(DataLoader(Pairs(read, range(len(FILES))), 4, shuffle=True, **options))
