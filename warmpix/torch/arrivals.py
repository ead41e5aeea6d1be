"""Looks at the jobs that torch's workers have sent, without taking them from its iterator.

Taking one has torch draw further indices and send them to a worker. That would change what
persistent workers draw after an epoch that is left early, and what torchdata saves.
"""

import queue
from collections import deque
from typing import Any

from warmpix.core.signals import is_from_handler
from warmpix.torch.jobs import Job


class _Arrivals:
    """Stands in for an iterator's `_data_queue`, and gives what that would, in the same order."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self.items = deque[Any]()  # (index, data)
        self._error: Exception | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def drain(self) -> None:
        while self._error is None:
            try:
                self.items.append(self._inner.get_nowait())
            except queue.Empty:
                return
            except Exception as error:  # which torch explains, once it asks
                if is_from_handler(error):
                    raise
                self._error = error

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if self.items:
            return self.items.popleft()
        if self._error is None:
            return self._inner.get(block, timeout)
        try:
            raise self._error
        finally:
            self._error = None


def jobs_to_start(iterator: Any, count: int) -> list[Job]:
    """Those of the next `count` jobs to have arrived that are not started. Does not block."""
    if not (count > 0 and hasattr(iterator, "_data_queue") and hasattr(iterator, "_task_info")):
        return []
    if not isinstance(iterator._data_queue, _Arrivals):
        iterator._data_queue = _Arrivals(iterator._data_queue)
    iterator._data_queue.drain()
    items = [(index, info[1]) for index, info in iterator._task_info.items() if len(info) == 2]
    items += [item for item in iterator._data_queue.items if isinstance(item[0], int)]
    if getattr(iterator, "_in_order", True):
        items.sort(key=lambda item: item[0])
    # torchdata's workers send their number and state too.
    sent = (data[0] if type(data) is tuple and data else data for _, data in items)
    jobs = [job for job in sent if isinstance(job, Job) and job.needs_engine]
    room = 2 * count - sum(job.promised is not None for job in jobs)  # some get overtaken
    return [job for job in jobs[:count] if job.promised is None][: max(room, 0)]
