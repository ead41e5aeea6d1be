"""A job from a batch that a program's own code has made under the recorder."""

from typing import Any, Self

from torch.utils.data._utils.pin_memory import pin_memory

from warmpix.core.segments import Segment
from warmpix.torch.containers import copied
from warmpix.torch.jobs import Assembled, Job, Outputs
from warmpix.torch.recording import Counts, Recorder, Recording
from warmpix.torch.replay import Replay


class RecordedJob(Job):
    """It may be made in a worker, and pickled from there. Its images may all be on the host."""

    replay: Replay | None = None  # from when it is started
    recorder: Recorder | None = None  # its loader's, in the loader's process
    plain: tuple[Segment, ...] = ()  # the same batch from the code run plainly, for `--check`
    is_pinned = False

    def __init__(self, recording: Recording) -> None:
        self.recording, self.requests = recording, []

    @property
    def counts(self) -> Counts:
        return self.recording.counts

    @property
    def has_images(self) -> bool:
        return self.recording.has_images

    @property
    def needs_engine(self) -> bool:
        return self.recording.has_images

    def pin_memory(self) -> Self:
        """Pins the host's tensors. torch calls this, on its thread for that if it has workers."""
        self.recording.batch, self.is_pinned = pin_memory(self.recording.batch), True
        return self

    def decoded(self, outputs: Outputs) -> tuple[int, int]:
        assert self.replay is not None
        return self.replay.decoded_bytes, self.recording.files

    def keep(self) -> None:
        self.recording.batch = copied(self.recording.batch)

    def assemble(self, outputs: Outputs, side: Any) -> Assembled:
        if self.replay is None:
            return Assembled(self.recording.batch, self.indices)
        assert self.recorder is not None
        return Assembled(self.replay.batch(self.recorder), self.indices)
