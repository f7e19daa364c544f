"""The output formats."""

import csv
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from adjudge.batch.columns import Columns
from adjudge.errors import AdjudgeError
from adjudge.tables import Table, cell_text
from adjudge.tables.table import as_json

Records = Iterator[dict[str, Any]]
Writer = Callable[[Path, Table, Columns, Records], None]

_FORMULA = re.compile(r"[\t\r]|[\s\0\ufeff]*[-=+@－＝＋＠]")
_NUMBER = re.compile(r"[-+]?[0-9][0-9.,]*([eE][-+]?[0-9]+)?")


def inert(cell: Any) -> str | float:
    """A cell that no spreadsheet will run: text that could start a formula gets an apostrophe before it."""
    if type(cell) in (int, float) and cell == cell:
        return cell
    text = cell_text(cell)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def write_delimited(separator: str, path: Path, table: Table, columns: Columns, records: Records) -> None:
    # Excel needs the byte-order mark to read UTF-8. Some other programs stumble over it.
    with path.open("w", encoding="utf-8" if table.plain_utf8 else "utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(inert, [*columns.given, *columns.added]))
        writer.writerows(map(inert, record.values()) for record in records)


def write_lines(path: Path, _table: Table, _columns: Columns, records: Records) -> None:
    with path.open("wb") as file:
        file.writelines(as_json(record) + b"\n" for record in records)


def writer_for(output: Path) -> Writer:
    match output.suffix.lower():
        case ".csv":
            return partial(write_delimited, ",")
        case ".tsv":
            return partial(write_delimited, "\t")
        case ".jsonl" | ".ndjson":
            return write_lines
        case ".parquet":
            from adjudge.batch.parquet import write_parquet

            return write_parquet
    raise AdjudgeError(f"cannot write {output}: the output's name must end in .csv, .tsv, .parquet or .jsonl")
