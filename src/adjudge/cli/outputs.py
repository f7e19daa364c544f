"""Checking where a command will write, before its slow work."""

import os
from collections.abc import Iterable
from pathlib import Path

from adjudge.errors import RequestError


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[str | Path | None]) -> None:
    """Refuse a path that cannot be written, and one that would replace an input or another output."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, outputs):
        if path.exists() and not path.is_file():
            raise RequestError(f"cannot write {path}: it is a folder or a device")
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise RequestError(f"cannot write {path}: {path.parent} is not a folder that you can write to")
        if os.path.realpath(path) in taken:
            raise RequestError(f"cannot write {path}: this command already reads or writes that file")
        taken.add(os.path.realpath(path))
