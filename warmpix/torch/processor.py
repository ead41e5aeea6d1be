"""A Hugging Face processor, run by an engine."""

import copy
import dataclasses
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import get_worker_info

from warmpix.api.tensors import Batch
from warmpix.engine.engine import Engine
from warmpix.errors import InvalidArgumentError
from warmpix.frontends.recorder import processors  # noqa: F401
from warmpix.frontends.recorder.scope import thread
from warmpix.frontends.recorder.tensors import LazyTensor
from warmpix.frontends.transform import OnError, Transform
from warmpix.frontends.transformers import settings_of
from warmpix.sources.keys import Options
from warmpix.sources.kinds import Source
from warmpix.torch.arguments import check_engine
from warmpix.torch.containers import replaced
from warmpix.torch.default_engines import engine_for_processor
from warmpix.torch.high_byte import HighByteWarner
from warmpix.torch.outputs import SideStreams
from warmpix.torch.processor_inputs import (
    Opener,
    are_files,
    has_keys,
    listed,
    taken_device,
    unnested,
    with_defaults,
    with_host_tensors,
    without_device,
)
from warmpix.torch.processor_reading import Reading
from warmpix.torch.recording import Counts, Recorder
from warmpix.torch.replay import Replay

if TYPE_CHECKING:
    from warmpix import Client

_OPTIONS = {"boxes", "flips", *(field.name for field in dataclasses.fields(Options))}
_OPENERS_OPTIONS = {"exif", "background"}
_TAKING_IMAGES = ("preprocess", "process_images", "apply_chat_template")
_MOST_READINGS = 16


def _taken(arguments: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: arguments.pop(name) for name in names & arguments.keys()}


@contextmanager
def _unrecorded() -> Iterator[None]:
    """Leaves a loader's scope, if this thread is in one."""
    session, thread.session = thread.session, None
    try:
        yield
    finally:
        thread.session = session


def _for_device(tensor: Any) -> Any:
    """Has the device make a mask too, which no image has been copied into."""
    tensor.memory.is_image = True
    return tensor


class _Runner:
    """Runs a processor's calls: by a Transform if it can be read into one, and else recorded."""

    def __init__(self, processor: Any, engine: Any, dtype: Any, arguments: dict[str, Any]) -> None:
        self.processor, self.given, self.dtype, self.arguments = processor, engine, dtype, arguments
        self.is_whole = hasattr(processor, "image_processor")
        self.counts, self._pid = Counts(), os.getpid()
        self._engine, self._lock, self._high_byte = engine, threading.RLock(), HighByteWarner()
        self._readings: dict[str, Reading | str] = {}  # by settings; else why there is none
        self._recorder, self._own = Recorder(), threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves an Engine behind."""
        client = None if isinstance(self.given, Engine) else self.given
        return _Runner, (self.processor, client, self.dtype, self.arguments), {"_pid": self._pid}

    def __deepcopy__(self, memo: Any) -> "_Runner":
        processor, arguments = copy.deepcopy((self.processor, self.arguments), memo)
        return _Runner(processor, self._engine, self.dtype, arguments)

    @property
    def engine(self) -> Any:
        with self._lock:
            if self._engine is None:
                self._engine = engine_for_processor()
            return self._engine

    @functools.cached_property
    def _side(self) -> SideStreams:
        return SideStreams(self.engine.backend)

    @property
    def has_client(self) -> bool:
        return not isinstance(self.given, Engine | None)

    def reading(self, arguments: dict[str, Any], checks: bool = True) -> Reading:
        """Reads the processor, unless it had these settings before. Raises if it cannot be."""
        arguments = {name: value for name, value in arguments.items() if name not in _OPTIONS}
        taken_device(arguments)
        if arguments.get("return_tensors") == "pt":
            del arguments["return_tensors"]
        settings = settings_of(self.processor, arguments)
        with self._lock:
            if len(self._readings) > _MOST_READINGS:
                self._readings.clear()
            if isinstance(found := self._readings.get(settings), str):
                raise InvalidArgumentError(found)
            try:
                found = found or Reading(without_device(self.processor), arguments, self.dtype)
                if found.is_tiled and self.has_client:
                    raise InvalidArgumentError("the processor's tiles need an Engine, not a Client")
                if checks:
                    with _unrecorded():
                        found.check(self.engine)
            except InvalidArgumentError as error:
                self._readings[settings] = str(error)
                raise
            self._readings[settings] = found
            return found

    def batch(self, reading: Reading, images: Any, options: dict[str, Any]) -> tuple[Any, Batch]:
        if options.get("mode", "RGB") != "RGB":
            raise InvalidArgumentError("a Processor reads RGB; for masks, use `Engine.batch`")
        with _unrecorded():
            inputs, batch = reading.run(self.engine, images, options)
        self._high_byte.check(batch)
        self._count(Counts(len(inputs["num_crops"] if reading.has_crops else batch.indices)))
        return inputs, batch

    def _count(self, counts: Counts) -> None:
        with self._lock:
            self.counts += counts

    def call(self, name: str, /, *args: Any, **keywords: Any) -> Any:
        keywords, is_chat = with_defaults(keywords, self.arguments), name == "apply_chat_template"
        if is_chat and not keywords.get("tokenize"):
            text_only = {key: keywords[key] for key in keywords.keys() - _OPENERS_OPTIONS}
            return self.processor.apply_chat_template(*args, **text_only)
        if keywords.pop("on_error", "raise") != "raise":
            raise InvalidArgumentError("to skip bad sources, use `batch`, which tells which")
        device = taken_device(keywords)
        own = _parameters_of(getattr(type(self.processor), "preprocess", None))  # such as `boxes`
        options = _taken(keywords, _OPENERS_OPTIONS if self.is_whole else _OPTIONS - {*own})
        first = "conversation" if is_chat else "images"
        args, keywords = self._named(name, first, args, keywords)
        if not (self.is_whole or is_chat):
            keywords.setdefault("return_tensors", "pt")
        if not is_chat and keywords.get(first) is not None:
            keywords[first] = listed(keywords[first])
        is_elsewhere = get_worker_info() and self._pid != os.getpid() and not self.has_client
        is_loaders = thread.session is not None or is_elsewhere
        needs_engine = options.keys() - _OPENERS_OPTIONS or has_keys(keywords.get(first))
        is_quick = not is_loaders or (needs_engine and not is_elsewhere)
        if is_quick and (inputs := self._quickly(args, keywords, options)) is not None:
            return _moved(inputs, device)
        if "out" in keywords or "stream" in keywords:  # which the real one would pass over
            raise InvalidArgumentError("a Processor's call takes no out, and no stream")
        if unknown := sorted(options.keys() - _OPENERS_OPTIONS):
            raise InvalidArgumentError(
                f"{unknown[0]} cannot be given to a call that runs the processor's own code"
            )
        make = functools.partial(self._make, name, first, args, keywords, options)
        if is_loaders:  # which makes the tensors, ahead of its program
            return make()
        return _moved(self._recorded(make), self.engine.device if device is None else device)

    def _named(self, name: str, first: str, args: Any, keywords: Any) -> tuple[Any, Any]:
        """Gives the arguments up to the images by their names."""
        names = _parameters_of(getattr(type(self.processor), name, None))
        count = names.index(first) + 1 if first in names else 0
        if not args[count:] or not count:
            return args[count:], keywords | dict(zip(names[:count], args, strict=False))
        if len(args) <= len(names):
            return (), keywords | dict(zip(names, args, strict=False))
        return args[1:], keywords | {first: args[0]}

    def _quickly(self, args: Any, keywords: dict[str, Any], options: dict[str, Any]) -> Any:
        """Runs the call by a Transform, or else returns None."""
        arguments = dict(keywords)
        images = arguments.pop("images", None)
        files, nested = unnested(images)
        is_usual = not (self.is_whole or args or arguments.keys() & _OPTIONS) and are_files(files)
        if self.has_client:
            if nested or not is_usual:
                raise InvalidArgumentError("over a Client, a Processor takes a list of files")
            return self.batch(self.reading(arguments), images, options)[0]
        reading = None
        with suppress(InvalidArgumentError):
            if is_usual and (found := self.reading(arguments, False)).takes(len(files), nested):
                reading = found if found.is_checked else self.reading(arguments)
        return reading and self.batch(reading, images, options)[0]

    def _make(self, name: str, first: str, args: Any, keywords: Any, options: Any) -> Any:
        """Runs the processor's own code."""
        own = self.processor.image_processor if self.is_whole else self.processor
        converts = keywords.get("do_convert_rgb", getattr(own, "do_convert_rgb", None))
        opener = Opener(not converts, self.is_whole, **options)
        args, keywords = with_host_tensors(args), with_host_tensors(keywords)
        if keywords.get(first) is not None:
            opened = opener.images if first == "images" else opener.messages
            keywords[first] = opened(keywords[first])
            args = (keywords.pop(first), *args) if args else args
        inputs = getattr(without_device(self.processor), name)(*args, **keywords)
        if self.dtype is not None and isinstance(inputs, MutableMapping):
            dtype = getattr(torch, Transform(dtype=self.dtype).dtype)
            for key, value in list(inputs.items()):
                cast = functools.partial(_cast, dtype, key == "pixel_values")
                inputs[key] = replaced(value, torch.Tensor, cast)
        replaced(inputs, LazyTensor, _for_device)
        return inputs

    def _recorded(self, make: Callable[[], Any]) -> Any:
        if not hasattr(self._own, "recorder"):  # copies share whether the check has passed
            self._own.recorder = copy.copy(self._recorder)
        recorder = self._own.recorder
        with recorder:
            inputs = make()
        recording = recorder.pack(inputs)
        self._count(recording.counts)
        if not recording.has_images:
            return recording.batch
        replay = Replay(recording, self._side)
        return replay.finish(self.engine.run(replay.task())).batch(recorder)


def _moved(inputs: Any, device: Any) -> Any:
    if device is None:
        return inputs
    return replaced(inputs, torch.Tensor, lambda tensor: tensor.to(device))


def _cast(dtype: Any, is_pixels: bool, tensor: Any) -> Any:
    if dtype == torch.uint8 and tensor.is_floating_point():
        raise InvalidArgumentError("the processor gives floats, so dtype cannot be uint8")
    return tensor.to(dtype) if is_pixels or tensor.is_floating_point() else tensor


@functools.cache
def _parameters_of(method: Any) -> list[str]:
    """Lists the parameters after `self` that may be given by place."""
    with suppress(TypeError, ValueError):
        parameters = list(inspect.signature(method).parameters.values())[1:]
        return [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]
    return []


class Processor:
    """Stands in for a Hugging Face processor or image processor, and gives its CPU's results.

    Where that takes PIL images, this also takes their files. The tensors are torch's own, on the
    engine's device, and valid on the current torch stream. The first call is compared with the real
    libraries. Other attributes are read from the real processor, and set on it.

    engine: by default, a new one on the current device, with a small cache.
    dtype: of `pixel_values` and other floats, as if `.to(dtype)` followed.
    arguments: keywords for every call, such as `crop_to_patches=True`.
    """

    _runner: _Runner

    def __init__(
        self,
        processor: Any,
        engine: "Engine | Client | None" = None,
        *,
        dtype: Any = None,
        **arguments: Any,
    ) -> None:
        if type(processor) is Processor:
            processor = processor._runner.processor
        if not callable(processor) or not hasattr(processor, "to_dict"):
            raise InvalidArgumentError(f"{processor!r:.80} is not a processor of transformers")
        if engine is not None:
            check_engine(engine)
        if dtype is not None:
            Transform(dtype=dtype)
        vars(self)["_runner"] = runner = _Runner(processor, engine, dtype, arguments)
        if runner.has_client:
            runner.reading(arguments, checks=False)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The real one's, since transformers asks `isinstance`."""
        return type(self._runner.processor)

    def __getattr__(self, name: str) -> Any:
        if name == "_runner" or name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self._runner.processor, name)
        if name not in _TAKING_IMAGES:
            return found
        method = functools.partial(self._runner.call, name)  # which pickles, as a bound one does
        return functools.update_wrapper(method, found, ("__name__", "__doc__"), ())

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._runner.processor, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._runner.processor, name)

    def __dir__(self) -> list[str]:
        return sorted({*vars(Processor), *dir(self._runner.processor)})

    def __repr__(self) -> str:
        return f"Processor({self._runner.processor!r})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _around, (self._runner,)

    def __copy__(self) -> "Processor":
        runner = self._runner
        own = copy.copy(runner.processor)
        return Processor(own, runner.given, dtype=runner.dtype, **runner.arguments)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        """Takes the real call's arguments, and options of `Engine.batch`, such as `exif`."""
        return self._runner.call("__call__", *args, **keywords)

    @property
    def engine(self) -> Any:
        return self._runner.engine

    @property
    def transform(self) -> Transform:
        """The Transform that a call with files runs. Raises if the processor is not read."""
        return self._runner.reading(self._runner.arguments, checks=False).transform

    def batch(
        self, images: Source | Iterable[Source], *, on_error: OnError = "raise", **keywords: Any
    ) -> tuple[Any, Batch]:
        """As a call, but also returns the engine's batch, for `indices`, `errors`, `geometry`.
        Raises if the processor is not read into a Transform."""
        runner, keywords = self._runner, self._runner.arguments | keywords
        options = _taken(keywords, _OPTIONS) | {"on_error": on_error}
        if (reading := runner.reading(keywords)).is_tiled:
            raise InvalidArgumentError("a processor's own tiles have no Batch; call the Processor")
        inputs, batch = runner.batch(reading, images, options)
        return _moved(inputs, keywords.get("device")), batch

    def report(self) -> dict[str, Any]:
        """Counts the files of this process's calls, and says why some were decoded on the host."""
        return self._runner.counts.as_dict()


def _around(runner: _Runner) -> Processor:
    processor = object.__new__(Processor)
    vars(processor)["_runner"] = runner
    return processor
