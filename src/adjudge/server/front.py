"""What every request passes through: the access check, a request id, the count and the log.

The log never holds anything that a client sent: no path, no query, and no exception's message, which may quote a state.
"""

import logging
import secrets
import time
import traceback
from collections.abc import Collection

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from adjudge.server.access import Access
from adjudge.server.metrics import Metrics
from adjudge.server.refusals import Refusal

log = logging.getLogger("adjudge.server")

_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_DOCS_POLICY = f"{_POLICY}; script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline'"  # Swagger UI's needs


class Front:
    """Wraps the whole application, so that even a crash is answered with a request id."""

    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics, routes: Collection[str]) -> None:
        self._app, self._access, self._metrics, self._routes = app, access, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, request_id, status = time.perf_counter(), f"req_{secrets.token_hex(12)}", 500
        route = scope["path"] if scope["path"] in self._routes else "other"

        async def send_marked(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [
                    *message["headers"],
                    (b"x-typesafe-request-id", request_id.encode()),
                    (b"x-content-type-options", b"nosniff"),
                    (b"content-security-policy", (_DOCS_POLICY if route == "/docs" else _POLICY).encode()),
                ]
            await send(message)

        try:
            self._access.check(scope)
            await self._app(scope, receive, send_marked)
        except Refusal as refusal:
            await refusal.response()(scope, receive, send_marked)
        except Exception as error:  # the application has answered 500 by now
            frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            log.error("%s failed with %s\n%s", request_id, type(error).__name__, frames)
        self._metrics.requests.labels(route, status).inc()
        level = logging.ERROR if status == 500 else logging.INFO
        log.log(level, "%s %s %d %.1f ms", request_id, route, status, 1000 * (time.perf_counter() - started))
