"""Begins a DataLoader's passes, and saves what decides them."""

from collections.abc import Callable
from typing import Any

from warmpix.torch import randomness
from warmpix.torch.arguments import rank_and_world_size
from warmpix.torch.batches import Begun
from warmpix.torch.collator import Collator
from warmpix.torch.loader_parts import generators_of, sampler_epoch_of, seeds_of, tell_epoch
from warmpix.torch.pass_opener import Opener
from warmpix.torch.progress import Pass, Progress
from warmpix.torch.randomness import States


def _keep_apart(this: Pass, lost: set[str]) -> None:
    """Takes the generators in which this rank differs out of another rank's pass."""
    this.lost, start = frozenset(lost), this.start
    own = {name: state for name, state in States.current().saved().items() if name in lost}
    for name in start.keys() & lost:
        del start[name]
    for name in start.keys() & {"globals", "first"}:
        start[name] = start[name] | own


class Passes:
    """A DataLoader's epochs and state.

    The methods take the loader, since a reference to it would keep its workers in a cycle.
    """

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self._opener = Opener()
        self._as_seeded = States.current().fingerprints()  # equal in ranks that are seeded alike

    def state(self, loader: Any) -> dict[str, Any]:
        state = self.progress.state(loader.batch_size)
        start, (rank, _) = state["start"], rank_and_world_size()
        if not start:
            start |= self._opener.inheritance()
        start.setdefault("generators", [one.get_state() for one in generators_of(loader)])
        start["owner"] = rank, seeds_of(loader)
        if loader.seed is None:
            state["place"]["process"] = States.current().saved()
            state["place"]["as_seeded"] = self._as_seeded
        return state

    def load(self, loader: Any, state: dict[str, Any]) -> None:
        self.progress.load(state, loader.batch_size)
        self._opener.drop_workers()
        this, (rank, world_size) = self.progress.coming, rank_and_world_size()
        start, seeds = this.start, seeds_of(loader)
        if "place" not in state:  # format 179d43a, in which every pass was private
            start["private"] = True
        saved_rank, saved_seeds = start.pop("owner", (rank, seeds))
        torchs_fits = saved_rank == rank or saved_seeds[0] == seeds[0]
        if saved_rank != rank:
            lost = {"workers", *["generators"] * (saved_seeds[1:] != seeds[1:])}
            if loader.seed is None:
                unknown = self._as_seeded if torchs_fits else {}
                theirs = state.get("place", {}).get("as_seeded", unknown)
                lost |= {x for x in ("numpy", "python") if theirs.get(x) != self._as_seeded[x]}
                lost |= set() if torchs_fits else {"torch"}
            _keep_apart(this, lost)
        if start.get("sampler_epoch") is not None:
            tell_epoch(loader, start["sampler_epoch"])
        for generator, saved in zip(
            generators_of(loader), start.get("generators", ()), strict=False
        ):
            generator.set_state(saved.cpu())
        if loader.seed is None and (process := state.get("place", {}).get("process")):
            place = this.epoch, this.place.batches
            randomness.resume(States.load(process), world_size == 1, torchs_fits, *place)

    def prepare(self, loader: Any, collator: Collator) -> Callable[[], Begun]:
        """Does what torch's loader does as it makes an iterator. Returns what begins the pass.

        A pass that is seeded or resumed waits for that, as Lightning sets the epoch late.
        """
        if loader.seed is not None or self.progress.is_loaded:
            return lambda: self._begin(loader, collator)
        this, epoch = Pass(self.progress.coming.epoch), sampler_epoch_of(loader)
        jobs, opened_at = self._opener.open(loader, collator, this), sampler_epoch_of(loader)

        def begin() -> Begun:
            if self.progress.is_loaded:
                return self._begin(loader, collator)
            now = sampler_epoch_of(loader)  # which counts if it was set in time for the first draw
            this.start["sampler_epoch"] = epoch if loader.num_workers or now == opened_at else now
            self._follow_sampler(this.start["sampler_epoch"])
            self.progress.begin(this)
            return Begun(this, jobs, this.setup["world_size"] > 1)

        return begin

    def _begin(self, loader: Any, collator: Collator) -> Begun:
        self._follow_sampler(epoch := sampler_epoch_of(loader))
        this = self.progress.begin()
        this.start["sampler_epoch"] = epoch
        try:
            jobs = self._opener.open(loader, collator, this)
        except BaseException:
            self.progress.put_back(this)
            raise
        return Begun(this, jobs, this.setup["world_size"] > 1)

    def _follow_sampler(self, sampler_epoch: int | None) -> None:
        """Takes the epoch from the sampler, which is all that frameworks tell."""
        epoch, coming = sampler_epoch or 0, self.progress.coming
        saved = coming.start.get("sampler_epoch")
        if saved is None or epoch > saved:  # the latter if the saved epoch was cut short
            self.progress.set_epoch(max(epoch, coming.epoch + (saved is not None)))
