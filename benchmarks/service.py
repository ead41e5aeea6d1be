"""The service's requests a second, beside those of an earlier release and of two FastAPI routes.

One route only moves as many bytes as a crop takes. The other makes thumbnails with libvips, in a
process for each core, if pyvips is installed. All take turns, as a shared machine's speed drifts.
"""

import argparse
import functools
import importlib.util
import json
import multiprocessing
import os
import statistics
import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response
from PIL import Image

from benchmarks.common import commented, read_folder
from benchmarks.http_load import Load
from tests.support.images import assert_same
from tests.support.pipeline import transformed
from tests.support.server import Server, pixels
from warmpix import Key, Transform
from warmpix.service.server.sockets import BACKLOG, bind_port
from warmpix.settings import usable_cores

CROP, SPEC = "/v1/decode?resize=256&crop=224", Transform(resize=256, crop=224)
THUMBNAIL = "resize=256&format=jpeg"
REPLY_BYTES = 128 + 224 * 224 * 3  # with its npy header
_FROM_FOLDER = "import sys; sys.path[0] = {!r}; from warmpix.cli import main; sys.exit(main())"


def _plain_app(count):
    """Each file has reply bytes of its own, as its pixels would be."""
    app, replies = FastAPI(), [os.urandom(REPLY_BYTES) for _ in range(count)]

    @app.post("/v1/decode")
    async def move(request: Request):
        await request.body()
        return Response(replies[int(request.headers["x-file"])])

    return app


def _libvips_app(root):
    """It is spared the look at each file's size, and has no threads that could fight for cores."""
    os.environ["VIPS_CONCURRENCY"] = "1"
    import pyvips

    app, sizes = FastAPI(), {path.name: Image.open(path).size for path in root.iterdir()}

    @app.get("/v1/files/{name}")
    async def thumbnail(name: str):
        width, height = (256 * side // min(sizes[name]) for side in sizes[name])
        image = pyvips.Image.thumbnail(str(root / name), width, height=height)
        return Response(image.jpegsave_buffer(Q=75, keep="none"), media_type="image/jpeg")

    return app


def _serve(listener, make_app, argument):
    config = uvicorn.Config(make_app(argument), log_config=None, access_log=False)
    uvicorn.Server(config).run([listener])


@contextmanager
def peer(workers, *app):
    """Serves a FastAPI application from so many processes, and gives its port."""
    context = multiprocessing.get_context("fork")
    with bind_port("127.0.0.1", 0) as listener, ExitStack() as processes:
        listener.listen(BACKLOG)
        for _ in range(workers):
            process = context.Process(target=_serve, args=[listener, *app], daemon=True)
            process.start()
            processes.callback(process.kill)
        yield listener.getsockname()[1]


def load_for(folder, **timing):
    """Crops of the folder's photos, which have the comment that `fresh` ones replace."""
    files = [commented(data, bytes(8)) for data in read_folder(folder)]
    return Load(0, CROP, files, **timing)


def warm(server, files):
    """Caches the files, and checks the first one's pixels."""
    server.http.post("/v1/images", files=[("f", data) for data in files]).raise_for_status()
    assert_same(pixels(server.http.post(CROP, content=files[0])), transformed(files[0], SPEC))


def measure(server, files, load, figure, *arguments):
    """One of Load's figures, of hits or of misses alone. `server` may be a peer's port."""
    if isinstance(server, int):
        return figure(load._replace(port=server), *arguments)
    warm(server, files)
    other, before = "hits" if load.fresh else "misses", server.stats()
    found = figure(load._replace(port=server.port), *arguments)
    if server.stats()[other] != before[other]:
        raise RuntimeError(f"there were {other} among the others")
    return found


def compare(work, contenders, figure, *arguments, files, rounds):
    """Prints the medians of a figure, and how many times as good ours is, which comes first.

    `contenders` has each one's server and Load by its name. Those without a server are left out.
    Returns our median.
    """
    figures, names = defaultdict(list), [name for name in contenders if contenders[name][0]]
    for turn in range(rounds):
        for name in reversed(names) if turn % 2 else names:
            server, load = contenders[name]
            figures[name].append(measure(server, files, load, figure, *arguments))
    is_rate, ours = figure is Load.rate, figures[names[0]]
    form = "{:,.0f} a second" if is_rate else "{:.2f} ms"
    parts = [f"{work}: {form.format(statistics.median(ours))}"]
    for name in names[1:]:
        pairs = zip(ours, figures[name], strict=True)
        gains = sorted(a / b if is_rate else b / a for a, b in pairs)
        parts.append(
            f"{name} {form.format(statistics.median(figures[name]))}, "
            f"{statistics.median(gains):.2f}x ({gains[0]:.2f} to {gains[-1]:.2f})"
        )
    print("; ".join(parts), flush=True)
    return statistics.median(ours)


def crowd(name, ours, baseline, plain, libvips, crop, compare):
    """The rows with many connections."""

    def both(load):
        return {"ours": (ours, load), "baseline": (baseline, load)}

    thumbnail = crop._replace(target=f"/v1/decode?{THUMBNAIL}")
    rate = compare(f"{name}, crops, hits", both(crop) | {"plain": (plain, crop)}, Load.rate)
    for work, load in [
        ("crops", crop),
        ("whole pixels", crop._replace(target="/v1/decode")),
        ("thumbnails", thumbnail),
    ]:
        compare(f"{name}, {work}, misses", both(load._replace(fresh=True)), Load.rate)
    by_path = crop._replace(
        target=f"/v1/files/{{}}.jpg?{THUMBNAIL}",
        bodies=[b""] * len(crop.bodies),
        warm_up=1,  # each worker meets each file
    )
    contenders = {
        "ours": (ours, by_path),
        "baseline": (baseline, thumbnail),  # by upload
        "libvips": (libvips, by_path),
    }
    compare(f"{name}, thumbnails of files, hits", contenders, Load.rate)
    work = f"{name}, crops, 99th percentile at a third of our rate"
    compare(work, both(crop), Load.tail, max(rate / 3, 1))


def alone(ours, baseline, crop, compare):
    """The rows with one connection."""
    keys = [Key.of(data) for data in (crop.bodies * 32)[:32]]
    batch = json.dumps({"keys": keys, "transform": {"resize": 256, "crop": 224}}).encode()
    for work, load in [
        ("a crop, hits", crop),
        ("a crop, misses", crop._replace(fresh=True)),
        ("a whole image, hits", crop._replace(target="/v1/decode")),
        ("a batch of 32 keys", crop._replace(target="/v1/batch", bodies=[batch])),
    ]:
        contenders = {"ours": (ours, load), "baseline": (baseline, load)}
        compare(f"one connection, {work}", contenders, Load.alone)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.service", description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--workers", type=int, nargs="*", default=[8], help="for 64 connections")
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="which has DIR/warmpix")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="of each figure in a round")
    args = parser.parse_args()
    crop = load_for(args.photos, seconds=args.seconds)
    each = functools.partial(compare, files=crop.bodies, rounds=args.rounds)

    def start(scope, *flags):
        flags = "--device", args.device, "--root", root, *flags
        program = args.baseline and ("-c", _FROM_FOLDER.format(str(args.baseline.resolve())))
        ours = scope.enter_context(Server(*flags))
        return ours, program and scope.enter_context(Server(*flags, program=program))

    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for number, data in enumerate(crop.bodies):
            (root / f"{number}.jpg").write_bytes(data)
        for workers in args.workers:
            with ExitStack() as scope:
                plain = scope.enter_context(peer(max(workers, 1), _plain_app, len(crop.bodies)))
                libvips = importlib.util.find_spec("pyvips") and scope.enter_context(
                    peer(usable_cores(), _libvips_app, root)
                )
                servers = start(scope, "--workers", workers)
                crowd(f"{workers} workers", *servers, plain, libvips, crop, each)
        with ExitStack() as scope:
            alone(*start(scope), crop, each)


if __name__ == "__main__":
    main()
