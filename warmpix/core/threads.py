"""The package's thread pool, whose calls can be given up while they run."""

import asyncio
import math
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from warmpix.core.interrupts import Cancellation, stopping_when

T = TypeVar("T")


class _CancellableFuture(Future[Any]):
    def __init__(self) -> None:
        super().__init__()
        # Apart from the future, as the traceback of a call that was given up refers to it.
        self.cancellation = Cancellation()

    def cancel(self) -> bool:
        self.cancellation.cancel()
        return super().cancel()


class ThreadPool(Executor):
    """Runs calls on daemon threads. Cancelling a call's future stops it at its next `checkpoint`.

    A thread is started whenever a call would have to wait, up to `most`. With `keep_idle`, threads
    stay until `shutdown`, and the first starts at once, as there may be none to be had later.
    Without it a thread ends when it finds no call, and the pool needs no shutdown.

    ThreadPoolExecutor would not do. It takes no work once the main thread has ended, joins stuck
    threads at exit, and from Python 3.12 on loses count of its idle ones and starts too many.
    """

    def __init__(self, name: str, most: float = math.inf, keep_idle: bool = True) -> None:
        self._name, self._most, self._keep_idle, self._pid = name, most, keep_idle, os.getpid()
        self._lock = threading.Lock()
        self._queue: queue.SimpleQueue[tuple[Future[Any], Cancellation, Callable[[], Any]] | None]
        self._queue = queue.SimpleQueue()
        self._threads: set[threading.Thread] = set()
        self._unfinished: set[Cancellation] = set()
        self._closed = self._skips_queued = False
        if keep_idle:
            self._start_thread()

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
        thread.start()
        self._threads.add(thread)

    def _enqueue(self, future: _CancellableFuture, call: Callable[[], Any]) -> None:
        with self._lock:
            if self._closed:
                raise RuntimeError(f"the threads named {self._name!r} are closed")
            self._unfinished.add(future.cancellation)
            self._queue.put((future, future.cancellation, call))
            while len(self._threads) < min(len(self._unfinished), self._most):
                self._start_thread()

    def submit(self, function: Callable[..., T], /, *args: Any, **named: Any) -> Future[T]:
        """Queues a call. If it needs a thread that cannot be started, this raises RuntimeError,
        and the call still runs once one of the others is free."""
        self._enqueue(future := _CancellableFuture(), partial(function, *args, **named))
        return future

    def run(
        self, function: Callable[..., T], *args: Any, context: Context | None = None
    ) -> asyncio.Future[T]:
        """Queues a call for the running event loop to await. If this raises, it is cancelled."""
        future = _CancellableFuture()
        if context is not None:  # which hides the thread's own variables, and so the cancellation
            function = partial(context.run, stopping_when(future.cancellation)(function))
        try:
            self._enqueue(future, partial(function, *args))
        except RuntimeError:
            future.cancel()
            raise
        return asyncio.wrap_future(future)

    def _serve(self) -> None:
        while queued := self._queue.get():
            self._settle(*queued)
            cancellation, queued = queued[1], None  # the call leads to uploads and engines
            with self._lock:
                self._unfinished.remove(cancellation)
                if not self._keep_idle and len(self._threads) > len(self._unfinished):
                    self._threads.discard(threading.current_thread())
                    return
        self._queue.put(None)  # for the next thread

    def _settle(self, future: Future[T], cancellation: Cancellation, call: Callable[[], T]) -> None:
        if self._skips_queued:
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                with stopping_when(cancellation):
                    future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
                del future  # or the error's traceback would close a cycle

    def give_up(self) -> None:
        """Has each call that is running or queued raise ClosedError at its next `checkpoint`."""
        with self._lock:
            for cancellation in self._unfinished:
                cancellation.cancel()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Gives all calls up, takes no more, and with `wait` blocks until they have ended.

        Queued calls still start, so that they can release what they hold, unless `cancel_futures`
        is set. One of the pool's own threads may call this. In a forked child it does nothing.
        """
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._closed, self._skips_queued = True, cancel_futures
            others = self._threads - {threading.current_thread()}
        self.give_up()
        self._queue.put(None)
        if wait:
            for thread in others:
                thread.join()
            self._threads.clear()  # now, as weak references to threads have callbacks
