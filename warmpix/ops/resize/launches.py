"""Makes views on a GPU: one upload and three launches, or twice that if only some are wide."""

from collections.abc import Sequence

from warmpix.ops.convert import Conversion, joined
from warmpix.ops.launcher import Launcher
from warmpix.ops.resize.views import Views, is_wide, lay_out

_NARROW = "make_weights", "first_pass", "second_pass"
_WIDE = "make_wide_weights", "first_wide_pass", "second_wide_pass"


def on_device(launcher: Launcher, views: Views, conversions: Sequence[Conversion]) -> None:
    count, stream = len(views), launcher.stream
    (words, words_between, first_tiles, second_tiles), wide = lay_out(views)
    if 0 < wide < count or (4 * (words + words_between) > launcher.budget and count > 1):
        halves = views[: count // 2], views[count // 2 :]
        for part in (views[is_wide(views)], views[~is_wide(views)]) if 0 < wide < count else halves:
            on_device(launcher, part, conversions)
        return
    weigh, first_pass, second_pass = map(launcher.kernels.__getitem__, _WIDE if wide else _NARROW)
    tables = views.tobytes(), joined(conversions)
    scratch, (rows, values) = launcher.scratch_with(tables, 4 * words, 4 * words_between)
    with scratch as (_, weights, between):
        weigh(stream, 2 * count, rows, weights)
        first_pass(stream, first_tiles, rows, count, weights, between, *([values] if wide else []))
        second_pass(stream, second_tiles, rows, count, weights, between, values)
