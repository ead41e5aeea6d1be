"""Images on the page at `/`, in headless Chromium."""

import re

import httpx
import numpy as np
import pytest
from PIL import Image

import warmpix
from tests.support.browser import drop, pick, send_once
from tests.support.images import assert_same, exif_with, jpeg, picture, reference, save
from tests.support.pipeline import transformed

PHOTO = jpeg(1, 1024, 512, exif=exif_with(6))
PIXELS_OF = """(canvas) => {
  const { width, height } = canvas;
  return [height, width, canvas.getContext("2d").getImageData(0, 0, width, height).data.join(" ")];
}"""
IS_CUT = "(text) => text.scrollWidth > text.clientWidth || text.scrollHeight > text.clientHeight"


def preview_in(page):
    height, width, samples = page.locator(".card canvas").evaluate(PIXELS_OF)
    return np.array(samples.split(), np.uint8).reshape(height, width, 4)[..., :3]


def thumbnail_of(data):
    image = Image.fromarray(reference(data))
    image.thumbnail((512, 512), Image.Resampling.BILINEAR, reducing_gap=None)
    return np.asarray(image)


def sides(width, height):
    return f"{width} × {height}"  # noqa: RUF001


@pytest.mark.parametrize("prefix", ["", "/behind/a/proxy"])
def test_a_miss_then_hits(page, expect, serve, prefix, tmp_path):
    url, asked = serve(prefix, "4MiB"), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(url)
    expect(page.locator("#occupancy")).to_have_text("0.0%")
    pick(page, {"photo.jpg": PHOTO})
    expect(page.locator(".badge")).to_have_text(["MISS", "HIT"])
    expect(page.locator(".decoder")).to_have_text(["pillow"] * 2)
    expect(page.locator(".facts")).to_contain_text(sides(512, 1024))
    assert all(float(t.removesuffix(" ms")) > 0 for t in page.locator(".time").all_inner_texts())
    assert_same(preview_in(page), thumbnail_of(PHOTO))
    expect(page.locator("#totals")).to_have_text("1 file: 1 decoded · 0 failed")

    page.get_by_role("button", name="Send again").click()
    (tmp_path / "no extension").write_bytes(PHOTO)
    drop(page, tmp_path / "no extension")
    expect(page.locator(".badge")).to_have_text(["HIT", "MISS", "HIT", "HIT"])
    expect(page.locator("#lookups")).to_contain_text("3 hits · 1 miss")
    expect(page.locator("#hit-rate")).to_have_text("75.0%")
    expect(page.locator("#occupancy")).to_have_text("37.5%")
    assert all(each.startswith(url) for each in asked)


def test_names_and_problems_are_shown_as_text(page, expect, serve):
    page.goto(serve())
    name = "<img src=x onerror=alert(1)>.jpg"
    pick(page, {name: b"<b>no image</b>", "cut.jpg": PHOTO[:900], f"2{name}": jpeg(2)})
    expect(page.locator(".name")).to_have_text(["cut.jpg", name, f"2{name}"])
    expect(page.locator(".failure .error")).to_contain_text(["truncated", "not an image"])
    refusal = {"code": "corrupt", "detail": "<b>markup</b>"}
    page.route("**/v1/decode*", lambda route: route.fulfill(status=422, json=refusal))
    pick(page, {"a.jpg": PHOTO})
    expect(page.locator(".failure .error").first).to_have_text("<b>markup</b>")


def test_long_names_can_be_read_whole(page, expect, serve):
    page.set_viewport_size({"width": 360, "height": 800})
    page.goto(serve())
    pick(page, {"good" * 60: jpeg(0), "bad" * 80: b"no image"})
    expect(page.locator(".name")).to_have_text(["bad" * 80, "good" * 60])
    for text in page.locator(".name").all():
        assert not text.evaluate(IS_CUT)
        assert text.bounding_box()["width"] < 360
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize(
    ("width", "height", "format", "shown"),
    [
        (4000, 1, "JPEG", (512, 1)),
        (4, 1024, "PNG", (2, 512)),
        (20, 10, "JPEG", (20, 10)),
        (1024, 64, "TIFF", (512, 32)),
    ],
)
def test_a_preview_is_never_enlarged(page, expect, serve, width, height, format, shown):
    url, data = serve(), save(picture(0, width, height), format)
    page.goto(url)
    send_once(page)
    with page.expect_response("**/v1/decode*") as decoding:
        pick(page, {"image": data})
    expect(page.locator(".badge")).to_have_text(["MISS"])
    expect(page.locator(".facts")).to_contain_text(sides(width, height))
    assert int(decoding.value.headers["content-length"]) == 3 * shown[0] * shown[1]
    stats = httpx.get(f"{url}v1/stats", trust_env=False).json()
    assert (stats["hits"], stats["misses"]) == (0, 1)
    assert_same(preview_in(page), thumbnail_of(data))
    expect(page.locator("canvas")).to_have_css("object-fit", "scale-down")


def test_past_100_files_there_are_totals_and_every_failure(page, expect, serve):
    page.goto(serve())
    send_once(page)
    bad = {f"bad {number}": b"no image" for number in range(102)}
    pick(page, bad | {f"good {number}": jpeg(number, 8, 8) for number in range(103)})
    expect(page.locator("#totals")).to_have_text("205 files: 103 decoded · 102 failed")
    expect(page.locator("#totals-note")).to_have_text("The latest 100 images are shown.")
    expect(page.locator(".failure:visible")).to_have_count(4)
    page.get_by_role("button", name="Show all 102 failures").click()
    assert page.locator(".failure:visible .name").all_inner_texts() == list(bad)[::-1]
    assert not page.locator("#failures").evaluate(IS_CUT)
    assert page.locator(".card .name").all_inner_texts() == [f"good {n}" for n in range(102, 2, -1)]


def test_a_dropped_folder_gives_its_images(page, expect, serve, tmp_path):
    images = ["set/a.jpg", "set/cats/B.JPEG", "set/z.png"]
    others = ["set/._a.jpg", "set/.git/c.jpg", *(f"set/{n}.txt" for n in range(120)), "texts/a.txt"]
    for number, name in enumerate([*images, *others, "alone.jpg"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(jpeg(number, 8, 8))
    page.goto(serve())
    drop(page, tmp_path / "set", tmp_path / "texts", tmp_path / "alone.jpg")
    expect(page.locator(".card .name")).to_have_text(["alone.jpg", *reversed(images)])
    expect(page.locator(".failure p")).to_have_text(["texts", "This folder has no images."])
    expect(page.locator("#totals-note")).to_contain_text("Passed over 123 ")


def test_a_file_that_is_gone_is_not_blamed_on_the_service(page, expect, serve, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(jpeg(0))
    page.goto(serve())
    drop(page, path)
    expect(page.locator("#totals")).to_have_text("1 file: 1 decoded · 0 failed")
    path.unlink()
    page.get_by_role("button", name="Send again").click()
    expect(page.locator(".failure .error")).to_contain_text("The browser cannot read this file.")


def test_only_an_absent_image_is_said_not_to_be_kept(page, expect, serve):
    page.goto(serve())
    facts = page.locator(".facts").first
    pick(page, {"larger than the cache.jpg": PHOTO})
    expect(facts).to_contain_text("not kept in the cache")
    for fail, reason in [
        (lambda route: route.fulfill(status=429), "The service answered 429."),
        (lambda route: route.abort(), "The service cannot be reached."),
    ]:
        page.route("**/v1/images/*", fail)
        pick(page, {"small.jpg": jpeg(0)})
        expect(facts).to_contain_text(f"Could not check whether it is cached. {reason}")


def test_a_folder_dropped_again_is_counted_as_it_is_now(page, expect, serve, tmp_path):
    (folder := tmp_path / "set").mkdir()
    files = {"good.jpg": jpeg(0), "mended.jpg": b"?", "gone.jpg": b"?", "a.txt": b"", "b.txt": b""}
    for name, data in files.items():
        (folder / name).write_bytes(data)
    page.goto(serve())
    pick(page, {"settings.jpg": b"?"})
    drop(page, folder)
    expect(page.locator("#totals")).to_have_text("4 files: 1 decoded · 3 failed")
    (folder / "mended.jpg").write_bytes(jpeg(1))
    (folder / "gone.jpg").unlink()
    (folder / "b.txt").unlink()
    drop(page, folder)
    expect(page.locator("#totals")).to_have_text("3 files: 2 decoded · 1 failed")
    expect(page.locator(".name")).to_have_text(["settings.jpg", "set/mended.jpg", "set/good.jpg"])
    expect(page.locator("#totals-note")).to_contain_text("Passed over 1 ")


def test_files_of_one_name_are_told_apart(page, expect, serve, tmp_path):
    paths = [tmp_path / folder / "a.jpg" for folder in "xy"]
    for seed, path in enumerate(paths):
        path.parent.mkdir()
        path.write_bytes(jpeg(seed))
    page.goto(serve())
    page.set_input_files("#pick", paths)
    expect(page.locator("#totals")).to_have_text("2 files: 2 decoded · 0 failed")
    expect(page.locator(".name")).to_have_text(["a.jpg (2)", "a.jpg"])
    drop(page, paths[1])  # whose times are not the first file's
    expect(page.locator(".card").last.locator(".badge")).to_have_text(["HIT"])


def luminance(colour):
    """By WCAG 2, of an opaque colour as the browser writes it."""
    levels = np.array(re.fullmatch(r"rgb\((\d+), (\d+), (\d+)\)", colour).groups(), float) / 255
    linear = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722]


def test_the_badges_have_contrast(page, expect, serve):
    page.goto(serve())
    pick(page, {"a.jpg": jpeg(0)})
    expect(page.locator(".badge")).to_have_count(2)
    colours = "(e) => [getComputedStyle(e).color, getComputedStyle(e).backgroundColor]"
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        for badge in page.locator(".badge").all():
            darker, lighter = sorted(map(luminance, badge.evaluate(colours)))
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5


def test_a_resize_can_be_tried(page, expect, serve):
    page.goto(serve(cache_size="4MiB"))
    pick(page, {"photo.jpg": PHOTO})
    expect(page.locator("#totals")).to_have_text("1 file: 1 decoded · 0 failed")
    page.get_by_label("Resize").fill("32")
    page.keyboard.press("Enter")
    expect(page.locator(".output")).to_have_text(["", "", "resize=32 → uint8 [64, 32, 3]"])
    expect(page.locator(".badge")).to_have_text(["MISS", "HIT", "HIT"])
    assert_same(preview_in(page), transformed(PHOTO, warmpix.Transform(resize=32)))
    expect(page.get_by_label("Preset")).to_be_disabled()


def test_a_preset_can_be_tried_and_its_picture_is_restored(page, expect, serve):
    crop = {"resize": 32, "crop": [24, 16]}
    model = crop | {"mean": [0.4, 0.5, 0.6], "std": [0.3, 0.2, 0.25], "layout": "NCHW"}
    presets = {
        "org/model": model | {"dtype": "float32"},
        "half": model | {"dtype": "float16", "channels": "BGR"},
        "brain": crop | {"dtype": "bfloat16", "scaling": "none"},
        "double": crop | {"dtype": "float64", "layout": "channels_last"},
    }
    page.goto(serve(presets=presets | {"tiles": {"tiles": {"size": 16}}}))
    data, output = jpeg(0), page.locator(".output").last
    pick(page, {"a.jpg": data})

    def apply(name):
        page.get_by_label("Preset").select_option(name)
        page.get_by_role("button", name="Apply").click()
        expect(output).to_contain_text(f"{name} → ")

    for name, preset in presets.items():
        apply(name)
        expect(output).to_contain_text(preset["dtype"])
        assert_same(preview_in(page), transformed(data, warmpix.Transform(**crop)))
    expect(page.get_by_label("Resize")).to_be_disabled()
    apply("tiles")
    expect(page.locator(".no-preview")).to_be_visible()
    expect(page.locator("canvas")).to_be_hidden()
