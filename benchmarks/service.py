"""/v1/decode?resize=256&crop=224 beside a FastAPI route that only moves the same bytes.

They take turns, as a shared machine's speed drifts. With 0 workers, the plain route has one.
"""

import argparse
import multiprocessing
import os
import statistics
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response

from benchmarks.common import commented, read_folder
from benchmarks.http_load import Load
from tests.support.images import assert_same
from tests.support.pipeline import transformed
from tests.support.server import Server, pixels
from warmpix import Transform
from warmpix.service.server.sockets import BACKLOG, bind_port

QUERY, SPEC = "resize=256&crop=224", Transform(resize=256, crop=224)
REPLY_BYTES = 128 + 224 * 224 * 3  # with its npy header
_FROM_FOLDER = "import sys; sys.path[0] = {!r}; from warmpix.cli import main; sys.exit(main())"


def _serve_plainly(listener, count):
    """Each file has reply bytes of its own, as its pixels would be."""
    app, replies = FastAPI(), [os.urandom(REPLY_BYTES) for _ in range(count)]

    @app.post("/v1/decode")
    async def move(request: Request):
        await request.body()
        return Response(replies[int(request.headers["x-file"])])

    uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False)).run([listener])


@contextmanager
def plain_route(count, workers):
    """Gives its port."""
    context = multiprocessing.get_context("fork")
    with bind_port("127.0.0.1", 0) as listener, ExitStack() as processes:
        listener.listen(BACKLOG)
        for _ in range(workers):
            process = context.Process(target=_serve_plainly, args=[listener, count], daemon=True)
            process.start()
            processes.callback(process.kill)
        yield listener.getsockname()[1]


def load_for(folder, **timing):
    return Load(0, [(data, REPLY_BYTES) for data in read_folder(folder)], QUERY, **timing)


def warm(server, load):
    """Caches the files, and checks the first one's pixels."""
    files = [commented(data, bytes(8)) for data, _ in load.files]
    server.http.post("/v1/images", files=[("f", data) for data in files]).raise_for_status()
    got = pixels(server.http.post(f"/v1/decode?{QUERY}", content=files[0]))
    assert_same(got, transformed(files[0], SPEC))


def measure(server, load, fresh, figure, *arguments):
    """One of Load's figures, of hits or of misses alone."""
    warm(server, load)
    other, before = "hits" if fresh else "misses", server.stats()
    found = figure(load._replace(port=server.port, fresh=fresh), *arguments)
    if server.stats()[other] != before[other]:
        raise RuntimeError(f"there were {other} among the others")
    return found


def _round(server, plain, baseline, load, figures):
    def of_each(figure, *arguments):
        name = figure.__name__
        figures["hits", name].append(measure(server, load, False, figure, *arguments))
        figures["plain", name].append(figure(plain, *arguments))
        figures["misses", name].append(measure(server, load, True, figure, *arguments))

    of_each(Load.rate)
    for kind in ("hits", "misses") if baseline else ():
        figures[kind, "baseline"].append(measure(baseline, load, kind == "misses", Load.rate))
    of_each(Load.alone)
    of_each(Load.tail, max(min(figures[kind, "rate"][-1] for kind in ("hits", "misses")) / 2, 1))


def _line(workers, kind, figures):
    def median(kind, name):
        return statistics.median(figures[kind, name])

    def ratios(other):
        return sorted(a / b for a, b in zip(figures[kind, "rate"], figures[other], strict=True))

    line = f"{workers} workers, {kind}: {median(kind, 'rate'):,.0f} requests/s"
    if kind != "plain":
        shares = ratios(("plain", "rate"))
        line += f", {statistics.median(shares):.0%} ({shares[0]:.0%} to {shares[-1]:.0%})"
    if figures[kind, "baseline"]:
        line += f", {statistics.median(ratios((kind, 'baseline'))):.1f}x the baseline"
    alone, tail = median(kind, "alone"), median(kind, "tail")
    return f"{line}; {alone:.2f} ms alone, {tail:.1f} ms at the 99th percentile of half the load"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.service", description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 1, 4, 8])
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="which has DIR/warmpix")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="of each figure in a round")
    args = parser.parse_args()
    load, flags = load_for(args.photos, seconds=args.seconds), ["--device", args.device]
    with ExitStack() as scope:
        program = args.baseline and ("-c", _FROM_FOLDER.format(str(args.baseline.resolve())))
        baseline = program and scope.enter_context(Server(*flags, program=program))
        for workers in args.workers:
            figures = defaultdict(list)
            with (
                plain_route(len(load.files), max(workers, 1)) as port,
                Server(*flags, "--workers", workers) as server,
            ):
                for _ in range(args.rounds):
                    _round(server, load._replace(port=port), baseline, load, figures)
            for kind in ("plain", "hits", "misses"):
                print(_line(workers, kind, figures), flush=True)


if __name__ == "__main__":
    main()
