"""From the bytes of an HTTP body to a `Request`: bounded reading, decompression, multipart and JSON."""

import asyncio
import gzip
import io
import sys
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, FormParser, parse_options_header
from starlette.requests import Request as HttpRequest

from adjudge.errors import RequestError, TooLongError
from adjudge.schema import Request, as_request, parse_json
from adjudge.server import limits
from adjudge.server.refusals import Refusal

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

T = TypeVar("T")

_INLINE_BYTES = 32 * 2**10  # larger bodies are handled off the event loop, which must keep answering /health
_WORKERS = ThreadPoolExecutor(2, "adjudge-bodies")
_OPENERS: dict[str, Callable[..., io.BufferedIOBase]] = {
    "gzip": gzip.open,
    "x-gzip": gzip.open,
    "zstd": partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 27}),
}


async def read_request(http: HttpRequest, charge: limits.Charge) -> Request:
    """A body is JSON unless it says that it is multipart, so that `curl -d` works without a header."""
    encoding = ", ".join(http.headers.getlist("content-encoding")).lower() or "identity"
    if encoding != "identity" and encoding not in _OPENERS:
        raise Refusal(415, f"Content-Encoding must be zstd or gzip, applied once, not {encoding!r}")
    body = await _receive(http, charge)
    if encoding in _OPENERS:
        body = await _in_worker(_inflate, body, encoding)
        charge(len(body))
    content_type = http.headers.get("content-type", "")
    return _parse(body, content_type) if len(body) <= _INLINE_BYTES else await _in_worker(_parse, body, content_type)


async def _in_worker(function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(_WORKERS, function, *arguments)


def _check_size(size: int, what: str = "the body") -> None:
    if size > limits.MAX_BODY_BYTES:
        raise Refusal(413, f"{what} is over the limit of {limits.MAX_BODY_BYTES:,} bytes")


async def _receive(http: HttpRequest, charge: limits.Charge) -> bytes:
    _check_size(int(http.headers.get("content-length", 0)))
    body, chunks = io.BytesIO(), http.stream()
    try:
        while True:
            async with asyncio.timeout(limits.UPLOAD_PAUSE_SECONDS):
                chunk = await anext(chunks, None)
            if chunk is None:
                return body.getvalue()
            _check_size(body.tell() + len(chunk))
            charge(body.write(chunk))
    except TimeoutError:
        raise Refusal(408, f"no more of the body arrived for {limits.UPLOAD_PAUSE_SECONDS:g} seconds") from None


def _inflate(body: bytes, encoding: str) -> bytes:
    """Stops one byte past the limit, however much more there is."""
    try:
        with _OPENERS[encoding](io.BytesIO(body)) as stream:
            inflated = stream.read(limits.MAX_BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        raise RequestError(f"the body is not valid {encoding}: {error}") from None
    _check_size(len(inflated), "the decompressed body")
    return inflated


def _parse(body: bytes, content_type: str) -> Request:
    media_type, parameters = parse_options_header(content_type)
    parts: dict[str, bytes] = {}
    if media_type.lower() == b"multipart/form-data":
        parts = _split(body, parameters.get(b"boundary"))
        if "request" not in parts:
            raise RequestError("the multipart body has no part named 'request'")
        body = parts.pop("request")
    if (count := sum(map(body.count, (b",", b"[", b"{")))) > limits.MAX_SEPARATORS:
        raise TooLongError(f"the request has {count:,} commas and brackets; the limit is {limits.MAX_SEPARATORS:,}")
    request = as_request(parse_json(body))
    if len(body) > limits.MAX_TEXT_CHARACTERS:
        size = len(request.model_dump_json(include={"state", "questions"}))
        if size > limits.MAX_TEXT_CHARACTERS:
            raise TooLongError(f"the text has {size:,} characters; the limit is {limits.MAX_TEXT_CHARACTERS:,}")
    _attach(request.assets or {}, parts)
    return request


def _split(body: bytes, boundary: bytes | None) -> dict[str, bytes]:
    """The parts by name. Nothing is spooled to disk."""
    parts: dict[str, bytes] = {}
    ended = []

    def keep(part: Field | File) -> None:
        name = (part.field_name or b"").decode(errors="replace")
        if name in parts:
            raise RequestError(f"the part {name!r} is repeated")
        if len(parts) == limits.MAX_PARTS:
            raise Refusal(413, f"the body is over the limit of {limits.MAX_PARTS} parts")
        if isinstance(part, File):
            part.file_object.seek(0)
            parts[name] = part.file_object.read()
        else:
            parts[name] = part.value or b""

    config = {"MAX_MEMORY_FILE_SIZE": limits.MAX_BODY_BYTES}
    try:
        FormParser("multipart/form-data", keep, keep, lambda: ended.append(True), boundary, config=config).write(body)
    except FormParserError as error:
        raise RequestError(f"the body is not valid multipart: {error}") from None
    if not ended:
        raise RequestError("the body is not valid multipart: it has no closing boundary")
    return parts


def _attach(assets: dict[str, Any], parts: dict[str, bytes]) -> None:
    """Replace each asset's `part` by that part's bytes, as `data`. Every part belongs to exactly one asset."""
    for placeholder, asset in assets.items():
        if isinstance(asset, dict) and (name := asset.get("part")) is not None:
            if not isinstance(name, str) or name not in parts:
                raise RequestError(f"assets.{placeholder}: the part {name!r} is missing, or belongs to another asset")
            assets[placeholder] = {"type": asset.get("type"), "data": parts.pop(name)}
    if parts:
        raise RequestError(f"no asset refers to the part {next(iter(parts))!r}")
