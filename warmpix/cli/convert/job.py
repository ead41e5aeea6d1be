"""Carries a plan out. Several steps run at once, so that all stages of the work overlap."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from tqdm import tqdm

from warmpix.cli.convert.failures import Failure, FailureLog
from warmpix.cli.convert.outputs import Converter, Output, Recipe
from warmpix.cli.convert.plan import SUFFIXES, Pair, Plan, is_shard, rounds_of
from warmpix.cli.convert.shards import ShardCopy, Step
from warmpix.cli.streams import output, remark
from warmpix.core.drafts import write_files
from warmpix.core.threads import ThreadPool
from warmpix.device.files import ERROR, PLACE, SIZE, Statuses, stat_paths
from warmpix.engine.engine import Engine
from warmpix.errors import InvalidArgumentError, OutOfMemoryError, SourceError
from warmpix.sources.files import split


def _statuses(engine: Engine, paths: list[str]) -> Statuses:
    statuses, job = stat_paths(paths, 0, engine.settings.copy_threads)
    job.synchronize()
    return statuses


def _are_finished(targets: Statuses) -> list[bool]:
    """An output has its name only once it is whole. A power cut can leave an empty one."""
    return list(((targets[:, ERROR] == 0) & (targets[:, SIZE] > 0)).tolist())


class Job:
    """For one thread, which reads the shards. Its pool converts and writes."""

    def __init__(
        self, engine: Engine, plan: Plan, recipe: Recipe, resume: bool, log: FailureLog, bar: Any
    ) -> None:
        self._engine, self._plan, self._resume = engine, plan, resume
        self._log, self._bar = log, bar
        self._converter = Converter(engine, recipe, plan.format)
        self._running: deque[tuple[Future[Any], Callable[[Any], None]]] = deque()
        self._copies: set[ShardCopy] = set()  # that may have a draft
        self._taken: dict[int, str] = {}  # what must not be overwritten, by inode and device
        self._finished: list[Pair] = []  # in this round
        self.converted = self.kept = 0

    def run(self) -> None:
        sources = [pair.source for pair in self._plan.pairs]
        statuses = _statuses(self._engine, sources)
        sizes = dict(zip(sources, statuses[:, SIZE].tolist(), strict=True))
        places = statuses[statuses[:, ERROR] == 0, PLACE].tolist()
        self._taken = dict.fromkeys(places, "an input; name another folder with -o")
        rounds, repeats = rounds_of(self._plan.pairs)
        self._pool = ThreadPool("convert", self._converter.threads)
        try:
            for pairs in rounds:
                self._protect_finished()
                self._run_round(list(self._unfinished(pairs, repeats)), sizes)
        finally:
            self._pool.shutdown(cancel_futures=True)
            for copy in self._copies:
                copy.close()

    def _protect_finished(self) -> None:
        pairs, self._finished = self._finished, []
        places = _statuses(self._engine, [pair.target for pair in pairs])[:, PLACE].tolist()
        for pair, place in zip(pairs, places, strict=True):
            self._taken[place] = f"the output of {pair.source!r}"

    def _unfinished(self, pairs: list[Pair], repeats: dict[Pair, str]) -> Iterator[Pair]:
        """Leaves out the pairs whose targets are to stay as they are."""
        targets = _statuses(self._engine, [pair.target for pair in pairs])
        facts = targets[:, PLACE].tolist(), targets[:, ERROR].tolist(), _are_finished(targets)
        for pair, place, error, is_finished in zip(pairs, *facts, strict=True):
            if not error and place in self._taken:
                self._log.add([Failure.of_writing(*pair, f"it is {self._taken[place]}")])
            elif first := repeats.get(pair):  # it has failed, and a resumed job is to try it again
                self._log.add([Failure.of_writing(*pair, f"it is kept for {first!r}")])
            elif self._resume and is_finished:
                self._finished.append(pair)
                self.kept += 1
            else:
                yield pair
                continue
            if self._bar.total:
                self._bar.total -= 1

    def _run_round(self, pairs: list[Pair], sizes: dict[str, int]) -> None:
        converter = self._converter
        files = [pair for pair in pairs if not is_shard(pair.source)]
        most = min(converter.step_files, -(-len(files) // converter.threads))
        for step in split([sizes[pair.source] for pair in files], converter.step_bytes, most):
            self._start(partial(self._convert_files, files[step]), self._count_files)
        if len(files) < len(pairs):
            for pair in pairs:
                if is_shard(pair.source):
                    self._copy_shard(pair)
        self._wait(0)

    def _start(self, call: Callable[[], Any], then: Callable[[Any], None]) -> Future[Any]:
        """Has the pool run a call, once there is room. `then` gets its result, on this thread."""
        self._wait(self._converter.threads)
        self._running.append((future := self._pool.submit(call), then))
        return future

    def _wait(self, most: int) -> None:
        while len(self._running) > most or (self._running and self._running[0][0].done()):
            future, then = self._running.popleft()
            then(future.result())

    def _convert_files(self, pairs: list[Pair]) -> list[tuple[Pair, Failure | tuple[int, ...]]]:
        """Returns each pair with the shape that was written, or with why nothing was."""
        outcomes: list[tuple[Pair, Failure | tuple[int, ...]]] = []
        for portion in self._converter.portions([pair.source for pair in pairs]):
            places, targets, files = [], [], []
            for pair, made in zip(pairs[len(outcomes) :], portion, strict=False):
                if isinstance(made, Output):
                    places.append(len(outcomes))
                    targets.append(pair.target)
                    files.append(made.data)
                    outcomes.append((pair, made.shape))
                else:
                    outcomes.append((pair, Failure.of(pair.source, made)))
            for at, error in write_files(targets, files).items():
                pair = pairs[places[at]]
                outcomes[places[at]] = pair, Failure.of_writing(*pair, error)
        return outcomes

    def _count_files(self, outcomes: Sequence[tuple[Pair, Failure | tuple[int, ...]]]) -> None:
        for pair, outcome in outcomes:
            if isinstance(outcome, Failure):
                self._log.add([outcome])
                continue
            self._finished.append(pair)
            self.converted += 1
            if self._plan.format == "raw":  # such a file does not tell its shape
                shape = ",".join(map(str, outcome)).encode()
                output(b"%s\t%s\n" % (shape, os.fsencode(pair.target)))
        self._bar.update(len(outcomes))

    def _copy_shard(self, pair: Pair) -> None:
        """Reads a shard, and starts its steps. Each gives the next the shard's failure, if any."""
        copy = ShardCopy(pair, SUFFIXES[self._plan.format], self._engine.limits)
        self._copies.add(copy)
        self._bar.set_postfix_str(os.path.basename(pair.source), refresh=False)
        last: Future[Failure | None] = Future()
        last.set_result(failure := None)
        with closing(copy.steps(self._converter.step_files, self._converter.step_bytes)) as steps:
            try:
                for step in steps:
                    count = partial(self._count_step, len(step.sources))
                    last = self._start(partial(self._convert_step, copy, step, last), count)
                    if copy.is_abandoned:
                        break
            except SourceError as error:
                failure = Failure.of(pair.source, error)
        ending = partial(self._end_shard, copy, last, failure)
        self._start(ending, partial(self._count_shard, copy))

    def _convert_step(
        self, copy: ShardCopy, step: Step, earlier: Future[Failure | None]
    ) -> Failure | None:
        portions = self._converter.portions(step.sources) if step.sources else iter(())
        first = next(portions, [])
        if failure := earlier.result():
            return failure
        try:
            copy.write(step, itertools.chain(first, itertools.chain.from_iterable(portions)))
        except OSError as error:
            failure = Failure.of_writing(*copy.pair, error)
        except OutOfMemoryError as error:
            failure = Failure.of(copy.pair.source, error)
        copy.is_abandoned = failure is not None
        return failure

    def _count_step(self, images: int, failure: Failure | None) -> None:
        self._bar.update(images)

    def _end_shard(
        self, copy: ShardCopy, last: Future[Failure | None], failure: Failure | None
    ) -> Failure | None:
        if failure := last.result() or failure:
            return failure
        self._log.add(copy.failures)  # first, since a resumed job will not read the shard again
        try:
            copy.publish()
        except OSError as error:
            return Failure.of_writing(*copy.pair, error)
        return None

    def _count_shard(self, copy: ShardCopy, failure: Failure | None) -> None:
        copy.close()
        self._copies.remove(copy)
        if failure:
            self._log.add([failure])
        else:
            self._finished.append(copy.pair)
            self.converted += copy.converted


def _still_holding(engine: Engine, plan: Plan) -> Callable[[Failure], bool]:
    """Returns a test for the earlier failures of shards that a resumed job does not read."""
    shards = [pair for pair in plan.pairs if is_shard(pair.source)]
    finished = _are_finished(_statuses(engine, [pair.target for pair in shards]))
    again = {os.path.realpath(p.source) for p, f in zip(shards, finished, strict=True) if not f}
    return lambda old: old.member is not None and os.path.realpath(old.source) not in again


def convert(
    engine: Engine, plan: Plan, recipe: Recipe, resume: bool = False, failures: str | None = None
) -> int:
    """Runs a plan and prints what failed. Returns the exit status: 1 if anything did."""
    if resume and plan.format == "raw":
        raise InvalidArgumentError("--resume could not tell the shapes of kept raw files; use npy")
    still_holds = _still_holding(engine, plan) if resume else lambda _: False
    total = None if any(is_shard(pair.source) for pair in plan.pairs) else len(plan.pairs)
    with ExitStack() as scope:
        log = scope.enter_context(closing(FailureLog(failures, still_holds)))
        log.add(plan.failures)
        bar = scope.enter_context(tqdm(total=total, unit="image", delay=1, disable=None))
        (job := Job(engine, plan, recipe, resume, log, bar)).run()
    counts = f"{job.converted} converted, {log.count} failed"
    counts += f", {job.kept} output(s) kept" * resume
    counts += f", {log.earlier} earlier failure(s) still listed" * bool(log.earlier)
    remark(f"{counts}; {engine.description}")
    return int(bool(log.count))
