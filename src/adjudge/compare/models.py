"""A model as one side of a comparison. Its results go to temporary files, and the model is dropped."""

import gc
import tempfile
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from adjudge.checkpoint import QUANTISATION_KEY
from adjudge.compare.figures import Floats
from adjudge.compare.files import RAW, Logits, write_raw
from adjudge.engines import open_engine, split_model
from adjudge.errors import AdjudgeError, TooLongError
from adjudge.loading import find_checkpoint
from adjudge.prompts import Ids
from adjudge.settings import Settings


class Run(NamedTuple):
    logits: Logits
    hidden: list[Floats] = []  # noqa: RUF012
    float32: bool = False  # whether a model ran, and all its arithmetic was float32


def _spool(pieces: Iterable[Floats], positions: int) -> Floats:
    """The file has no name, and lasts as long as its mapping."""
    try:
        with tempfile.TemporaryFile() as file:
            write_raw(pieces, file)
            file.flush()
            return np.memmap(file, RAW, "r").reshape(positions, -1)
    except OSError as error:
        raise AdjudgeError(f"cannot write to {tempfile.gettempdir()}: {error.strerror}; set TMPDIR") from error


def _trace(model: str, ids: Ids, settings: Settings, half_cache: bool) -> Run:
    checkpoint = find_checkpoint(model)
    engine = open_engine(split_model(model)[0], checkpoint, settings)
    if engine.context is not None and len(ids) > engine.context:
        raise TooLongError(f"the input has {len(ids):,} tokens; the limit of {model} is {engine.context:,}")
    trace = engine.trace(ids, half_cache)
    hidden = [_spool([state], len(ids)) for state in trace.hidden]
    logits = Logits(_spool(trace.logits, len(ids)), f"{engine.precision}, {engine.name} engine")
    rounded = half_cache or checkpoint.gguf_file or QUANTISATION_KEY in checkpoint.config
    return Run(logits, hidden, engine.precision == "float32" and not rounded)


def run_model(model: str, ids: Ids, settings: Settings, half_cache: bool = False) -> Run:
    run = _trace(model, ids, settings, half_cache)
    gc.collect()  # the weights must be gone before the other side loads
    return run
