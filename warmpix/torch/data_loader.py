"""torch's DataLoader, with the images made by an engine."""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch.utils import data

from warmpix.errors import InvalidArgumentError
from warmpix.frontends.transform import OnError, check_call
from warmpix.sources.keys import Colour, Mode, Options, StoreFilter
from warmpix.torch.arguments import check_engine, whole_number
from warmpix.torch.base_loader import BaseLoader
from warmpix.torch.batch_maker import BatchMaker
from warmpix.torch.batches import Begun
from warmpix.torch.epochs import Passes
from warmpix.torch.fetching import Fetcher
from warmpix.torch.finishing import Finisher
from warmpix.torch.folders import Folders
from warmpix.torch.hooks import FinishingCollate, hook_iterators
from warmpix.torch.loader_parts import length_of, name_of, tell_epoch

if TYPE_CHECKING:
    from warmpix import Client, Engine

_Sample = TypeVar("_Sample", covariant=True)


class DataLoader(BaseLoader, data.DataLoader, Generic[_Sample]):  # type: ignore[misc]
    """Takes torch's arguments and any data set, and has an engine make the batches' images.

    The tensors are torch's own, on the engine's device, and valid on any stream; the host blocks
    only if the loader falls behind. Targets stay on the host.

    record: whether to run the data set's own code under the recorder, which gives torch's batches
        and draws. None does so unless the images are deferred, or a reader knows an ImageFolder's
        pipeline. False leaves the images that a data set opens itself on the host.
    engine: by default, one that such loaders share, opened on the device that is current at the
        first batch. It caches a data set only if that fits beside the model.
    seed: decides order and draws, with the epoch's number. Without it, the global generators do.
    prefetch: batches that are made ahead, on a side stream.
    on_error: "skip" leaves samples with bad files out, warns, and lists them in `errors`.
    exif: off by default, as in ImageFolder. It and the other options are those of `Engine.batch`.
        They do not apply to recorded images, for which the data set's code decides.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        record: bool | None = None,
        engine: "Engine | Client | None" = None,
        seed: int | None = None,
        prefetch: int = 2,
        on_error: OnError = "raise",
        exif: bool = False,
        store_size: int | None = None,
        store_filter: StoreFilter = None,
        allow_truncated: bool = False,
        background: Colour | None = None,
        mode: Mode = "RGB",
        **more: Any,
    ) -> None:
        if engine is not None:
            check_engine(engine)
        check_call(None, on_error)
        if isinstance(collate_fn, FinishingCollate):  # a framework is rebuilding the loader
            collate_fn = collate_fn._collate_fn
        super().__init__(
            dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn,
            pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator,
            **more,
        )  # fmt: skip
        # Lightning rebuilds a loader from the attributes that are named as its arguments.
        self.record, self.engine, self.on_error = record, engine, on_error
        self.seed = None if seed is None else whole_number("seed", seed)
        self.prefetch = whole_number("prefetch", prefetch)
        self.exif, self.store_size, self.store_filter = exif, store_size, store_filter
        self.allow_truncated, self.background, self.mode = allow_truncated, background, mode

        options = Options(exif, store_size, allow_truncated, background, store_filter, mode)
        self._maker = maker = BatchMaker(engine, options, self.prefetch, on_error, name_of(self))
        maker.records, maker.warning = _recording(record, engine, options)
        maker.pin, maker.length = pin_memory, length_of(self) if engine is None else 0
        self._record = False if maker.warning else record  # as `Folders.of` takes it
        Folders.of(dataset, self._record)  # which may refuse a step
        self.errors = maker.errors
        _ = self._passes  # which notes the thread and the generators
        fetcher_of = functools.partial(Fetcher.of, record=self._record)
        finisher = Finisher(maker, self.seed or 0)
        self.collate_fn = FinishingCollate(vars(self)["collate_fn"], fetcher_of, finisher)

    @property
    def collate_fn(self) -> Any:
        hook_iterators()  # whoever asks may be building a loader of torch's from this one
        return vars(self)["collate_fn"]

    @collate_fn.setter
    def collate_fn(self, given: Any) -> None:
        self.__dict__["collate_fn"] = given  # where Lightning looks for it

    @functools.cached_property
    def _passes(self) -> Passes:
        return Passes(self._progress)

    def report(self) -> dict[str, Any]:
        """Counts the `images` of the batches given so far, and those that stayed `on_host`.

        `reasons` counts the latter by the line of code that needed their pixels.
        """
        return self._maker.report.counts.as_dict()

    def set_epoch(self, epoch: int) -> None:
        """Numbers the next pass, here and in a sampler or data set that has `set_epoch`."""
        self._number_next_pass(epoch)
        tell_epoch(self, self.epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was given. Other ranks may load it too."""
        return self._passes.state(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Has the next pass go on from a saved place. What it skips is not decoded.

        Without a `seed`, it also moves the global generators on, so that no epoch is replayed.
        """
        self._passes.load(self, state)

    def _prepare_pass(self) -> Callable[[], Begun]:
        given, batches = vars(self)["collate_fn"], self.batch_sampler is not None
        collate_fn = given._collate_fn if isinstance(given, FinishingCollate) else given
        self._maker.pin = self.pin_memory
        return self._passes.prepare(
            self, self._maker.collator(collate_fn, batches, self.num_workers)
        )


def _recording(record: Any, engine: Any, options: Options) -> tuple[bool, str | None]:
    """Whether a loader records, and its warning for a data set that opens its images itself."""
    if record is not None and not isinstance(record, bool):
        raise InvalidArgumentError(f"record must be None, True or False, not {record!r:.80}")
    usual = vars(Options(exif=False))
    names = ", ".join(name for name, value in vars(options).items() if value != usual[name])
    is_client = engine is not None and not hasattr(engine, "new_queue")
    remedy = "give the data set warmpix.torch.defer(transform) as its transform"
    if record and is_client:
        raise InvalidArgumentError("record=True needs an Engine: a Client cannot make recordings")
    if record and names:
        raise InvalidArgumentError(
            f"record=True cannot obey {names}: the data set's own code decides a recorded image"
        )
    if is_client and record is None:
        return False, f"a Client decodes only deferred images, and the batch has none; {remedy}"
    ignored = f"{names} does not apply to images that a data set opens itself; to use it, {remedy}"
    return record is not False, ignored if names else None
