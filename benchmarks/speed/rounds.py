"""Gives the sides of a group of rows their turns."""

import time
from concurrent.futures import wait
from dataclasses import dataclass, field

from benchmarks.speed.process import ROOT, ContenderError, Process
from benchmarks.speed.rows import BASELINE, OURS

# A side that no verdict needs drops out after this many times its nominal time.
_REFERENCE_ALLOWANCE = 2


@dataclass
class Record:
    """What one side gave."""

    rounds: list[dict] = field(default_factory=list)
    notes: dict = field(default_factory=dict)
    seconds: float = 0
    error: ContenderError | None = None


class Contest:
    """Owns the contenders' processes. Only one of them is busy while anything is timed."""

    def __init__(self, device, baseline, timeout):
        self._device, self._timeout = device, timeout
        self._builds = {OURS: str(ROOT), BASELINE: baseline and str(baseline)}
        self._processes, self._opening = {}, {}
        self.versions = {}

    def sides(self, rows):
        """For each side that can run, whether a verdict needs it."""
        sides = {side: True for row in rows for side in (row.ours, row.peer)}
        sides |= {side: False for row in rows for side in row.reference if side not in sides}
        return {
            side: needed
            for side, needed in sides.items()
            if side and (side.contender != BASELINE or self._builds[BASELINE])
        }

    def process(self, side):
        """Starts it if need be, and does not wait."""
        key = side.contender, side.own_process and side
        if key not in self._processes:
            build = self._builds.get(side.contender)
            arguments = "ours" if build else side.contender, build, self._device
            self._processes[key] = Process(self._timeout, *arguments, not side.own_process)
        return self._processes[key]

    def open(self, side, sets):
        """Does not wait. Nothing in it is timed, so all processes do theirs at once."""
        if side not in self._opening:
            self._opening[side] = self.process(side).ask("open", side, sets[side.images])

    def run(self, rows, sets, rounds, seconds):
        """A record for each side."""
        sides = self.sides(rows)
        for side in sides:
            self.open(side, sets)
        wait([*self._opening.values(), *(p.started for p in self._processes.values())])
        records = {side: Record(error=self._opening.pop(side).exception()) for side in sides}
        for number in range(rounds):
            for side in reversed(sides) if number % 2 else sides:
                record = records[side]
                has_time = record.seconds < _REFERENCE_ALLOWANCE * rounds * seconds
                if not record.error and (sides[side] or has_time):
                    self._turn(side, record, seconds)
        self._close(sides)
        return records

    def _turn(self, side, record, seconds):
        start = time.monotonic()
        try:
            figures, record.notes = self.process(side).ask("turn", side, seconds).result()
            record.rounds.append(figures)
        except ContenderError as error:
            record.error = error
        record.seconds += time.monotonic() - start

    def _close(self, sides):
        used = {self.process(side) for side in sides}
        wait([process.ask("close") for process in used if not process.broken])
        for (contender, own_side), process in list(self._processes.items()):
            if process.started.exception():
                continue  # and is not started again
            self.versions[contender] = process.started.result()
            if process in used and (process.broken or own_side):
                self._processes.pop((contender, own_side)).stop()

    def stop(self):
        for process in self._processes.values():
            process.stop()
