"""Writes progressive JPEGs from random coefficients, with any valid scan script."""

import struct
from collections import Counter
from typing import NamedTuple

import numpy as np

from tests.support.jpeg_writer import ceil_div, pack_bits, random_block, random_table, segment

LONGEST_RUN = 32767


class Scan(NamedTuple):
    members: list
    first: int = 0
    last: int = 0
    high: int = 0
    low: int = 0
    restart: int = 0


def random_script(rng, sampling, restarts=(0,)):
    """A complete one. Its refinements need not keep to the bands of the scans before them."""
    deepest, widest = int(rng.choice([0, 1, 2, 3, 3, 13])), int(rng.choice([12, 63, 63]))
    known = np.full((len(sampling), 64), -1)  # each coefficient's lowest bit so far
    script = []
    while known.any():
        c, k = (int(n) for n in rng.choice(np.argwhere(known)))
        if known[c, 0] < 0 or (known[c, 0] and rng.random() < 0.3):
            members, first, last = [c], 0, 0
            for other in np.flatnonzero(known[:, 0] == known[c, 0]).tolist():
                blocks = sum(np.prod(sampling[m]) for m in {*members, other})
                if blocks <= 10 and rng.random() < 0.7:
                    members = sorted({*members, other})
        else:
            members, first, last = [c], k, k
            while k and first > 1 and known[c, first - 1] == known[c, k] and k - first < widest:
                first -= 1
            while k and last < 63 and known[c, last + 1] == known[c, k] and last - k < widest:
                last += 1
            if rng.random() < 0.25:
                last = int(rng.integers(first, last + 1))
        high = max(int(known[c, first]), 0)
        top = deepest if first == 0 or rng.random() < 0.1 else min(deepest, 3)
        low = high - 1 if high else int(rng.integers(top + 1))
        known[members, first : last + 1] = low
        script.append(Scan(members, first, last, high, low, int(rng.choice(restarts))))
    return script


def _bits(value, count):
    return format(value, f"0{count}b") if count else ""


def _coded(table, zeros, value):
    size = abs(value).bit_length()
    return table, zeros << 4 | size, _bits(value if value > 0 else value + (1 << size) - 1, size)


def _dc_codes(scan, blocks):
    """(table, symbol, the bits after it) for each code. Bare bits have no table."""
    former = Counter()
    for c, block in blocks:
        value = block[0] >> scan.low
        yield (None, 0, str(value & 1)) if scan.high else _coded(c, 0, value - former[c])
        former[c] = value


def _ac_codes(scan, blocks, longest_run):
    codes, run, run_bits = [], 0, []

    def end_run():
        nonlocal run
        if run:
            size = run.bit_length() - 1
            codes.append((0, size << 4, _bits(run - (1 << size), size) + "".join(run_bits)))
        run = 0
        run_bits.clear()

    for _, block in blocks:
        band = block[scan.first : scan.last + 1]
        sizes = [abs(value) >> scan.low for value in band]
        new = [k for k, size in enumerate(sizes) if (size == 1 if scan.high else size)]
        end, zeros, corrections = new[-1] + 1 if new else 0, 0, ""
        if new:
            end_run()
        for value, size in zip(band[:end], sizes, strict=False):
            if scan.high and size > 1:
                corrections += str(size & 1)
            elif not size and zeros < 15:
                zeros += 1
            else:
                table, symbol, bits = _coded(0, zeros, size if value > 0 else -size)
                codes.append((table, symbol, bits + corrections))
                zeros, corrections = 0, ""
        if end < len(band):
            run += 1
            run_bits += [str(size & 1) for size in sizes[end:] if size]
            if run == longest_run:
                end_run()
    end_run()
    return codes


def _mcus(scan, planes, sampling, width, height):
    """Each one's blocks, with their components."""
    h_max, v_max = np.max(sampling, 0).tolist()
    if len(scan.members) == 1:
        (c,), (h, v) = scan.members, sampling[scan.members[0]]
        columns, rows = ceil_div(width * h, 8 * h_max), ceil_div(height * v, 8 * v_max)
        return [[(c, planes[c][y][x])] for y in range(rows) for x in range(columns)]
    return [
        [
            (c, planes[c][y * sampling[c][1] + down][x * sampling[c][0] + across])
            for c in scan.members
            for down in range(sampling[c][1])
            for across in range(sampling[c][0])
        ]
        for y in range(ceil_div(height, 8 * v_max))
        for x in range(ceil_div(width, 8 * h_max))
    ]


def _write_scan(rng, scan, mcus, ids, fill):
    step = scan.restart or len(mcus)
    longest_run = int(rng.choice([1, 3, LONGEST_RUN, LONGEST_RUN, LONGEST_RUN]))
    intervals = []
    for first in range(0, len(mcus), step):
        blocks = [block for mcu in mcus[first : first + step] for block in mcu]
        codes = _ac_codes(scan, blocks, longest_run) if scan.first else _dc_codes(scan, blocks)
        intervals.append(list(codes))
    used = Counter(code[:2] for interval in intervals for code in interval)
    numbers, codes = rng.permutation(4).tolist(), {None: {0: ""}}
    yield segment(0xDD, struct.pack(">H", scan.restart))
    for table in sorted({table for table, _ in used} - {None}):
        symbols = [symbol for (t, symbol), _ in used.most_common() if t == table]
        body, codes[table] = random_table(symbols, rng)
        yield segment(0xC4, bytes([bool(scan.first) << 4 | numbers[table]]) + body)
    members = b"".join(bytes([ids[c], numbers[c] << 4 | numbers[0]]) for c in scan.members)
    band = bytes([scan.first, scan.last, scan.high << 4 | scan.low])
    yield segment(0xDA, bytes([len(scan.members)]) + members + band)
    for number, interval in enumerate(intervals):
        if number:
            yield b"\xff" * fill + bytes([0xFF, 0xD0 + (number - 1) % 8])
        yield pack_bits("".join(codes[table][symbol] + bits for table, symbol, bits in interval))


def write_progressive(
    rng,
    width,
    height,
    sampling=((1, 1),) * 3,
    script=None,
    ids=None,
    extra=b"",
    fill=0,
    energy=900,
    busy=1.0,
):
    """Only a share of the blocks, `busy`, has AC coefficients. The rest is as for `write_jpeg`."""
    count = len(sampling)
    ids = ids or range(1, count + 1)
    h_max, v_max = np.max(sampling, 0).tolist()
    columns, rows = ceil_div(width, 8 * h_max), ceil_div(height, 8 * v_max)
    quants = rng.integers(1, rng.choice([2, 8, 100]), (count, 64))
    flat = [0] * 64

    def block(quant):
        return random_block(rng, quant, energy) if rng.random() < busy else flat

    planes = [
        [[block(quant) for _ in range(columns * h)] for _ in range(rows * v)]
        for quant, (h, v) in zip(quants, sampling, strict=True)
    ]
    parts = [b"\xff\xd8", extra]
    parts += [segment(0xDB, bytes([c, *quant.tolist()])) for c, quant in enumerate(quants)]
    frame = b"".join(bytes([ids[c], h << 4 | v, c]) for c, (h, v) in enumerate(sampling))
    parts.append(segment(0xC2, struct.pack(">BHHB", 8, height, width, count) + frame))
    for scan in script or random_script(rng, sampling):
        parts += _write_scan(rng, scan, _mcus(scan, planes, sampling, width, height), ids, fill)
        if rng.random() < 0.1:  # too late: a component keeps the table of its first scan
            parts.append(segment(0xDB, bytes([scan.members[0], *[7] * 64])))
    return b"".join([*parts, b"\xff\xd9"])
