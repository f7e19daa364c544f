"""The metadata and tensors of a GGUF file, or of the files of a split one."""

import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType as ValueType

from adjudge.errors import ModelError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


def parts_of(file: str) -> list[str]:
    """All the files of a model, given any one of them."""
    if not (match := _PART.search(file)):
        return [file]
    return [_PART.sub(f"-{number:05}-of-{match[2]}", file) for number in range(1, max(1, int(match[2])) + 1)]


class _Reader(gguf.GGUFReader):
    """Keeps each array whole. The package makes objects for every element: a gigabyte for a large vocabulary."""

    def _get_field_parts(self, offset: int, raw_type: int) -> Any:
        if raw_type != ValueType.ARRAY:
            return super()._get_field_parts(offset, raw_type)
        data = self.data.data
        kind, count = struct.unpack_from("<IQ", data, offset)
        end, items = offset + 12, []
        if count > len(data):
            raise ValueError("an array is longer than the file")
        if kind == ValueType.STRING:
            for _ in range(count):
                start, end = end + 8, end + 8 + struct.unpack_from("<Q", data, end)[0]
                items.append(str(data[start:end], "utf-8"))
        else:
            numbers = np.frombuffer(data, self.gguf_scalar_to_np[kind], count, end)
            items, end = numbers.tolist(), end + numbers.nbytes
        return end - offset, [items], [0], [ValueType.ARRAY]


class Container:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, tuple[Path, gguf.ReaderTensor]] = {}
        for path in paths:
            try:
                reader = _Reader(path)
                if reader.byte_order != "I":
                    raise ValueError("it was written for the other byte order")
                for key, field in reader.fields.items():
                    whole = field.types == [ValueType.ARRAY]
                    self.metadata.setdefault(key, field.parts[-1] if whole else field.contents())
            except OSError as error:
                raise ModelError(f"cannot read {path}: {error.strerror}") from error
            except (ValueError, LookupError, ArithmeticError, struct.error) as error:
                if "GGMLQuantizationType" in str(error):
                    raise ModelError(f"{path.name} holds an unsupported tensor type: {error}") from error
                raise ModelError(f"{path.name} is truncated, or is not a GGUF file: {error}") from error
            self.tensors |= {tensor.name: (path, tensor) for tensor in reader.tensors}
        if (expected := self.metadata.get("split.count") or 1) != len(paths):
            raise ModelError(f"{paths[0].name} is one of {expected} files; keep their names (-00001-of-{expected:05})")
