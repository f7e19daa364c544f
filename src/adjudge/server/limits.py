"""What one request, and all requests together, may take. The limits of the wire types are in `adjudge.schema`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from adjudge.server.refusals import Refusal

MAX_BODY_BYTES = 32 * 2**20  # before and after decompression
MAX_REQUEST_TOKENS = 262_144  # the state, once, and all questions
# Two cheap signs of a request far over MAX_REQUEST_TOKENS, which would be slow even to parse or to tokenise.
MAX_SEPARATORS = 2 * MAX_REQUEST_TOKENS
MAX_TEXT_CHARACTERS = 16 * MAX_REQUEST_TOKENS
MAX_PARTS = 256
MAX_QUEUED_BYTES = 8 * MAX_BODY_BYTES
UPLOAD_PAUSE_SECONDS = 30.0

Charge = Callable[[int], None]


class Room:
    """Counts the requests between arrival and answer, and the bytes of their bodies. For the event loop's thread."""

    def __init__(self, places: int) -> None:
        self.places = places
        self.requests = 0
        self._bytes = 0

    @contextmanager
    def place(self) -> Iterator[Charge]:
        """Hold a place. The function that it gives accounts for the body's bytes, as they arrive or inflate."""
        if self.requests >= self.places:
            raise Refusal(429, f"the queue is full; its limit is {self.places:,} requests")
        held = 0

        def charge(size: int) -> None:
            nonlocal held
            if self._bytes + size > MAX_QUEUED_BYTES:
                raise Refusal(429, f"the queue is full; its limit is {MAX_QUEUED_BYTES:,} bytes of bodies")
            held += size
            self._bytes += size

        self.requests += 1
        try:
            yield charge
        finally:
            self.requests -= 1
            self._bytes -= held
