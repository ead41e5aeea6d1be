"""Images on the page at `/`, in headless Chromium."""

import httpx
import numpy as np
import pytest

import warmpix
from tests.support.browser import drop, pick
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


def sides(width, height):
    return f"{width} × {height}"  # noqa: RUF001


@pytest.mark.parametrize("prefix", ["", "/behind/a/proxy"])
def test_a_miss_then_hits(page, expect, serve, prefix, tmp_path):
    url, asked = serve(prefix, "4MiB"), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(url)
    expect(page.locator("#occupancy")).to_have_text("0.0%")
    pick(page, {"photo.jpg": PHOTO})
    expect(page.locator(".badge")).to_have_text(["MISS"])
    expect(page.locator(".decoder")).to_have_text("pillow")
    expect(page.locator(".facts")).to_contain_text(sides(512, 1024))
    assert float(page.inner_text(".time").removesuffix(" ms")) > 0
    assert_same(preview_in(page), transformed(PHOTO, warmpix.Transform(resize=256)))

    page.get_by_role("button", name="Send again").click()
    (tmp_path / "no extension").write_bytes(PHOTO)
    drop(page, tmp_path / "no extension")
    expect(page.locator(".badge")).to_have_text(["HIT", "MISS", "HIT"])
    expect(page.locator("#lookups")).to_contain_text("2 hits · 1 miss")
    expect(page.locator("#hit-rate")).to_have_text("66.7%")
    expect(page.locator("#occupancy")).to_have_text("37.5%")
    assert all(each.startswith((url, "blob:")) for each in asked)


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
        (1200, 4, "JPEG", (300, 1)),
        (4, 1200, "PNG", (1, 300)),
        (20, 10, "JPEG", (20, 10)),
        (20, 10, "TIFF", (20, 10)),  # whose size the browser cannot read
        (1024, 64, "TIFF", (512, 32)),
    ],
)
def test_a_preview_is_never_enlarged(page, expect, serve, width, height, format, shown):
    url, data = serve(), save(picture(0, width, height), format)
    page.goto(url)
    with page.expect_response("**/v1/decode*") as decoding:
        pick(page, {"image": data})
    expect(page.locator(".badge")).to_have_text(["MISS"])
    expect(page.locator(".facts")).to_contain_text(sides(width, height))
    assert int(decoding.value.headers["content-length"]) <= 3 * width * height
    stats = httpx.get(f"{url}v1/stats", trust_env=False).json()
    assert (stats["hits"], stats["misses"]) == (0, 1)
    preview = preview_in(page)
    assert preview.shape[1::-1] == shown
    expect(page.locator("canvas")).to_have_css("object-fit", "scale-down")
    if format == "TIFF" or shown == (width, height):
        step = width // shown[0]
        assert_same(preview, reference(data)[step // 2 :: step, step // 2 :: step])


def test_past_100_files_there_are_totals_and_every_failure(page, expect, serve):
    page.goto(serve())
    bad = {f"bad {number}": b"no image" for number in range(102)}
    pick(page, bad | {f"good {number}": jpeg(number, 8, 8) for number in range(103)})
    expect(page.locator("#totals")).to_have_text("205 files: 103 decoded · 102 failed")
    expect(page.locator("#totals-note")).to_have_text("The latest 100 images are shown.")
    assert page.locator(".failure .name").all_inner_texts() == list(bad)[::-1]
    assert page.locator(".card .name").all_inner_texts() == [f"good {n}" for n in range(102, 2, -1)]


def test_a_file_is_counted_once_by_its_latest_result(page, expect, serve):
    page.goto(serve())
    held = []
    page.route("**/v1/decode*", lambda route: held.append(route))
    with page.expect_request("**/v1/decode*"):
        pick(page, {"a.jpg": jpeg(0)})
    expect(page.locator("#totals")).to_have_text("1 file: 0 decoded · 0 failed · 1 waiting")
    held.pop().abort()
    expect(page.locator(".failure .error")).to_have_text("The service cannot be reached.")
    expect(page.locator("#totals")).to_have_text("1 file: 0 decoded · 1 failed")
    page.unroute("**/v1/decode*")
    page.get_by_role("button", name="Send again").click()
    expect(page.locator("#totals")).to_have_text("1 file: 1 decoded · 0 failed")
    expect(page.locator("#failures")).to_be_hidden()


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
    expect(page.locator(".badge")).to_have_count(1)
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
        expect(facts).to_contain_text(
            f"{sides(64, 48)} · Could not check whether it is cached. {reason}"
        )
