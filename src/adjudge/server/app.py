"""The routes."""

import asyncio
import time
from datetime import UTC, datetime
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path, PurePath
from typing import Literal

from fastapi import Request as HttpRequest
from fastapi import Response as HttpResponse
from fastapi.responses import FileResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from prometheus_client.exposition import choose_encoder
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from adjudge.errors import AdjudgeError
from adjudge.schema import Response
from adjudge.server.access import Access
from adjudge.server.bodies import read_request
from adjudge.server.front import Front
from adjudge.server.limits import Room
from adjudge.server.metrics import Metrics
from adjudge.server.openapi import KEYED, describe, refusals
from adjudge.server.refusals import ERROR_TYPES, Refusal, error_response
from adjudge.server.scheduler import Scheduler

ALIAS = "jev-latest"
CLIENT_LEFT = 499  # nginx's convention. It is counted and logged, and nobody receives it.

_PLAYGROUND = Path(__file__).parent / "playground"


class Model(BaseModel):
    name: str
    description: str
    release_date: str = Field(description="The day on which this server started.")


class Models(BaseModel):
    models: list[Model]


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Service:
    """One model under one name. Until it is given a scheduler, it answers 503."""

    def __init__(self, name: str, max_queue: int) -> None:
        self.name = name
        self.scheduler: Scheduler | None = None
        self.room = Room(max_queue)
        self.metrics = Metrics(self.room, self._computed_tokens)
        self._day = datetime.now(UTC).date().isoformat()

    async def decide(self, http: HttpRequest) -> HttpResponse:
        """Answer typed questions about one state. The body may be compressed with zstd or gzip."""
        scheduler = self._ready()
        with self.room.place() as charge:
            request = await read_request(http, charge)
            self._check_model(request.model)
            started = time.perf_counter()
            response = await _while_connected(http, scheduler.decide(request))
        seconds = time.perf_counter() - started
        self.metrics.answered(response, seconds)
        response.model = self.name
        timing = {"server-timing": f"decide;dur={1000 * seconds:.1f}"}
        return HttpResponse(response.model_dump_json(), headers=timing, media_type="application/json")

    async def list_models(self) -> Models:
        """The served model, and its alias."""
        decider = self._ready().decider
        engine = decider.engine
        limit = f", up to {decider.max_tokens:,} tokens" if decider.max_tokens else ""
        description = f"{decider.protocol.name} protocol, {engine.name} engine, {engine.precision}{limit}"
        listed = {self.name: description}
        listed.setdefault(ALIAS, f"An alias of {self.name}")
        return Models(models=[Model(name=n, description=text, release_date=self._day) for n, text in listed.items()])

    async def health(self) -> Health:
        """200 once the model has loaded and made one decision. Needs no key."""
        self._ready()
        return Health()

    async def read_metrics(self, http: HttpRequest) -> HttpResponse:
        """For Prometheus."""
        encode, content_type = choose_encoder(http.headers.get("accept", ""))
        return HttpResponse(encode(self.metrics.registry), media_type=content_type)

    def _computed_tokens(self) -> int:
        return self.scheduler.decider.engine.computed_tokens if self.scheduler else 0

    def _ready(self) -> Scheduler:
        if self.scheduler is None:
            raise Refusal(503, "the model is still loading")
        return self.scheduler

    def _check_model(self, model: str | None) -> None:
        """Code written for the hosted service names `jev-latest`, or pins a version such as `jev-1.13.0`."""
        if model and model not in (self.name, PurePath(self.name).name) and not model.startswith("jev-"):
            raise Refusal(400, f"Unknown model: {model[:200]}. This server has {self.name}, also known as {ALIAS}.")


async def _while_connected(http: HttpRequest, answer: asyncio.Future[Response]) -> Response:
    """Once the body has been read, the only message left to receive is that the client has gone."""
    gone = asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait((answer, gone), return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ClientDisconnect
        return answer.result()
    finally:
        answer.cancel()
        gone.cancel()


async def _playground() -> FileResponse:
    return FileResponse(_PLAYGROUND / "index.html")


async def _on_error(_: HttpRequest, error: Exception) -> HttpResponse:
    match error:
        case Refusal():
            return error.response()
        case AdjudgeError():
            return error_response(error)
        case HTTPException(status_code=status):
            return Refusal(status, error.detail, ERROR_TYPES.get(status, ERROR_TYPES[400])).response(error.headers)
        case ClientDisconnect():
            return HttpResponse(status_code=CLIENT_LEFT)
    return Refusal(500, "the server failed; its log has the place, under this response's request id").response()


def create_app(service: Service, access: Access) -> ASGIApp:
    app = FastAPIOffline(
        title="adjudge",
        summary="The System One API: a state and typed questions in, a probability for every answer out.",
        version=version("adjudge"),
        redoc_url=None,
        static_url="/swagger",
        redirect_slashes=False,
        telemetry={"logs": False},  # they would hold exceptions' messages
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys(
            (Refusal, AdjudgeError, HTTPException, ClientDisconnect, Exception), _on_error
        ),
    )
    app.post("/v1/systemone", response_model=Response, responses=refusals(), openapi_extra=KEYED)(service.decide)
    app.get("/v1/models", responses=refusals(401, 403, 503), openapi_extra=KEYED)(service.list_models)
    app.get("/health", responses=refusals(403, 503))(service.health)
    app.head("/health", include_in_schema=False)(service.health)
    app.get("/metrics", response_class=PlainTextResponse, responses=refusals(401, 403), openapi_extra=KEYED)(
        service.read_metrics
    )
    app.get("/", include_in_schema=False)(_playground)
    app.mount("/playground", StaticFiles(directory=_PLAYGROUND))
    app.openapi = cache(partial(describe, app))  # type: ignore[method-assign]
    return Front(app, access, service.metrics, {"/", "/docs", "/openapi.json", *app.openapi()["paths"]})
