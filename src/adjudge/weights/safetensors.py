"""The tensors of a safetensors checkpoint, sharded or not."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from adjudge.checkpoint import Checkpoint
from adjudge.errors import ModelError
from adjudge.weights.base import Weights

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}

_PREFIXES = ("model.language_model.", "model.")
_NOT_TEXT = ("model.visual.", "visual.", "mtp.", "model.mtp.")  # the vision tower and multi-token prediction


class SafetensorsWeights(Weights):
    """The text model's tensors, named without the prefix of either file layout."""

    def __init__(self, checkpoint: Checkpoint, files: Sequence[str] = (), part: tuple[str, ...] = ()) -> None:
        """With `files`, their tensors instead. With `part`, only those under these prefixes, which are dropped."""
        self.name = checkpoint.name
        self._places: dict[str, tuple[Path, str]] = {}
        self._headers: dict[str, tuple[str, tuple[int, ...]]] = {}
        for path in checkpoint.fetch(files) if files else checkpoint.weight_files():
            with self._open(path) as file:
                for full in file.keys():  # noqa: SIM118
                    wanted = full.startswith(part) if part else not full.startswith(_NOT_TEXT)
                    if wanted and not full.endswith("rotary_emb.inv_freq"):
                        short = next((full.removeprefix(p) for p in part or _PREFIXES if full.startswith(p)), full)
                        self._places[short] = path, full
                        header = file.get_slice(full)
                        self._headers[short] = header.get_dtype(), tuple(header.get_shape())

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def header(self, name: str) -> tuple[torch.dtype, tuple[int, ...]] | None:
        if name not in self._headers:
            return None
        dtype, shape = self._headers[name]
        if dtype not in DTYPES:
            raise ModelError(f"{self.name} stores {name} as {dtype}; such quantised checkpoints are not supported")
        return DTYPES[dtype], shape

    def __getitem__(self, name: str) -> Any:
        """A view of the file. Each has a mapping of its own, so dropping it takes its pages out of this process."""
        path, full = self._places[name]
        with self._open(path) as file:
            return file.get_tensor(full)

    @contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        try:
            with safe_open(path, framework="pt") as file:
                yield file
        except (SafetensorError, OSError, RuntimeError) as error:
            raise ModelError(f"cannot read {path.name} of {self.name}: {error}") from error
