"""The figures of one position and of one layer, in float64."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adjudge.compare.results import Layer, Position

TOP = 10

Floats = NDArray[np.floating[Any]]


def _top(row: Floats) -> list[int]:
    """Highest first. Equal logits go by token id, and NaN goes last."""
    if np.isnan(row.max()):
        row = np.where(np.isnan(row), -np.inf, row)
    count = min(TOP, len(row))
    # The tenth highest of a sample is a floor for the top ten, and leaves few logits to sort.
    sample = row[:: max(1, len(row) // 4096)]
    above = np.flatnonzero(row >= np.partition(sample, -count)[-count])
    return above[np.argsort(-row[above], kind="stable")[:count]].tolist()


def position_figures(position: int, token: int | None, oracle: Floats, runtime: Floats) -> tuple[Position, float]:
    """Also returns the mean squared difference, which is NaN if a logit is not finite."""
    ours, theirs = _top(oracle), _top(runtime)
    result = Position(
        position=position,
        input_token=token,
        oracle_argmax=ours[0],
        runtime_argmax=theirs[0],
        argmax_agrees=ours[0] == theirs[0],
        oracle_top10=ours,
        runtime_top10=theirs,
        top10_overlap=len(set(ours) & set(theirs)),
    )
    if not (np.isfinite(oracle).all() and np.isfinite(runtime).all()):
        kept = ~(np.isneginf(oracle) & np.isneginf(runtime))  # tokens that both sides rule out are no difference
        oracle, runtime = oracle[kept], runtime[kept]
        if not (kept.any() and np.isfinite(oracle).all() and np.isfinite(runtime).all()):
            return result, math.nan

    a, b = oracle.astype(np.float64), runtime.astype(np.float64)
    apart = a - b
    result.max_abs_logit_difference = float(max(apart.max(), -apart.min()))

    a -= a.mean()
    b -= b.mean()
    if norms := math.sqrt((a @ a) * (b @ b)):
        result.centered_cosine = max(-1.0, min(1.0, float(a @ b) / norms))

    # With weights w = exp(z - max z) and their sum s, KL(a || b) = w_a . (z_a - z_b) / s_a - log(s_a / s_b).
    a -= a.max()
    b -= b.max()
    shifted = a - b
    sums = np.exp(a, out=a).sum(), np.exp(b, out=b).sum()
    ratio = math.log(sums[0] / sums[1])
    result.kl_oracle_to_runtime = max(0.0, float(a @ shifted / sums[0] - ratio))
    result.kl_runtime_to_oracle = max(0.0, float(ratio - b @ shifted / sums[1]))
    return result, float(apart @ apart) / len(apart)


def layer_figures(layer: int, oracle: Floats, runtime: Floats, limit: float) -> Layer:
    """The error is the length of the difference over the length of the oracle's state."""
    with np.errstate(invalid="ignore", over="ignore"):
        lengths = np.linalg.norm(oracle.astype(np.float64), axis=1)
        errors = np.linalg.norm(np.subtract(oracle, runtime, dtype=np.float64), axis=1) / np.maximum(lengths, 1e-30)
    worst = int(errors.argmax())  # the first NaN, if there is one
    error = float(errors[worst]) if np.isfinite(errors[worst]) else None
    return Layer(layer=layer, position=worst, relative_error=error, diverges=error is None or error > limit)
