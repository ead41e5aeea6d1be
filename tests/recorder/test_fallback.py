"""What is not recorded gets real pixels, is right, and is reported."""

import copy
import ctypes
import io
import os
import pickle
import random
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFile, ImageStat, JpegImagePlugin
from PIL.Image import open as open_image

from tests.support.images import jpeg, picture, save
from tests.support.recording import assert_equal, both_ways, opened, recorded, replayed, torch
from warmpix.frontends.recorder import pictures, soundness
from warmpix.native import REFERENCES
from warmpix.torch import recording
from warmpix.torch.recording import Recorder

T = pytest.importorskip("torchvision.transforms")
to_tensor = T.ToTensor()


@pytest.fixture
def cpu(open_engine):
    return open_engine("cpu")


def drawn_on(image):
    ImageDraw.Draw(image).line((0, 0, 30, 30), "red")
    return to_tensor(image)


def by_opencv(image):
    return torch.from_numpy(pytest.importorskip("cv2").resize(np.array(image), (20, 10)))


def by_c_code(image):
    array = np.asarray(image).copy()
    ctypes.memset(array.ctypes.data, 7, 99)
    return torch.from_numpy(array), zlib.crc32(np.array(image))


def in_a_later_round(image):
    array, sums = None, []
    for _ in range(2):
        sums.append(array is not None and zlib.crc32(array))
        array = np.array(image)
    return sums


def through_a_shared_array(image):
    tensor = to_tensor(image)
    array = tensor.numpy()
    before = tensor + 1
    memoryview(array).cast("B")[:8] = bytes(8)
    return before, tensor * 2


def through_a_reversed_array(image):
    array = np.array(image)
    mirror = array[:, ::-1]
    mirror += 1
    mirror[:, :3] = 0
    return torch.from_numpy(array)


def on_another_thread(image):
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(lambda: to_tensor(image.rotate(5)) + 1).result()


def as_text(image):
    return len("%s" % np.array(image))  # noqa: UP031


NEED_PIXELS = {
    "ImageDraw": drawn_on,
    "numpy.array": by_opencv,
    "numpy.asarray": by_c_code,
    "numpy.array ": in_a_later_round,
    "numpy.array  ": lambda image: list(map(np.array, [image])),
    "Tensor.numpy": through_a_shared_array,
    "ndarray.__iadd__": through_a_reversed_array,
    "Image.save": lambda image: save(image, "PNG"),
    "Image.getpixel": lambda image: image.getpixel((3, 4)),
    "PixelAccess": lambda image: image.load()[3, 4],
    "ImageStat.__init__": lambda image: ImageStat.Stat(image).mean,
    "Image.__getstate__": lambda image: to_tensor(copy.deepcopy(image)),
    "torch.pow": lambda image: to_tensor(image) ** 2.2,
    "ndarray.__str__": as_text,
    "Tensor.tolist": lambda image: to_tensor(image).tolist(),
    "pickle": lambda image: pickle.loads(pickle.dumps(to_tensor(image))),
    "a PIL image in the batch": lambda image: image,
}


@pytest.mark.parametrize("reason", NEED_PIXELS)
def test_code_that_needs_pixels(engine, reason):
    _, counts = both_ways(engine, lambda: NEED_PIXELS[reason](opened().resize((40, 40))))
    assert (counts.images, counts.on_host) == (1, 1)
    assert next(iter(counts.reasons)).endswith(reason.strip())


def test_a_reason_names_the_programs_line(cpu):
    _, counts = recorded(cpu, lambda: [drawn_on(opened()), to_tensor(opened())])
    line = drawn_on.__code__.co_firstlineno + 1
    reasons = {f"test_fallback.py:{line} ImageDraw": 1}
    assert counts.as_dict() == {"images": 2, "on_host": 1, "reasons": reasons}


def test_a_lazy_image_may_go_to_another_thread(cpu):
    both_ways(cpu, lambda: on_another_thread(opened().resize((40, 40))))


def test_images_that_fell_back_still_come_on_the_device(engine):
    webp = save(picture(0), "WEBP")

    def make():
        return (
            drawn_on(opened()),
            to_tensor(opened()) ** 2.2,
            to_tensor(Image.open(io.BytesIO(webp))),
        )

    got, counts = both_ways(engine, make)
    assert {one.device.type for one in got} == {"cuda" if "cuda" in engine.device else "cpu"}
    assert counts.on_host == 3


def damaged(seed):
    rng = random.Random(seed)
    data = bytearray(rng.choice(GOOD_FILES))
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(data))
        data[at : at + rng.choice([1, 1, 1, 9, 9999])] = rng.choice(
            [b"", b"\xff", rng.randbytes(1)]
        )
    return bytes(data)


GOOD_FILES = [
    *(
        jpeg(0, 24, 16, **more)
        for more in ({}, {"progressive": True}, {"restart_marker_blocks": 1})
    ),
    save(picture(0, 24, 16), "PNG"),
]


def attempt(data):
    try:
        return to_tensor(open_image(io.BytesIO(data)).convert("RGB"))
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("allows_truncated", [False, True])
def test_a_program_catches_bad_files_as_ever(engine, monkeypatch, allows_truncated):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", allows_truncated)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
    got, counts = both_ways(engine, lambda: [attempt(damaged(seed)) for seed in range(400)])
    assert sum(isinstance(one, type) for one in got) > 50
    assert counts.images - counts.on_host > 50


def png_of(stream):
    """A grey PNG of 4 x 3 pixels whose checksums are right, whatever it holds."""
    chunks = b"IHDR" + struct.pack(">IIB4x", 4, 3, 8), b"IDAT" + stream, b"IEND"
    sealed = [(len(one) - 4).to_bytes(4) + one + zlib.crc32(one).to_bytes(4) for one in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(sealed)


@pytest.mark.parametrize("allows_truncated", [False, True])
def test_a_program_catches_a_png_from_a_faulty_writer(cpu, monkeypatch, allows_truncated):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", allows_truncated)
    good = zlib.compress(rows := b"\1abcd" * 3)
    short, bad_filter = zlib.compress(rows[:-2]), zlib.compress(rows[:10] + b"\7abcd")
    streams = good, good[:5], good[:-1] + b"?", b"no stream", short, bad_filter
    got, counts = both_ways(cpu, lambda: [attempt(png_of(one)) for one in streams])
    assert got.count(OSError) == (0 if allows_truncated else 5)
    assert counts.on_host == 5


def test_the_native_search_for_markers():
    rng, reference = random.Random(0), REFERENCES["find_marker"]
    for _ in range(500):
        data = bytes(rng.choices(b"\xff\xff\x00\x01\xcf\xd0\xd7\xd8", k=rng.randrange(9)))
        assert soundness.find_marker(data, start := rng.randrange(10)) == reference(data, start)


def test_later_changes_to_a_file_or_an_argument_change_nothing(cpu, tmp_path):
    def make():
        (path := tmp_path / "scratch.jpg").write_bytes(jpeg(0))
        with Image.open(path) as image:
            image = image.convert("RGB")
        path.write_bytes(jpeg(1))
        levels, matrix, noise = list(range(256)) * 3, [1, 0, 2, 0, 1, 3], torch.rand(3, 48, 64)
        stamp = Image.frombytes("RGB", (4, 4), bytes(48))
        changed = image.point(levels).transform(image.size, Image.AFFINE, matrix)
        changed.paste(stamp)
        tensor = to_tensor(changed) + noise
        levels.reverse(), matrix.reverse(), noise.zero_(), stamp.putpixel((0, 0), (9, 9, 9))
        image.paste("red", (0, 0, 64, 48)), changed.paste("red", (0, 0, 64, 48))
        return tensor

    assert not both_ways(cpu, make)[1].on_host


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_an_image_shows_changes_to_its_array_where_pillows_does(cpu, mode):
    def make():
        array = np.array(opened(0, mode))
        image, own = Image.fromarray(array), Image.fromarray(array)
        own.paste("red", (0, 0, 9, 9))
        before = to_tensor(image)
        array += 1
        between = to_tensor(image)
        array[:5] = 0
        return before, between, to_tensor(image), to_tensor(own)

    both_ways(cpu, make)


def test_images_and_tensors_that_are_kept(cpu):
    recorder, expected = Recorder(), opened()
    with recorder:
        kept = [opened() for _ in range(4)]
        tensors = list(map(to_tensor, kept))
    assert_equal(replayed(cpu, recorder.pack(tensors[:1]), recorder), [to_tensor(expected)])
    assert isinstance(kept[0], JpegImagePlugin.JpegImageFile)
    assert kept[0].tobytes() == expected.tobytes()
    assert type(kept[0]) is JpegImagePlugin.JpegImageFile
    assert pickle.loads(pickle.dumps(kept[1])).tobytes() == expected.tobytes()
    assert_equal(tensors[1] + 1, to_tensor(expected) + 1)
    with recorder:
        batch = [to_tensor(kept[2].rotate(9)), tensors[0], tensors[1], drawn_on(kept[3])]
    again = [to_tensor(expected.rotate(9)), *[to_tensor(expected)] * 2, drawn_on(expected)]
    assert_equal(replayed(cpu, recorder.pack(batch), recorder), again)


def test_nothing_is_replaced_afterwards_or_lazy_on_other_threads():
    def members():
        owners = Image, Image.core, Image.Image, ImageFile.ImageFile, np, torch, T.functional
        return [dict(vars(owner)) for owner in owners]

    made, before = [], (to_tensor(opened()), members())[1]
    with pytest.raises(ZeroDivisionError), Recorder():  # noqa: PT012
        assert type(to_tensor(opened())) is not torch.Tensor
        thread = threading.Thread(target=lambda: made.append(to_tensor(opened())))
        thread.start()
        thread.join()
        raise ZeroDivisionError
    assert type(made[0]) is torch.Tensor
    for now, then in zip(members(), before, strict=True):
        assert [name for name in then if now[name] is not then[name]] == []


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_does_not_inherit_another_threads_scope():
    recorder, real = Recorder(), np.array
    with ThreadPoolExecutor(1) as other:
        other.submit(recorder.__enter__).result()
        if not (child := os.fork()):
            os._exit(np.array is not real)
        other.submit(recorder.__exit__).result()
    assert os.waitpid(child, 0)[1] == 0


def test_images_outlive_a_loader_within_a_data_set():
    expected = opened().rotate(5)
    with Recorder(), Recorder():
        kept = opened().rotate(5)
    ImageDraw.Draw(kept).point((0, 0), "red"), ImageDraw.Draw(expected).point((0, 0), "red")
    assert kept.tobytes() == expected.tobytes()


def scripted(image):
    return T.functional.normalize(image, [0.5], [2.0]) + torch.ones(3, 1, 1)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_compilers_and_pickle_know_the_replaced_functions(cpu):
    table = {np.array: 1, torch.zeros: 2}  # such as Numba's

    def make():
        image, zeros = to_tensor(opened()), pickle.loads(pickle.dumps(torch.zeros))
        return torch.jit.script(scripted)(image), table[np.array], table[zeros]

    recorded(cpu, make)  # before TorchScript has it in its cache
    both_ways(cpu, make)


def record(recorder):
    with recorder:
        return recorder.pack(to_tensor(opened().transpose(Image.FLIP_LEFT_RIGHT)) * 2)


def test_a_difference_in_the_first_batch_stops_the_recorder(engine, monkeypatch):
    expected, recorder = to_tensor(opened()).flip(2) * 2, Recorder()
    monkeypatch.setattr(pictures, "flipped", lambda picture, axis: picture)
    first, in_flight = record(recorder), record(recorder)
    with pytest.warns(RuntimeWarning, match="first batch differs"):
        assert_equal(replayed(engine, first, recorder), expected)
    assert_equal(replayed(engine, in_flight, recorder), expected)
    assert_equal((later := record(recorder)).batch, expected)
    assert later.counts.reasons == {"recording has stopped": 1}


def test_only_the_first_batch_is_checked(cpu):
    first = record(recorder := Recorder())
    replayed(cpu, first, recorder)
    assert first.calls
    assert record(recorder).calls is None


def test_an_unknown_release_is_not_recorded(monkeypatch):
    monkeypatch.setattr("PIL.__version__", "99.0.0")
    monkeypatch.setattr(recording, "_UNKNOWN", recording._unknown_library())
    with pytest.warns(RuntimeWarning, match="Pillow 99.0.0 is unknown"):
        made = record(Recorder())
    assert type(made.batch) is torch.Tensor
    assert made.counts.on_host == 1
