"""Where a loader is in its epochs, and how that is saved."""

from dataclasses import dataclass, field
from typing import Any

from warmpix.errors import InvalidArgumentError
from warmpix.torch.arguments import whole_number


@dataclass
class Pass:
    epoch: int
    batches: int = 0  # that the caller has been given
    finished: bool = False
    start: dict[str, Any] = field(default_factory=dict)  # what decided its order and its draws

    @property
    def first_job(self) -> int:
        """A resumed pass's jobs begin a step early, with one that can stand in for a bad batch."""
        return max(self.batches - 1, 0)


class Progress:
    """A state must serve any rank, since frameworks save one rank's and load it on all."""

    def __init__(self) -> None:
        self.coming = Pass(0)
        self._latest: Pass | None = None

    def set_epoch(self, epoch: int) -> None:
        """A loaded state stays, if it is of that epoch."""
        if whole_number("epoch", epoch) != self.coming.epoch:
            self.coming = Pass(int(epoch))
        self._latest = None

    def begin(self) -> Pass:
        this = self._latest = self.coming
        self.coming = Pass(this.epoch + 1)
        return this

    def state(self, batch_size: int | None) -> dict[str, Any]:
        this = self._latest if self._latest and not self._latest.finished else self.coming
        place = {"epoch": this.epoch, "batches": this.batches, "batch_size": batch_size}
        return place | {"start": dict(this.start)}

    def load(self, state: Any, batch_size: int | None) -> None:
        if not isinstance(state, dict) or state.keys() != self.state(batch_size).keys():
            raise InvalidArgumentError(f"expected a warmpix loader's state, not {state!r:.80}")
        if state["batches"] and state["batch_size"] != batch_size:
            raise InvalidArgumentError(
                f"the state is from within an epoch in batches of {state['batch_size']}, "
                f"and cannot be resumed in batches of {batch_size}"
            )
        epoch, batches = (whole_number(name, state[name]) for name in ("epoch", "batches"))
        self.coming, self._latest = Pass(epoch, batches, start=dict(state["start"])), None
