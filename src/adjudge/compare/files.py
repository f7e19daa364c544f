"""Logits on disk. They are mapped and read a position at a time, so their size costs no memory."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from adjudge.compare.figures import Floats
from adjudge.errors import RequestError
from adjudge.files import replacing

RAW = np.dtype("<f4")
ENDINGS = (".npy", ".safetensors", ".bin", ".f32", ".raw")


@dataclass(frozen=True)
class Logits:
    """`table` is [positions, vocabulary]: an array, or a tensor, since NumPy has no bfloat16."""

    table: Any
    precision: str

    @property
    def shape(self) -> tuple[int, int]:
        return self.table.shape[0], self.table.shape[1]

    def __iter__(self) -> Iterator[Floats]:
        for position in range(len(self.table)):
            row = self.table[position]
            if not isinstance(row, np.ndarray):
                row = (row if row.element_size() == 8 else row.float()).numpy()
            yield np.ascontiguousarray(row, np.promote_types(row.dtype, np.float32))


def _npy(path: Path) -> Any:
    table = np.lib.format.open_memmap(path, mode="r")
    if table.dtype.kind != "f":
        raise ValueError(f"it holds {table.dtype}, not floating-point numbers")
    return table


def _safetensors(path: Path, tensor: str | None) -> Any:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="pt") as file:
            names = list(file.keys())
            name = tensor or (names[0] if len(names) == 1 else "logits")
            if name not in names:
                raise ValueError(f"it has no tensor {name!r}; pick one of {', '.join(names[:8])} with --tensor")
            table = file.get_tensor(name)
    except SafetensorError as error:
        raise ValueError(f"it is truncated, or no safetensors file ({error})") from error
    if not table.is_floating_point():
        raise ValueError(f"it holds {table.dtype}, not floating-point numbers")
    return table


def _raw(path: Path, vocab_size: int | None) -> Any:
    if vocab_size is None:
        raise ValueError("a raw float32 file needs --vocab-size")
    size, row = path.stat().st_size, vocab_size * RAW.itemsize
    if not size or size % row:
        raise ValueError(f"its {size:,} bytes are no whole number of rows of {vocab_size:,} float32; is it truncated?")
    return np.memmap(path, RAW, "r", shape=(size // row, vocab_size))


def read_logits(path: Path, vocab_size: int | None = None, tensor: str | None = None) -> Logits:
    """By the name's ending: .npy, .safetensors, and otherwise raw little-endian float32."""
    try:
        match path.suffix.lower():
            case ".npy":
                try:
                    table = _npy(path)
                except (ValueError, EOFError) as error:
                    raise ValueError(f"it is truncated, or no .npy file of logits ({error})") from error
            case ".safetensors":
                table = _safetensors(path, tensor)
            case _:
                table = _raw(path, vocab_size)
    except (OSError, ValueError) as error:
        raise RequestError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    shape = tuple(table.shape)
    if not shape or not math.prod(shape) or math.prod(shape[:-2]) != 1:
        raise RequestError(f"{path} has the shape {list(shape)}, not [positions, vocabulary]")
    if vocab_size not in (None, shape[-1]):
        raise RequestError(f"{path} has {shape[-1]:,} logits for each position, and --vocab-size is {vocab_size:,}")
    return Logits(table.reshape(-1, shape[-1]), f"{str(table.dtype).removeprefix('torch.')} file")


def write_raw(pieces: Iterable[Floats], file: Any) -> None:
    for piece in pieces:
        file.write(np.ascontiguousarray(piece, RAW).data)


def save_logits(logits: Logits, path: Path) -> None:
    """As float32, in the format that `read_logits` expects of the name. The libraries would hold it all in memory."""
    with replacing(path) as temporary, temporary.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": logits.shape})
        elif path.suffix.lower() == ".safetensors":
            entry = {"dtype": "F32", "shape": logits.shape, "data_offsets": [0, math.prod(logits.shape) * RAW.itemsize]}
            header = json.dumps({"logits": entry}).encode()
            header += b" " * (-len(header) % 8)
            file.write(len(header).to_bytes(8, "little") + header)
        write_raw(logits, file)
