"""Parquet output."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from adjudge.batch.columns import Columns
from adjudge.errors import needs_extra
from adjudge.tables import Table, cell_text

with needs_extra("tables"):
    import pyarrow as pa
    import pyarrow.parquet as pq

BATCH_ROWS = 256
GROUP_BYTES = 2**21

_TYPES = {str: pa.string(), float: pa.float64(), bool: pa.bool_(), bytes: pa.binary()}


def _field(table: Table, column: str) -> Any:
    """The source's own type if it has one, else one that holds every cell exactly, which may have to be text."""
    if table.schema is not None:
        return table.schema.field(column).with_nullable(True)
    types = table.types[column]
    if int in types and types <= {int, float}:
        kind, limit = (pa.int64(), 2**63) if types == {int} else (pa.float64(), 2**53)
        return pa.field(column, kind if table.largest[column] < limit else pa.string())
    return pa.field(column, _TYPES.get(next(iter(types)), pa.string()) if len(types) == 1 else pa.string())


def write_parquet(path: Path, table: Table, columns: Columns, records: Iterator[dict[str, Any]]) -> None:
    fields = [_field(table, column) for column in columns.given]
    schema = pa.schema(fields + [pa.field(column, _TYPES[kind]) for column, kind in columns.added.items()])

    def array(field: Any, cells: list[Any]) -> Any:
        if field.type == pa.string():
            cells = [None if cell is None else cell_text(cell) for cell in cells]
        return pa.array(cells, field.type)

    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        group: list[Any] = []
        while batch := list(islice(records, BATCH_ROWS)):
            group.append(pa.record_batch([array(f, [record[f.name] for record in batch]) for f in schema], schema))
            if sum(part.nbytes for part in group) >= GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group.clear()
        if group:
            writer.write_table(pa.Table.from_batches(group))
