"""Draws a transform's random steps for some of a batch's images, and has them carried out."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from warmpix.api.admit import Admit
from warmpix.augment.plan import Chains, Plan
from warmpix.augment.step import draw_all, width_of
from warmpix.cache.columns import ADDRESS, SIDES
from warmpix.device import Scratch, Stream
from warmpix.device.base import Ints
from warmpix.engine.outcomes import Outcomes
from warmpix.engine.runtime import Runtime
from warmpix.transform.host import work_bytes
from warmpix.transform.items import Items
from warmpix.transform.seeds import uniform, words_from
from warmpix.transform.spec import Transform


class Augmenting:
    """Queues its work on `stream`. `admit_peak` is told what the host needs for it."""

    def __init__(
        self,
        runtime: Runtime,
        transform: Transform,
        items: Items,
        outcomes: Outcomes,
        stream: Stream,
        admit_peak: Admit,
    ) -> None:
        self._runtime, self._transform, self._items = runtime, transform, items
        self._outcomes, self._stream, self._admit_peak = outcomes, stream, admit_peak
        self._seeds, *self._erasing_seeds = words_from(items.seeds, 1 + len(transform.erase))

    def _plan(self, rows: Ints, sides: Ints) -> Plan:
        plan, steps = Plan(sides, self._runtime.settings.max_pixels), self._transform.augment
        everyone = np.arange(len(rows))
        if (boxes := self._items.boxes_of(rows, sides)) is not None:
            plan.add(everyone, "crop", *boxes[:, :2].T, size=boxes[:, 2:])
        draw_all(steps, plan, everyone, uniform(self._seeds[rows], width_of(steps)))
        plan.finish()
        return plan

    def augment(self, rows: Ints, layouts: Ints, then: Callable[[Ints, Ints], None]) -> None:
        """Calls `then` with rows and the layouts of their results, which last until it returns.

        It takes as many at a time as the scratch budget holds. Rows that fail are left out.
        """
        runtime, plan = self._runtime, self._plan(rows, layouts[:, SIDES])
        for at, error in plan.failures.items():
            self._outcomes.fail(int(rows[at]), error)
        parts = [np.delete(np.arange(len(rows)), list(plan.failures))] if plan.failures else []
        if not parts and plan.nbytes > runtime.round_budget and len(rows) > 1:
            count = min(-(-plan.nbytes // runtime.round_budget), len(rows))
            parts = np.array_split(np.arange(len(rows)), count)
        for part in filter(len, parts):
            self.augment(rows[part], layouts[part], then)
        if parts:
            return
        layouts = layouts.copy()
        with ExitStack() as scope:
            self._carry_out(plan, layouts[:, ADDRESS], scope)
            layouts[:, SIDES] = plan.sides
            then(rows, layouts)

    def _carry_out(self, plan: Plan, addresses: Ints, scope: ExitStack) -> None:
        """Moves `addresses` on to the results."""
        runtime, stream, on_host = self._runtime, self._stream, not self._runtime.device.has_kernels
        if on_host:
            self._admit_peak(plan.nbytes)
        for stage in plan.stages:
            (start,) = scope.enter_context(Scratch(runtime.device, [stage.nbytes], stream))
            table = stage.table
            table["source"] = addresses[stage.rows]
            addresses[stage.rows] = table["target"] = table["target"] + start
            if isinstance(stage, Chains):
                table["other"] += start
                table["spare"] += start
                runtime.augmenter.run_chains(table, stage.ops, stream)
                continue
            if on_host:
                self._admit_peak(plan.nbytes + work_bytes(table))
            runtime.resampler.run(table, stage.transform, stream)

    def erase(self, rows: Ints, targets: Ints, size: tuple[int, int]) -> None:
        """For finished rows at those addresses."""
        for erasing, seeds in zip(self._transform.erase, self._erasing_seeds, strict=True):
            if len(boxes := erasing.draw(seeds[rows], targets, size)):
                shared, tables = erasing.contents(size, self._transform)
                self._runtime.augmenter.erase(boxes, shared, tables, self._stream)
