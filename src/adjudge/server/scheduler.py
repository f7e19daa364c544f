"""The one thread that drives the `Decider`, and the way from the event loop to it."""

import asyncio
import queue
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from adjudge.decider import Decider, Job
from adjudge.errors import ModelError, RequestError, TooLongError
from adjudge.schema import Request, Response
from adjudge.server import limits

_IDLE_SECONDS = 0.2


class Scheduler:
    """Between any two blocks of work it takes in all new requests and drops the abandoned ones.

    The order of work is the engine's, which lets a short request overtake a long one.
    """

    def __init__(self, decider: Decider) -> None:
        self.decider = decider
        self._arrivals: queue.SimpleQueue[tuple[Request, Future[Response]]] = queue.SimpleQueue()
        self._running: dict[Job, Future[Response]] = {}

    def decide(self, request: Request) -> asyncio.Future[Response]:
        """Call it on the event loop. Cancelling the future stops the work."""
        future: Future[Response] = Future()
        self._arrivals.put((request, future))
        return asyncio.wrap_future(future)

    def run(self, serving: Callable[[], bool]) -> None:
        """Work, on the calling thread, for as long as `serving()`."""
        while serving():
            if not self._running:
                with suppress(queue.Empty):
                    self._admit(*self._arrivals.get(timeout=_IDLE_SECONDS))
            for _ in range(self._arrivals.qsize()):
                self._admit(*self._arrivals.get())
            for job in [job for job, future in self._running.items() if future.cancelled()]:
                self.decider.cancel(job)
                del self._running[job]
            if self._running:
                self._step()

    def _admit(self, request: Request, future: Future[Response]) -> None:
        if future.cancelled():
            return
        try:
            job = self.decider.submit(request)
        except Exception as error:  # a bug that one request meets must not end the server
            _settle(future, error)
            return
        if job.tokens > limits.MAX_REQUEST_TOKENS:
            self.decider.cancel(job)
            taken = f"the state and all questions take {job.tokens:,} tokens"
            _settle(future, TooLongError(f"{taken}; the limit is {limits.MAX_REQUEST_TOKENS:,}"))
        elif isinstance(job.error, ModelError):  # it answers other requests, and a retry of this one cannot help
            _settle(future, RequestError(str(job.error)))
        elif job.done:
            _settle(future, job.error or job.result())
        else:
            self._running[job] = future

    def _step(self) -> None:
        try:
            finished = self.decider.step()
        except Exception as error:  # the requests in flight fail, and later ones start afresh
            while self._running:
                job, future = self._running.popitem()
                self.decider.cancel(job)
                _settle(future, error)
            return
        for job in finished:
            _settle(self._running.pop(job), job.error or job.result())


def _settle(future: Future[Response], outcome: Response | Exception) -> None:
    if not future.set_running_or_notify_cancel():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
