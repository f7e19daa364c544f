"""A GGUF as one file of unfused tensors, the only form that transformers reads. No weight is changed."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import gguf

from adjudge.models import ARCHITECTURES, read_config
from adjudge.weights.gguf.checkpoint import GgufCheckpoint
from adjudge.weights.gguf.tensors import GgufWeights


@contextmanager
def unfused(checkpoint: GgufCheckpoint) -> Iterator[GgufCheckpoint]:
    """The checkpoint itself if it has that form, and otherwise a temporary copy."""
    pieces = {}
    if checkpoint.config["model_type"] in ARCHITECTURES:
        pieces = GgufWeights(checkpoint, read_config(checkpoint.name, checkpoint.config)).fused
    if not pieces and len(checkpoint.weight_files()) == 1:
        yield checkpoint
        return
    metadata = checkpoint.container.metadata
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(Path(folder, "model.gguf"), metadata["general.architecture"])
        for key, value in metadata.items():
            if value != [] and not key.startswith(("GGUF.", "split.", "general.architecture", "general.alignment")):
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for stored, (_, tensor) in checkpoint.container.tensors.items():
            for name, rows in pieces.get(stored, {stored: range(len(tensor.data))}).items():
                writer.add_tensor(name, tensor.data[rows.start : rows.stop], raw_dtype=tensor.tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        yield GgufCheckpoint(checkpoint.name, Path(folder), gguf_file="model.gguf")
