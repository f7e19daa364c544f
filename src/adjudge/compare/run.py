"""A comparison from end to end: get both sides' logits, then go through them position by position."""

import hashlib
import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from adjudge.compare.figures import layer_figures, position_figures
from adjudge.compare.files import ENDINGS, RAW, Logits, read_logits, save_logits
from adjudge.compare.models import Run, run_model
from adjudge.compare.results import Comparison, Layer
from adjudge.engines import as_reference
from adjudge.errors import AdjudgeWarning, RequestError
from adjudge.loading import find_checkpoint
from adjudge.settings import Settings
from adjudge.tokenizer import Tokenizer

MAX_KL = 1e-3
# Between two float32 runs, and where either rounds to 16 bits or fewer.
MAX_FLOAT32_LAYER_ERROR, MAX_LAYER_ERROR = 1e-3, 0.05

File = str | os.PathLike[str]


def _is_logits_file(name: str) -> bool:
    path = Path(name)
    return path.suffix.lower() in ENDINGS or (path.is_file() and path.suffix.lower() != ".gguf")


def _token_ids(text: str | None, tokens: Sequence[int] | None, models: list[str]) -> list[int] | None:
    if text is not None and tokens is not None:
        raise RequestError("give --text or --tokens, not both")
    if text is not None:
        if not models:
            raise RequestError("--text needs a model's tokenizer, and both sides are files; give --tokens")
        tokens = Tokenizer.of(find_checkpoint(models[0])).encode(text).tolist()
    if tokens is None:
        if models:
            raise RequestError(f"{models[0]} is no logits file; to run it as a model, give --text or --tokens")
        return None
    if not len(tokens):
        raise RequestError("the input has no tokens")
    if not all(0 <= token < 2**31 for token in tokens):
        raise RequestError("a token id is out of range")
    return [int(token) for token in tokens]


def _layers(oracle: Run, runtime: Run, limit: float) -> list[Layer]:
    if [state.shape for state in oracle.hidden] != [state.shape for state in runtime.hidden]:
        message = "the two models' layers differ in number or width, so hidden states are not compared"
        warnings.warn(message, AdjudgeWarning, stacklevel=3)
        return []
    both = zip(oracle.hidden, runtime.hidden, strict=True)
    return [layer_figures(layer, ours, theirs, limit) for layer, (ours, theirs) in enumerate(both, -1)]


def _compare(oracle: Logits, runtime: Logits, tokens: list[int] | None, max_kl: float) -> Comparison:
    if oracle.shape != runtime.shape:
        ours, theirs = ("{:,} positions of {:,} logits".format(*side.shape) for side in (oracle, runtime))
        raise RequestError(f"the shapes differ: the oracle has {ours}, and the runtime {theirs}")
    hashes, positions, squares = (hashlib.sha256(), hashlib.sha256()), [], []
    for position, rows in enumerate(zip(oracle, runtime, strict=True)):
        for digest, row in zip(hashes, rows, strict=True):
            digest.update(row.astype(RAW, copy=False).data)
        figures, square = position_figures(position, tokens[position] if tokens else None, *rows)
        positions.append(figures)
        squares.append(square)
    finite = all(map(math.isfinite, squares))
    return Comparison(
        tokens=tokens,
        vocab_size=oracle.shape[1],
        oracle_logits_sha256=hashes[0].hexdigest(),
        runtime_logits_sha256=hashes[1].hexdigest(),
        oracle_precision=oracle.precision,
        runtime_precision=runtime.precision,
        oracle_cache_mode=None,
        max_abs_logit_difference=max(one.max_abs_logit_difference or 0.0 for one in positions) if finite else None,
        rmse=math.sqrt(fmean(squares)) if finite else None,
        max_kl=max_kl,
        first_divergent_position=next((one.position for one in positions if one.kl > max_kl), None),
        first_argmax_disagreement=next((one.position for one in positions if not one.argmax_agrees), None),
        positions=positions,
    )


def run_compare(
    oracle: File,
    runtime: File,
    *,
    text: str | None = None,
    tokens: Sequence[int] | None = None,
    vocab_size: int | None = None,
    tensor: str | None = None,
    oracle_cache: str = "f32",
    save_oracle: File | None = None,
    save_runtime: File | None = None,
    max_kl: float | None = None,
    max_layer_error: float | None = None,
    **options: Any,
) -> Comparison:
    """Each side is a logits file or a model. `precision` and `device`, among the options, are the runtime's alone."""
    settings, names = Settings(**options), [os.fspath(oracle), os.fspath(runtime)]
    if not all(limit is None or 0 <= limit < math.inf for limit in (max_kl, max_layer_error)):
        raise RequestError("a limit must be a number of at least 0")
    files = {name: read_logits(Path(name), vocab_size, tensor) for name in names if _is_logits_file(name)}
    if oracle_cache not in ("f32", "f16") or (oracle_cache == "f16" and names[0] in files):
        raise RequestError("--oracle-cache is f32 or, if the oracle is a model, f16")
    models = [name for name in names if name not in files]
    for name in models:
        find_checkpoint(name)  # a misspelt runtime is refused before the oracle runs
    ids = _token_ids(text, tokens, models)
    for name, logits in files.items():
        if ids and logits.shape[0] != len(ids):
            raise RequestError(f"the shapes differ: {name} has {logits.shape[0]:,} positions, the input {len(ids):,}")

    def side(name: str, model: str, settings: Settings, half_cache: bool, path: File | None) -> Run:
        run = Run(files[name]) if name in files else run_model(model, np.array(ids, np.int32), settings, half_cache)
        if path is not None:
            save_logits(run.logits, Path(path))
        return run

    exact = replace(settings, precision="float32", device="auto")
    expected = side(names[0], as_reference(names[0]), exact, oracle_cache == "f16", save_oracle)
    actual = side(names[1], names[1], settings, False, save_runtime)
    result = _compare(expected.logits, actual.logits, ids, MAX_KL if max_kl is None else max_kl)
    result.oracle_cache_mode = None if names[0] in files else oracle_cache
    if expected.hidden and actual.hidden:
        usual = MAX_FLOAT32_LAYER_ERROR if expected.float32 and actual.float32 else MAX_LAYER_ERROR
        result.max_layer_error = usual if max_layer_error is None else max_layer_error
        result.layers = _layers(expected, actual, result.max_layer_error)
        result.first_divergent_layer = next((one.layer for one in result.layers if one.diverges), None)
    return result
