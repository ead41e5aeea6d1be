"""The steps of `Transform` beyond resize and crop, on an engine and through a server."""

import dataclasses
import io
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import warmpix
from tests.conftest import CLUSTERS, GPU
from tests.support import random_steps
from tests.support.emulated import sanitizer_environment
from tests.support.images import assert_same, jpeg, reference, reference_image, save
from tests.support.models import MADE, assert_same_tensor, corpus_batches, import_torch
from tests.support.pipeline import expected_batch, transformed
from tests.support.server import ROOT, Cluster, Server, problem
from warmpix import Patches, Tiles, Transform

FILES = MADE[:7]
SIZES = np.array([reference(data).shape[:2] for data in FILES])
FLOATS = {"mean": (0.4, 0.5, 0.6), "std": 0.3, "dtype": "float32"}
SPECS = [
    Transform(resize=20, crop=(25, 17), fill=(1, 2, 3), channels="BGR", crop_rounding="floor"),
    Transform.letterbox(48, layout="channels_last", **FLOATS),
    Transform(resize=(9, 14), dtype="bfloat16", layout="channels_last", arithmetic="torch"),
    Transform(resize=20, max_size=45, pad="largest", fill=(9, 8, 7), layout="NCHW", **FLOATS),
    Transform(max_size=30, pad="largest", pad_value=7, channels="L"),
    Transform(max_size=30, pad=32, layout="channels_last"),
    Transform(resize=11, ragged=True, layout="NCHW", dtype="float16"),
    Transform(tiles=Tiles(16, most=6, thumbnail=False)),
    Transform(tiles=Tiles(12), layout="channels_last"),
    Transform(multiple=8, max_area=999, patches=Patches(4, 2, 2), layout="NCHW", **FLOATS),
    Transform(resize_rule="patches", patches=Patches(4, count=30), pad_value=0),
]


def split(batch):
    return [part.numpy() for part in batch.split()]


def letterboxed(cv2, pixels, height, width, stride=None):
    ratio = min(height / pixels.shape[0], width / pixels.shape[1])
    rows, columns = (round(side * ratio) for side in pixels.shape[:2])
    resized = cv2.resize(pixels, (columns, rows), interpolation=cv2.INTER_LINEAR)
    if stride:
        height, width = rows + (height - rows) % stride, columns + (width - columns) % stride
    top, left = round((height - rows) / 2 - 0.1), round((width - columns) / 2 - 0.1)
    border = top, height - rows - top, left, width - columns - left
    return cv2.copyMakeBorder(resized, *border, cv2.BORDER_CONSTANT, value=(114,) * 3)


def test_the_letterbox(engine):
    cv2 = pytest.importorskip("cv2")
    for size in ((32, 32), (47, 200), (333, 150)):
        expected = [letterboxed(cv2, reference(data), *size) for data in FILES]
        assert_same(engine.batch(FILES, Transform.letterbox(size)).numpy(), np.stack(expected))


def test_the_letterbox_with_a_stride(engine):
    cv2 = pytest.importorskip("cv2")
    for size, stride in (((64, 64), 16), ((47, 200), 7), ((333, 150), 32)):
        batch = engine.batch(FILES, Transform.letterbox(size, stride=stride, ragged=True))
        for got, data in zip(split(batch), FILES, strict=True):
            expected = letterboxed(cv2, reference(data), *size, stride)
            assert_same(got, expected)
            alike = engine.batch([data] * 2, Transform.letterbox(size, stride=stride))
            assert_same(alike.numpy(), np.stack([expected] * 2))
    with pytest.raises(warmpix.InvalidArgumentError, match="crop_multiple needs a crop"):
        Transform(crop_multiple=8)


def test_the_letterbox_on_the_corpus(kernels, kernel_device, open_engine):
    """Against `cpu`, which needs no OpenCV, and against OpenCV if it is there."""
    spec, host = Transform.letterbox(640), open_engine("cpu")
    made = [(f, kernels.batch(f, spec).numpy()) for f in corpus_batches(kernel_device, "YOLO")]
    for files, got in made:
        assert_same(got, host.batch(files, spec).numpy())
    cv2 = pytest.importorskip("cv2", reason="equal to cpu, but OpenCV is not there to compare")
    for files, got in made:
        assert_same(got, np.stack([letterboxed(cv2, reference(f), 640, 640) for f in files]))


def resized_by(arithmetic, filter, image, size):
    if arithmetic == "pillow":
        return np.asarray(image.resize(size[::-1], Image.Resampling[filter.upper()]))
    if arithmetic == "opencv":
        return pytest.importorskip("cv2").resize(np.asarray(image), size[::-1])
    torch = import_torch()
    if filter == "lanczos" and torch.__version__ < "2.12":
        pytest.skip("this torch has no Lanczos")
    tensor = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].contiguous()
    tensor = tensor.float() if arithmetic == "torch_float" else tensor
    tensor = torch.nn.functional.interpolate(tensor, size, mode=filter, antialias=True)
    return tensor.clamp(0, 255).round().byte()[0].permute(1, 2, 0).numpy()


@pytest.mark.parametrize(
    ("arithmetic", "filter"),
    [
        *(("pillow", filter) for filter in ("lanczos", "box", "hamming")),
        *(("torch", filter) for filter in ("bilinear", "bicubic", "lanczos")),
        *(("torch_float", filter) for filter in ("bilinear", "bicubic")),
        ("opencv", "bilinear"),
    ],
)
def test_each_arithmetic_with_random_boxes_sizes_and_flips(engine, arithmetic, filter):
    rng = np.random.default_rng(0)
    spec = Transform(filter=filter, arithmetic=arithmetic, ragged=True)
    for _ in range(8):
        sizes = np.exp(rng.uniform(0.7, 5, SIZES.shape)).astype(int)
        boxes = np.hstack([rng.integers(-9, SIZES), rng.integers(1, SIZES + 9)])
        flips = rng.random(len(FILES)) < 0.5
        batch = engine.batch(FILES, spec, boxes=boxes, sizes=sizes, flips=flips)
        for got, data, box, size, flip in zip(
            split(batch), FILES, boxes, sizes, flips, strict=True
        ):
            image = Image.fromarray(transformed(data, Transform(), box))
            expected = resized_by(arithmetic, filter, image, size.tolist())
            assert_same(got, expected[:, ::-1] if flip else expected, f"for {box}, {size}")


def test_padding_and_its_mask(engine):
    images = [transformed(data, Transform(resize=10)) for data in FILES]
    largest = np.max([image.shape[:2] for image in images], axis=0)
    for pad, size in (("largest", largest), ((50, 31), (50, 31))):
        expected = np.full((len(FILES), *size, 3), (1, 2, 3), np.uint8)
        mask = np.zeros(expected.shape[:3], bool)
        for row, image in enumerate(images):
            height, width, _ = image.shape
            expected[row, :height, :width], mask[row, :height, :width] = image, True
        batch = engine.batch(FILES, Transform(resize=10, pad=pad, fill=(1, 2, 3)))
        assert_same(batch.numpy(), expected)
        assert_same(batch.geometry.mask(), mask)


@pytest.mark.parametrize("spec", SPECS)
def test_the_kernels_equal_the_host(kernels, open_engine, spec):
    sources = [*FILES[:3], b"junk", *FILES[3:]]
    options = {"boxes": warmpix.RandomBoxes(range(8)), "flips": [0, 1] * 4, "on_error": "skip"}
    got, expected = (e.batch(sources, spec, **options) for e in (kernels, open_engine("cpu")))
    assert_same(got.numpy(), expected.numpy())
    assert got.counts.sum() == got.shape[0]
    assert len(got.geometry) == len(got.split()) == len(FILES)


def test_random_combinations_equal_the_host(kernels):
    random_steps.run(kernels, 400, seed=0)


@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer runtime")
@pytest.mark.slow
def test_the_kernels_stay_in_bounds_under_sanitizers():
    command = [sys.executable, "-m", "tests.support.random_steps", "150", "1"]
    done = subprocess.run(command, cwd=ROOT, env=sanitizer_environment(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_an_arranged_batch_larger_than_the_cache(open_engine, device):
    engine = open_engine(device, 200_000, scratch_budget="1MiB")
    files = [jpeg(seed, 200 + seed, 150) for seed in range(12)]
    for got, data in zip(split(engine.batch(files, Transform(ragged=True))), files, strict=True):
        assert_same(got, reference(data))


@pytest.mark.parametrize("spec", SPECS)
def test_launches_do_not_grow_with_the_batch(open_engine, spec):
    engine = open_engine("emulated")
    keys = [result.key for result in engine.add(FILES)]
    kernels, launched = engine._runtime.executor.kernels, []
    kernels.update(dict.fromkeys(kernels, lambda *args: launched.append(args)))
    for copies in (1, 40):
        launched.clear()
        engine.batch(keys * copies, spec)
        assert len(launched) == 3 + spec.is_arranged


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_channels_last_and_bfloat16_reach_torch(engine, dtype):
    torch = import_torch()
    plain = Transform(resize=(9, 14), layout="NCHW", **FLOATS)
    expected = torch.from_numpy(expected_batch(FILES, plain)).to(getattr(torch, dtype))
    spec = Transform(**plain.to_dict() | {"dtype": dtype, "layout": "channels_last"})
    batch = engine.batch(FILES, spec)
    for tensor in (torch.from_dlpack(batch), torch.from_dlpack(batch.__dlpack__(copy=True))):
        assert tensor.is_contiguous(memory_format=torch.channels_last)
        assert_same_tensor(tensor, expected)
    assert_same_tensor(torch.from_dlpack(batch.split()[1]), expected[1])
    assert batch.numpy().tobytes() == expected.contiguous().view(torch.uint8).numpy().tobytes()
    out = torch.zeros_like(tensor)
    engine.batch(FILES, spec, out=out)
    assert_same_tensor(out, expected)
    with pytest.raises(warmpix.InvalidArgumentError, match="channels-last order"):
        engine.batch(FILES, spec, out=out.contiguous())
    with pytest.raises(warmpix.InvalidArgumentError, match=f"float16 .* the batch is {dtype}"):
        engine.batch(FILES, spec, out=out.half())


@pytest.mark.parametrize("store_size", [None, 120])
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("flip", [False, True])
def test_geometry_finds_a_mark(engine, store_size, format, flip):
    pixels, mark = np.zeros((240, 400), np.uint8), (160, 96, 208, 128)
    pixels[96:128, 160:208] = 255
    data = save(Image.fromarray(pixels), format)
    for spec, box in [
        (Transform(resize=100, crop=81), None),
        (Transform.letterbox(151), None),
        (Transform(resize=(90, 70), pad=99), (11, 21, 200, 300)),
        (Transform(resize=60, crop=(81, 131)), None),
    ]:
        spec = Transform(**spec.to_dict() | {"fill": 40})
        batch = engine.batch(data, spec, boxes=[box], flips=[flip], store_size=store_size)
        geometry, image = batch.geometry, batch.numpy()[0, ..., 0]
        rows, columns = np.nonzero(image > 127)
        found = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        assert geometry.to_output([mark])[0] == pytest.approx(found, abs=0.6)
        assert geometry[0].to_original(geometry[0].to_output(mark)) == pytest.approx(mark)
        assert geometry.original_size.tolist() == [[240, 400]]
        assert geometry.flip.tolist() == [flip]
        assert (image[~geometry.mask()[0]] == 40).all()
        assert image[geometry.mask()[0]][[0, -1]].tolist() == [0, 0]


def test_geometry_in_numbers(engine):
    sources, spec = [b"", jpeg(0, 200, 100)], Transform(resize=50, crop=(60, 40))
    geometry = engine.batch(sources, spec, on_error="skip").geometry
    assert {name: array.tolist() for name, array in geometry.arrays().items()} == {
        "original_size": [[100, 200]],
        "box": [[0, 60, 100, 80]],
        "scale": [[0.5, 0.5]],
        "size": [[50, 40]],
        "padding": [[5, 0, 5, 0]],
        "flip": [False],
        "vertical_flip": [False],
    }
    with pytest.raises(warmpix.InvalidArgumentError, match=r"expected \(1, \.\.\., 4\)"):
        geometry.to_original([[1, 2, 3]])


@pytest.mark.parametrize("arithmetic", ["pillow", "torch", "torch_float", "opencv"])
def test_storing_with_the_transforms_own_filter(engine, arithmetic):
    filter = "bilinear" if arithmetic == "opencv" else "bicubic"
    spec = Transform(resize=40, crop=32, filter=filter, arithmetic=arithmetic)
    batch = engine.batch(FILES, spec, store_size=40, store_filter=spec)
    assert_same(batch.numpy(), engine.batch(FILES, spec).numpy())
    assert_same(batch.geometry.original_size, SIZES)
    key = warmpix.Key.of(FILES[0], store_size=40, store_filter=f"{arithmetic}.{filter}")
    assert batch.results[0].key == key != warmpix.Key.of(FILES[0], store_size=40)
    assert engine.info(key).shape == (40, 58, 3)


def test_the_default_store_filter_keeps_its_key():
    keys = {
        warmpix.Key.of(b"x", store_size=9, store_filter=filter)
        for filter in (None, "bilinear", Image.Resampling.BILINEAR, Transform(crop=3))
    }
    assert len(keys) == 1
    for options in ({"store_filter": "bicubic"}, {"store_size": 9, "store_filter": "torch.box"}):
        with pytest.raises(warmpix.InvalidArgumentError, match="store_filter"):
            warmpix.Key.of(b"x", **options)


@pytest.mark.parametrize("spec", SPECS)
def test_a_transform_survives_json_and_pickle(spec):
    assert Transform(**json.loads(json.dumps(spec.to_dict()))) == spec
    assert pickle.loads(pickle.dumps(spec)) == spec


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"std": 1e-6, "dtype": "float16"}, "which float16 cannot hold"),
        ({"std": 1e-40, "dtype": "bfloat16"}, "which bfloat16 cannot hold"),
        ({"pad": 9, "pad_value": -1}, "which uint8 cannot hold"),
        ({"pad_value": 0}, "pad_value needs pad"),
        ({"pad": "most"}, "pad takes whole numbers"),
        ({"pad": np.ones(2)}, "pad takes whole numbers"),
        ({"pad": 9, "ragged": True}, "pad and ragged"),
        ({"fill": 256}, "fill takes"),
        ({"filter": "bicubic", "arithmetic": "opencv"}, "for opencv"),
        ({"resize_rule": "longer"}, "needs a resize"),
        ({"resize": (9, 9), "max_size": 20}, "max_size goes only"),
        ({"max_area": 99}, "need a multiple"),
        ({"tiles": Tiles(9), "crop": 9}, "tiles decide"),
        ({"patches": {"side": 9}}, "takes a warmpix.Patches"),
    ],
)
def test_bad_steps(options, words):
    with pytest.raises(warmpix.InvalidArgumentError, match=words):
        Transform(**options)


def test_images_that_do_not_fit(open_engine, device):
    engine = open_engine(device, max_pixels=20_000, max_output_size=200_000)
    wrong, large = warmpix.InvalidArgumentError, warmpix.TooLargeError
    for spec, options, error, words in [
        (Transform(pad=131), {}, wrong, "source 1 .* larger than pad"),
        (Transform(patches=Patches(14)), {}, wrong, "no multiple of 14"),
        (Transform(crop=8, patches=Patches(2, count=15)), {}, wrong, "more patches"),
        (Transform(resize=9), {"sizes": [(9, 9)] * 2}, wrong, "give one"),
        (Transform(), {"sizes": [(0, 9)] * 2}, wrong, "sizes takes"),
        (Transform(pad="largest"), {"sizes": [(1, 150), (150, 1)]}, large, "max_pixels"),
        (Transform(crop=2, patches=Patches(2, count=6000)), {}, large, "max_pixels"),
        (Transform(ragged=True, dtype="float32"), {}, large, "max_output_size"),
    ]:
        with pytest.raises(error, match=words):
            engine.batch(FILES[:2], spec, **options)
    stats = engine.stats()
    assert stats["leased_entries"] == 0
    assert device == "cuda:0" or stats["scratch_used_bytes"] == 0


def test_grey_is_pillows(engine):
    for grey in ("before_resize", "after_resize"):
        got = engine.batch(FILES, Transform(resize=(20, 31), channels="L", grey=grey)).numpy()
        for image, row in zip(map(reference_image, FILES), got, strict=True):
            image = image.convert("L") if grey == "before_resize" else image
            expected = image.resize((31, 20), Image.Resampling.BILINEAR).convert("L")
            assert_same(row, np.asarray(expected)[..., None])


@pytest.fixture(scope="module", params=["cpu", GPU, *CLUSTERS])
def server(request, tmp_path_factory):
    device, _, cluster = request.param.partition(" ")
    flags = ["--device", device, "--cache-size", "8MiB"]
    share = ["--share", tmp_path_factory.mktemp("share") / "socket"]
    with Cluster(*flags) if cluster else Server(*flags, *share) as running:
        yield running
        assert "Traceback" not in running.log


def test_a_client_equals_an_engine(server, open_engine):
    engine, sources = open_engine("cpu"), [*FILES[:3], b"junk", *FILES[3:]]
    cases = [(spec, {"flips": [True, False] * 4}) for spec in SPECS]
    cases.append((Transform(ragged=True), {"sizes": [(n + 1, 9) for n in range(8)]}))
    cases.append((SPECS[0], {"store_size": 30, "store_filter": "torch.bicubic"}))
    for shares in {False, not isinstance(server, Cluster)}:
        with warmpix.Client(server.url, share=shares) as client:
            for spec, options in cases:
                got, expected = (
                    side.batch(sources, spec, on_error="skip", **options)
                    for side in (client, engine)
                )
                assert_same(got.numpy(), expected.numpy(), f"for {spec}")
                assert_same(got.counts, expected.counts)
                for name, array in expected.geometry.arrays().items():
                    assert_same(got.geometry.arrays()[name], array, name)
                assert client.batch([], spec).shape == engine.batch([], spec).shape


@pytest.mark.parametrize("kind", [Server, Cluster])
def test_padding_and_masks_count_against_the_limits(kind):
    def post(files, format, **transform):
        body = {"request": json.dumps({"transform": transform})}
        return server.http.post(f"/v1/batch?format={format}", files=files, data=body)

    with kind("--device", "cpu", "--max-pixels", "20000", "--max-output-size", "1MiB") as server:
        for seed in range(6):  # so that some pairs are on two shards
            slivers = [("files", jpeg(seed, *size)) for size in ((1, 200), (200, 1))]
            assert "max_pixels" in problem(post(slivers, "npy", pad="largest"), 413, "too_large")
        many, padded = [("files", jpeg(0, 9, 9))] * 50, {"pad": 128, "channels": "L"}
        assert post(many, "npy", **padded).status_code == 200
        assert "max_output_size" in problem(post(many, "npz", **padded), 413, "too_large")


def test_one_channel_leaves_no_trace_in_a_copy():
    assert dataclasses.replace(Transform(channels="L"), channels="RGB") == Transform()


def test_over_rest(server, open_engine):
    def post(format, **body):
        files = [("files", data) for data in FILES]
        fields = {"request": json.dumps(body)}
        return server.http.post("/v1/batch", params={"format": format}, files=files, data=fields)

    engine = open_engine("cpu")
    for spec in SPECS:
        batch = engine.batch(FILES, spec)
        images = batch.numpy()
        images = np.moveaxis(images, 1, -1) if spec.layout == "channels_last" else images
        plain, archive = (post(format, transform=spec.to_dict()) for format in ("npy", "npz"))
        assert "x-skipped" not in plain.headers
        assert_same(np.load(io.BytesIO(plain.content)), images)
        expected = batch.geometry.arrays() | {"images": images, "counts": batch.counts}
        if not (spec.tiles or spec.patches or spec.ragged):
            expected["mask"] = batch.geometry.mask()
        arrays = np.load(io.BytesIO(archive.content))
        keys = [result.key for result in batch.results]
        listed = {"indices": list(range(len(FILES))), "keys": keys}
        listed |= {"skipped": [], "skipped_codes": [], "skipped_details": []}
        assert set(arrays) == set(expected) | set(listed)
        assert {name: arrays[name].tolist() for name in listed} == listed
        for name, array in expected.items():
            assert_same(arrays[name], array, name)
    for body, words in [
        ({"transform": {"tiles": {"size": True}}}, "not numbers"),
        ({"transform": {"pad": 5}}, "larger than pad"),
        ({"sizes": [[1, 1]]}, "sizes has 1 entries"),
        ({"pad": 5}, 'inside "transform"'),
    ]:
        assert words in problem(post("npy", **body), 400, "invalid_argument")
