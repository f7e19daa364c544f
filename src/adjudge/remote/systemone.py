"""A client for any server that answers POST /v1/systemone."""

import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import httpx2

from adjudge.errors import AdjudgeError, InferenceError, ModelError, RequestError
from adjudge.remote.replies import Reply, check_answers, first_fault
from adjudge.schema import Request

KEY_VARIABLE = "ADJUDGE_REMOTE_KEY"
ROUTE = "/v1/systemone"
BACKOFF_SECONDS = (0.5, 2.0)  # one for each retry
MAX_WAIT_SECONDS = 60.0
TIMEOUT = httpx2.Timeout(600.0, connect=10.0)  # a long state on a CPU takes minutes

_PASSING = (408, 429, 500, 502, 503, 504, 529)
_NO_SERVICE = (401, 403, 404, 405, 501)


def is_url(model: str) -> bool:
    return model.lower().startswith(("http://", "https://"))


class SystemOneClient:
    """`url` is the server's root, with or without the route. `URL#NAME` asks for the model NAME.

    The bearer token, if any, comes from the environment. Threads may share a client.
    """

    def __init__(self, url: str, concurrency: int = 4) -> None:
        try:
            given = httpx2.URL(url)
        except httpx2.InvalidURL as error:
            raise ModelError(f"the server's URL is not valid: {error}") from error
        if not given.host or not 0 < (given.port or 1) < 2**16:
            raise ModelError("the server's URL lacks a host, or its port is out of range")
        root = given.path.rstrip("/").removesuffix(ROUTE).removesuffix("/v1")
        self._url = given.copy_with(path=root + ROUTE, fragment=None)
        self.origin = f"{given.scheme}://{given.netloc.decode()}"
        self.model = given.fragment or None
        self.name = self.origin + root + (f"#{self.model}" if self.model else "")  # no password and no query
        self.concurrency = concurrency
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ModelError(f"{KEY_VARIABLE} must be printable ASCII")
        self._http = httpx2.Client(headers={"Authorization": f"Bearer {key}"} if key else {}, timeout=TIMEOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def ask(self, request: Request) -> Reply:
        """The server's own answers, one for every question.

        Raises RequestError if it refuses this request, ModelError if it serves none, and otherwise InferenceError.
        """
        response = self._post(request)
        if not response.is_success:
            message = f"{self.name} answered {response.status_code}: {response.text[:300] or response.reason_phrase}"
            if response.status_code in (401, 403):
                message += f" (the key is read from {KEY_VARIABLE})"
            if response.status_code in _NO_SERVICE or response.is_redirect:
                raise ModelError(message)
            raise (InferenceError if response.status_code in _PASSING else RequestError)(message)
        try:
            reply = Reply.model_validate_json(response.content)
            check_answers(request, reply.answers)
        except ValueError as error:
            raise InferenceError(f"{self.name} gave a malformed response: {first_fault(error)}") from error
        return reply

    def stream(self, requests: Iterable[Request]) -> Iterator[Reply | AdjudgeError]:
        """Each request's reply or error, in order, with `concurrency` of them in flight."""
        window: deque[Future[Reply | AdjudgeError]] = deque()
        with ThreadPoolExecutor(self.concurrency) as pool:
            for request in requests:
                window.append(pool.submit(self._attempt, request))
                if len(window) == self.concurrency:
                    yield window.popleft().result()
            while window:
                yield window.popleft().result()

    def _attempt(self, request: Request) -> Reply | AdjudgeError:
        try:
            return self.ask(request)
        except AdjudgeError as error:
            return error

    def _post(self, request: Request) -> httpx2.Response:
        body = request.model_dump(exclude={"model"}, exclude_none=True) | ({"model": self.model} if self.model else {})
        waits = iter(BACKOFF_SECONDS)
        while True:
            wait = next(waits, None)
            try:
                response = self._http.post(self._url, json=body)
            except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.UnsupportedProtocol) as error:
                raise ModelError(f"cannot reach {self.name}: {error}") from error
            except httpx2.HTTPError as error:
                if wait is None or isinstance(error, httpx2.TimeoutException):
                    raise InferenceError(f"{self.name} gave no response: {error!r}") from error
            else:
                if wait is None or response.status_code not in _PASSING:
                    return response
                if (asked := response.headers.get("retry-after", "")).isdecimal():
                    wait = min(float(asked), MAX_WAIT_SECONDS)
            time.sleep(wait)
