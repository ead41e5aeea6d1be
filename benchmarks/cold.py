"""Cold `Engine.add` beside nvJPEG's batched hardware decoder: python -m benchmarks.cold FOLDER...

Ours is timed from bytes on the host to pixels in the cache, with hashing and eviction, and every
image is a miss. nvJPEG is spared header parsing and allocation, and gets its best thread count.
"""

import sys

import warmpix
from benchmarks.common import batch_size_for, fresh_batch, median_seconds, read_folder
from benchmarks.nvjpeg_peer import NvjpegHardware


def ours(files, count):
    with warmpix.Engine("cuda:0", "2GiB") as engine:
        seconds = median_seconds(engine.add, lambda: [fresh_batch(files, count)])
        stats = engine.stats()
    if stats["hits"] or stats["decodes_by_decoder"] != {"cuda": stats["misses"]}:
        raise SystemExit(f"not every image was a miss decoded by the kernels: {stats}")
    return count / seconds


def nvjpeg(files, count, threads):
    peer = NvjpegHardware(fresh_batch(files, count), threads)
    try:
        return count / median_seconds(peer.decode, lambda: [fresh_batch(files, count)], 0.7)
    finally:
        peer.close()


def main(folders):
    for folder in folders:
        files = read_folder(folder)
        count = batch_size_for(files)
        rate = ours(files, count)
        theirs = {threads: nvjpeg(files, count, threads) for threads in (1, 2, 4, 7)}
        print(f"{folder}, batch {count}: warmpix {rate:,.0f} images/s")
        print("  nvJPEG hardware, by threads:", {n: round(r) for n, r in theirs.items()})
        print(f"  ratio to its best: {rate / max(theirs.values()):.2f}")


if __name__ == "__main__":
    main(sys.argv[1:])
