"""A lock that a busy thread cannot keep to itself."""

import threading


class FairLock:
    """Reentrant. With Python's own locks, a thread that releases one and takes it again at once usually wins."""

    def __init__(self) -> None:
        self._lock, self._turnstile = threading.RLock(), threading.Lock()
        self._held = threading.local()

    def __enter__(self) -> None:
        if depth := getattr(self._held, "depth", 0):
            self._lock.acquire()
        else:
            with self._turnstile:  # whoever is already waiting holds this, and so goes first
                self._lock.acquire()
        self._held.depth = depth + 1

    def __exit__(self, *_: object) -> None:
        self._held.depth -= 1
        self._lock.release()
