"""Uses all of a released `Client` on a server: `python -m tests.release.drive PLAN`.

PLAN is JSON, with the client's `url`, `share` and `api_key`, and the `device` of its results. This
runs on the release's warmpix, and prints the names of the members that it used.
"""

import asyncio
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import warmpix
from tests.release.install import check_origin
from tests.release.samples import BAD_FILES
from tests.support.images import assert_same, exif_with, jpeg, picture, reference, save
from warmpix import Key, RandomBoxes, Transform

FILES = [
    jpeg(1),
    jpeg(2, 80, 60, subsampling=0),
    jpeg(3, exif=exif_with(6)),
    jpeg(4, progressive=True),
    save(picture(5), "PNG"),
]
KEYS = [Key.of(data) for data in FILES]
PIXELS = [reference(data) for data in FILES]
ABSENT = Key("0" * 64)
USED = set()
SMALL = Transform(resize=(20, 30))
ERRORS = {
    "empty": warmpix.EmptyImageError,
    "not_an_image": warmpix.NotAnImageError,
    "unsupported": warmpix.UnsupportedImageError,
    "truncated": warmpix.TruncatedImageError,
    "corrupt": warmpix.CorruptImageError,
    "too_large": warmpix.TooLargeError,
}


def resized(pixels, height=20, width=30, filter=Image.Resampling.BILINEAR):
    return np.asarray(Image.fromarray(pixels).resize((width, height), filter))


def small_batch(images):
    return np.stack([resized(pixels) for pixels in images])


def check_adding(client):
    for cached in (False, True):
        results = client.add(FILES)
        found = [(r.key, r.shape, r.cached, r.stored, r.error) for r in results]
        assert found == [
            (k, p.shape, cached, True, None) for k, p in zip(KEYS, PIXELS, strict=True)
        ], found
    assert results[-1].decoder == results[0].decoder
    (result,) = client.add(FILES[2], exif=False, store_size=24)
    assert (result.key, result.shape) == (Key.of(FILES[2], exif=False, store_size=24), (24, 32, 3))


def check_reading(client):
    for source, cached in ((FILES[0], False), (FILES[0], True), (KEYS[0], True)):
        with client.get(source) as lease:
            assert (lease.key, lease.cached, lease.device) == (KEYS[0], cached, client.device)
            assert_same(lease.numpy(), PIXELS[0])
    assert_same(client.get(FILES[2], exif=False).numpy(), reference(FILES[2], exif=False))
    assert_same(client.get(FILES[0], store_size=24).numpy(), resized(PIXELS[0], 24, 32))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.jpg")
        path.write_bytes(FILES[1])
        tensors = client.read([KEYS[0], path, *FILES[2:]])
    for tensor, pixels in zip(tensors, PIXELS, strict=True):
        assert_same(tensor.numpy(), pixels)


def check_batches(client):
    client.add(FILES[0])
    kept = client.batch([KEYS[0], *FILES[1:]], SMALL)
    assert [result.cached for result in kept.results] == [True, False, False, False, False]
    for _ in range(6):  # shared buffers are returned and lent again
        assert_same(client.batch(KEYS[::-1], SMALL).numpy(), small_batch(PIXELS[::-1]))
    assert_same(kept.numpy(), small_batch(PIXELS))
    assert kept.device == client.device

    batch = client.batch(FILES[:2], SMALL, boxes=[(2, 4, 30, 40), None], flips=[False, True])
    expected = [resized(PIXELS[0][2:32, 4:44]), resized(PIXELS[1])[:, ::-1]]
    assert_same(batch.numpy(), np.stack(expected))

    boxes = RandomBoxes(range(len(FILES)), scale=(0.3, 0.9))
    drawn = boxes.draw([pixels.shape[:2] for pixels in PIXELS])
    cut = [
        p[top : top + h, left : left + w]
        for p, (top, left, h, w) in zip(PIXELS, drawn, strict=True)
    ]
    assert_same(client.batch(FILES, SMALL, boxes=boxes).numpy(), small_batch(cut))

    numbers = {"mean": (0.4, 0.5, 0.6), "std": 0.25, "dtype": "float32"}
    spec = Transform(resize=24, crop=20, filter="bicubic", channels="BGR", layout="NCHW", **numbers)
    pixels = resized(PIXELS[0], 24, 32, Image.Resampling.BICUBIC)[2:22, 6:26, ::-1]
    floats = (pixels.astype(np.float32) / 255 - np.float32(spec.mean)) / np.float32(0.25)
    assert_same(client.batch(FILES[0], spec).numpy(), floats.transpose(2, 0, 1)[None])

    small, whole = client.views(FILES[0], [SMALL, Transform()], seeds=[1])
    assert_same(small.numpy(), small_batch(PIXELS[:1]))
    assert_same(whole.numpy()[0], PIXELS[0])

    stored = client.batch(FILES[2], exif=False, store_size=24)
    assert_same(stored.numpy()[0], resized(reference(FILES[2], exif=False), 24, 32))
    if client.device == "cpu":
        out = np.zeros((len(FILES), 20, 30, 3), np.uint8)
        client.batch(FILES, SMALL, out=out)
        assert_same(out, small_batch(PIXELS))
        assert_same(np.from_dlpack(kept), out)


def check_bookkeeping(client):
    before = client.stats()
    decoder = client.add(FILES[:2])[0].decoder
    assert sorted(client.keys()) == sorted(KEYS[:2])
    assert (KEYS[0] in client, KEYS[2] in client) == (True, False)
    assert client.missing(KEYS) == KEYS[2:]
    client.get(KEYS[0]).release()
    client.pin(KEYS[0])
    assert client.info(KEYS[0]) == (KEYS[0], PIXELS[0].shape, decoder, 1, True)
    client.unpin(KEYS[0])
    assert not client.info(KEYS[0]).pinned
    assert (client.remove(KEYS[0]), client.remove(KEYS[0])) == (True, False)
    after = client.stats()
    assert [after[name] - before[name] for name in ("hits", "misses", "entries")] == [1, 2, 1]
    client.clear()
    assert client.keys() == []


def check_errors(client):
    bad, kinds = [*BAD_FILES.values(), ABSENT], [*map(ERRORS.get, BAD_FILES)]
    kinds.append(warmpix.NotCachedError)
    assert [type(result.error) for result in client.add(bad)] == kinds
    for source, kind in zip(bad, kinds, strict=True):
        with pytest.raises(kind):
            client.get(source)
        for call in (client.read, client.batch):
            with pytest.raises(kind) as raised:
                call([FILES[0], source])
            assert raised.value.index == 1
    batch = client.batch([*bad, "absent.jpg", FILES[1]], SMALL, on_error="skip")
    assert [*map(type, batch.errors.values())] == [*kinds, warmpix.UnreadablePathError]
    assert batch.indices == [len(bad) + 1]
    assert_same(batch.numpy(), small_batch(PIXELS[1:2]))
    assert client.batch(bad, SMALL, on_error="skip").shape == (0, 20, 30, 3)
    for call in (client.info, client.pin, client.unpin):
        with pytest.raises(warmpix.NotCachedError):
            call(ABSENT)
    with pytest.raises(warmpix.InvalidArgumentError):
        client.batch(FILES[:2])  # of two sizes


def check_awaiting(**arguments):
    async def scenario():
        async with warmpix.AsyncClient(**arguments) as client:
            return await asyncio.gather(*(client.batch(data, SMALL) for data in FILES))

    for batch, pixels in zip(asyncio.run(scenario()), PIXELS, strict=True):
        assert_same(batch.numpy(), small_batch([pixels]))
        assert batch.geometry.original_size.tolist() == [list(pixels.shape[:2])]


def check_refusal(url, share):
    for api_key in (None, "another-key"):
        with (
            pytest.raises(warmpix.UnauthorizedError),
            warmpix.Client(url, share=bool(share), api_key=api_key) as client,
        ):
            client.get(FILES[0])


class Watched(warmpix.Client):
    def __getattribute__(self, name):
        USED.add(name)
        return super().__getattribute__(name)


def main(url, share, api_key, device):
    with Watched(url, share=share, api_key=api_key) as client:
        assert client.device == device
        for check in (check_adding, check_reading, check_batches, check_bookkeeping, check_errors):
            client.clear()
            check(client)
        if share:
            assert client.stats()["shared_bytes"] > 0
    check_awaiting(url=url, share=share, api_key=api_key)
    if api_key:
        check_refusal(url, share)
    check_origin()
    print(*USED)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
