"""Opening a text file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from adjudge.tables.table import TableError

NAME_IT = "name its encoding, such as --encoding windows-1252 for a file from Excel on Western Windows"


@contextmanager
def open_text(path: Path, encoding: str | None = None, advice: str = NAME_IT) -> Iterator[TextIO]:
    """Unicode shows its encoding. Code pages look alike and a wrong guess changes the text, so they must be named."""
    try:
        with path.open("rb") as raw:
            shown = json.detect_encoding(raw.read(4))
        encoding = encoding if encoding and shown == "utf-8" else shown  # a byte-order mark has the last word
        try:
            file = path.open(encoding=encoding, newline="")
        except LookupError:
            raise TableError(f"{encoding!r} is not a known text encoding") from None
        with file:
            yield file
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 10]
        raise TableError(f"{path} is not {encoding} text, near {str(near)[1:]}; {advice}") from error
    except UnicodeError as error:
        raise TableError(f"{path} is not {encoding} text ({error}); {advice}") from error
    except OSError as error:
        raise TableError(f"cannot read {path}: {error.strerror or error}") from error
