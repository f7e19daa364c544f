"""The vision tower's rows, by image: those that prompts in flight hold, and a cache of earlier ones."""

from collections import Counter, OrderedDict
from collections.abc import Generator, Iterable

from torch import Tensor

from adjudge.images.processor import Picture
from adjudge.models.vision import Tower


class Gallery:
    """Images are named by their digest. `budget` bounds the bytes of the rows that no prompt holds."""

    def __init__(self, budget: int) -> None:
        self.rows: OrderedDict[bytes, Tensor] = OrderedDict()  # least recently used first
        self.used_bytes = 0
        self._budget = budget
        self._holders: Counter[bytes] = Counter()
        self._pictures: dict[bytes, Picture] = {}
        self._begun: dict[bytes, Generator[None, None, Tensor]] = {}

    def hold(self, pictures: Iterable[Picture]) -> None:
        for picture in pictures:
            self._holders[picture.digest] += 1
            self._pictures[picture.digest] = picture

    def release(self, pictures: Iterable[Picture]) -> None:
        for digest in (picture.digest for picture in pictures):
            self._holders[digest] -= 1
            if not self._holders[digest]:
                del self._holders[digest], self._pictures[digest]
                self._begun.pop(digest, None)
                if digest in self.rows:
                    self.rows.move_to_end(digest)

    def advance(self, digest: bytes, tower: Tower) -> bool:
        """Do the next piece of a held image's encoding, and tell whether that was the last."""
        if digest not in self._begun:
            self._begun[digest] = tower.encode(self._pictures[digest])
        try:
            next(self._begun[digest])
        except StopIteration as finished:
            del self._begun[digest]
            self.rows[digest] = finished.value
            self.used_bytes += finished.value.nbytes
        return digest in self.rows

    def trim(self) -> None:
        if self.used_bytes > self._budget:
            for digest in [digest for digest in self.rows if digest not in self._holders]:
                if self.used_bytes > self._budget:
                    self.used_bytes -= self.rows.pop(digest).nbytes
