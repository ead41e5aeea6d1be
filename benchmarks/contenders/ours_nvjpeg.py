"""warmpix with --decoder nvjpeg."""

from functools import partial

from benchmarks.contenders import ours

measure = partial(ours.measure, decoder="nvjpeg")
