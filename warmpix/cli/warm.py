"""`warmpix warm`: fills a running service from a folder."""

from tqdm import tqdm

from warmpix.api.results import Result
from warmpix.cli.streams import output, remark
from warmpix.client.client import Client
from warmpix.core.threads import ThreadPool
from warmpix.errors import InvalidArgumentError
from warmpix.sources.folders import EXTENSIONS, Search
from warmpix.sources.keys import Options

_FILES_PER_STEP = 128
_STEPS_AT_ONCE = 3  # reading, sending and decoding overlap


def warm(folder: str, client: Client, options: Options) -> int:
    """Adds a folder's images to a service. Returns the exit status: 1 if anything failed."""
    failures: list[str] = []
    search = Search(lambda error: failures.append(str(error)))
    paths = search.images_under(folder)
    if search.remark:
        remark(search.remark)
    if not paths:
        reason = failures[0] if failures else f"{folder!r} holds no {', '.join(EXTENSIONS)} files"
        raise InvalidArgumentError(reason)
    steps = [paths[at : at + _FILES_PER_STEP] for at in range(0, len(paths), _FILES_PER_STEP)]
    results: list[Result] = []
    with tqdm(total=len(paths), unit="image") as bar, ThreadPool("warm", _STEPS_AT_ONCE) as pool:
        for step in pool.map(lambda step: client.add(step, **vars(options)), steps):
            results += step
            bar.update(len(step))
    failures += [f"{p!r}: {r.error}" for p, r in zip(paths, results, strict=True) if r.error]
    keys = [result.key for result in results if result.key and not result.error]
    hits = sum(result.cached for result in results)
    output(f"{len(keys) - hits} decoded, {hits} already cached, {len(failures)} failed\n")
    for failure in failures:
        output(f"failed: {failure}\n")
    if gone := client.missing(keys):
        remark(
            f"{len(gone)} of {len(keys)} images did not stay in the cache; "
            "raise the server's --cache-size, or use --store-size"
        )
    return int(bool(failures))
