"""What a side made of a request's images, in a form small enough to record."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from adjudge.engines.base import Engine
from adjudge.errors import ModelError
from adjudge.gate.record import Number, Seen
from adjudge.images.processor import Picture

SKETCH_ROWS, SKETCH_WIDTH = 64, 4


def sketch(rows: NDArray[np.float32]) -> list[list[Number]]:
    """Evenly spaced rows, each reduced to the sums of row[i] * cos(k * i * i) for k = 1 to 4.

    The factors are as good as random, so the sketches of two arrays lie about as far apart, relatively, as the arrays.
    """
    picked = rows[:: -(-len(rows) // SKETCH_ROWS)].astype(np.float64)
    sums = picked @ np.cos(np.outer(np.arange(rows.shape[1]) ** 2, np.arange(1, SKETCH_WIDTH + 1)))
    return np.where(np.isfinite(sums), sums.round(6), None).tolist()  # type: ignore[call-overload]


def seen(picture: Picture, engine: Engine | None) -> Seen:
    """Without an engine, only the size."""
    side = picture.processor.token_side
    result = Seen(width=side * picture.columns, height=side * picture.rows)
    with suppress(ModelError):  # the engine does not show them
        if engine is not None:
            result.patches, result.rows = map(sketch, engine.see(picture))
    return result


def distance(expected: list[list[Number]], actual: list[list[Number]]) -> float:
    """Relative to the length of `expected`. Infinite if the shapes differ or a value is missing."""
    if list(map(len, expected)) != list(map(len, actual)):
        return np.inf
    ours, theirs = (np.array([value for row in side for value in row], np.float64) for side in (expected, actual))
    apart = float(np.linalg.norm(theirs - ours) / max(float(np.linalg.norm(ours)), 1e-12))
    return apart if np.isfinite(apart) else np.inf
