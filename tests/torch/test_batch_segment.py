import os

import pytest

torch = pytest.importorskip("torch")

from warmpix.torch.batch_segment import BatchSegment  # noqa: E402


def files_of(number):
    return [bytes([number]) * (5000 * (number % 3) + 1), b"end"]


def test_a_worker_reuses_segments_but_none_that_is_still_read():
    loader = torch.utils.data.DataLoader(
        list(map(files_of, range(40))), None, num_workers=1, collate_fn=BatchSegment
    )
    held, inodes = {}, set()
    for number, batch in enumerate(loader):
        inodes.add(os.fstat(batch._segment.descriptor).st_ino)
        assert list(map(bytes, batch.files())) == files_of(number)
        if number % 13 == 0:
            held[number] = batch.files()
    assert len(inodes) <= 12
    assert {number: list(map(bytes, files)) for number, files in held.items()} == {
        number: files_of(number) for number in (0, 13, 26, 39)
    }
