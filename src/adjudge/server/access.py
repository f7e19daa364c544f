"""Who may call: the API key, the Host header, and other sites' pages."""

import ipaddress
import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from adjudge.errors import AdjudgeError
from adjudge.server.refusals import Refusal

_KEYED_PATHS = ("/v1/", "/metrics")


def host_name(authority: str) -> str:
    """The name or address in `host[:port]`, in lower case. Empty if it is malformed."""
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Access:
    """`hosts` are the names allowed in Host besides localhost and the server's own address. None allows any."""

    key: str | None = field(default=None, repr=False)
    hosts: Collection[str] | None = ()

    def __post_init__(self) -> None:
        if self.key is not None and not re.fullmatch("[!-~]+", self.key):
            raise AdjudgeError("the API key must be printable ASCII without spaces, and not empty")

    def check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        self._check_host(host_name(headers.get("host", "")), scope["server"][0])
        if scope["method"] == "POST" and _is_cross_origin(headers):
            raise Refusal(403, "pages of other origins may not call this server")
        if scope["path"].startswith(_KEYED_PATHS):
            self._check_key(headers.get("authorization", ""))

    def _check_host(self, host: str, own_address: str) -> None:
        """A web page can point its own name at this machine (DNS rebinding), but that name then shows here."""
        if not (self.hosts is None or host in ("localhost", own_address, *self.hosts) or is_loopback(host)):
            raise Refusal(403, f"the Host {host!r} is not allowed; the server's --allow-host option adds names")

    def _check_key(self, authorization: str) -> None:
        if self.key is None:
            return
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise Refusal(401, "this server needs an API key, sent as 'Authorization: Bearer KEY'")
        if not secrets.compare_digest(token.strip().encode(), self.key.encode()):
            raise Refusal(401, "the API key is wrong")


def _is_cross_origin(headers: Headers) -> bool:
    """Without CORS a foreign page cannot read an answer, but it could still post a form and use up the machine."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
