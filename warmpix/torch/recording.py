"""Records a data set's batches, in whichever process runs it."""

import functools
import gc
import os
import pickle
import traceback
import warnings
from dataclasses import dataclass, field
from typing import Any

import PIL
import torch
from PIL import Image
from torch.utils.data import get_worker_info

from warmpix.core.segments import Segment
from warmpix.frontends.recorder import arrays, dispatch, images, scope, shortcuts, steps, tensors  # noqa: F401
from warmpix.frontends.recorder.lowering import Program, lowered
from warmpix.frontends.recorder.scope import Counts as Counts
from warmpix.frontends.recorder.tape import Ref, pending
from warmpix.frontends.recorder.tensors import LazyTensor
from warmpix.torch.batch_segment import segment_of
from warmpix.torch.containers import replaced

UNCHECKED, CHECKED, STOPPED = range(3)

# The first and the last release whose insides the recorder is known to fit.
_KNOWN = {"Pillow": (PIL, (11, 3), (13, 0)), "torch": (torch, (2, 4), (2, 14))}


@dataclass(slots=True)
class Slot:
    """Takes a tensor's place in a batch until the device has made it."""

    number: int
    kind: type
    attributes: dict[str, Any]

    def pin_memory(self) -> "Slot":
        """Lets torch, and a batch's own `pin_memory`, pin the tensors around it."""
        return self


@dataclass
class Recording:
    """A batch, and the program that fills its slots. `segment` has that program's data and files.

    `calls` is a pickle from which the libraries can make those tensors, until one batch has been
    checked.
    """

    batch: Any
    counts: Counts
    program: Program | None = None
    segment: Segment | None = None
    calls: bytes | None = field(default=None, repr=False)

    @property
    def has_images(self) -> bool:
        return self.program is not None

    @property
    def files(self) -> int:
        return len(self.program.bounds) - 1 if self.program else 0

    @property
    def file_bytes(self) -> int:
        """The size of those files together, which tells most batches apart."""
        return int(self.program.bounds[-1] - self.program.bounds[0]) if self.program else 0


def _unknown_library() -> str:
    for name, (module, first, last) in _KNOWN.items():
        if not first <= tuple(map(int, module.__version__.split(".")[:2])) <= last:
            return f"{name} {module.__version__} is unknown to the recorder"
    return ""


_UNKNOWN = _unknown_library()


def _with_its_graph(tensor: LazyTensor) -> Any:
    """Makes a tensor real, and leaves autograd its way back."""
    with scope.on_host("autograd"):
        real = tensor.clone()
    return tensor.like_it(real.detach().requires_grad_() if tensor.is_leaf else real)


@functools.cache
def _freeze_once(process: int) -> None:
    """Spares a worker the collections of all that it has inherited, which a batch's many objects
    would set off."""
    gc.freeze()


class Recorder:
    """One loader's recorder. In its `with` block, images that this thread loads are lazy.

    Copies of it in the loader's workers share its `state`.
    """

    def __init__(self) -> None:
        with torch.inference_mode(False):  # or it could not be changed outside that
            self._state = torch.zeros((), dtype=torch.uint8, device="cpu").share_memory_()
        self._session, self._has_recorded = scope.Session(), False

    def __getstate__(self) -> Any:
        return self._state

    def __setstate__(self, state: Any) -> None:
        self.__init__()  # type: ignore[misc]
        self._state = state.share_memory_()

    @property
    def state(self) -> int:
        return int(self._state)

    @property
    def is_on(self) -> bool:
        return self.state != STOPPED

    def stop(self) -> None:
        self._state.fill_(STOPPED)

    def trust(self) -> None:
        """Notes that a batch has passed its check."""
        self._state.clamp_(min=CHECKED)

    def __enter__(self) -> None:
        if get_worker_info():
            _freeze_once(os.getpid())
        self._session.refusal = _UNKNOWN or ("" if self.is_on else "recording has stopped")
        self._session.has_images &= not self._session.refusal
        scope.enter(self._session)

    def __exit__(self, *error: object) -> None:
        if scope.leave():
            images.guard_survivors(self._session)

    def pack(self, batch: Any, on_host: bool = False) -> Recording:
        """Takes the lazy tensors out of a batch, or if `on_host` makes them real."""
        results: list[Ref] = []
        slots = {}

        def taken_out(value: Any) -> Any:
            if isinstance(value, Image.Image):
                return images.realise(value, "a PIL image in the batch")
            if value.requires_grad:
                return _with_its_graph(value)
            if on_host or not value.memory.is_image or not value.numel():
                return value.like_it(value.real_view(""))
            if id(value) not in slots:
                slot = Slot(len(results), value.plain_class, tensors.attributes_of(value))
                slots[id(value)] = slot, value
                results.append(value.ref())
            return slots[id(value)][0]

        session = self._session
        if _UNKNOWN and session.counts.images and self.is_on:
            self.stop()
            warnings.warn(f"{_UNKNOWN}, so images stay on the host", RuntimeWarning, stacklevel=2)
        self._has_recorded |= session.has_images
        if self._has_recorded:
            batch = replaced(batch, (LazyTensor, Image.Image), taken_out)
        recording = Recording(batch, session.counts)
        session.counts = Counts()
        if results:
            recording.program, parts = lowered(results)
            recording.segment = segment_of(parts)
            if self.state != CHECKED:
                calls = pending(result.writer for result in results)
                recording.calls = pickle.dumps((calls, results), pickle.HIGHEST_PROTOCOL)
        return recording


def is_from_bad_file(error: BaseException) -> bool:
    """Tells whether Pillow raised an error as it opened or loaded a file."""
    return any(
        frame.f_globals.get("__name__", "").startswith("PIL.")
        and frame.f_code.co_name in ("open", "load")
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )
