"""A piece of the prefix tree as plain arrays: all that a kernel knows about the tree."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

PAGE = 64  # slots per page of keys and values

Indices = NDArray[np.int64]


@dataclass(eq=False)
class Block:
    """Rows are tokens, packed without padding.

    A *run* is consecutive rows that each follow the one before: (first row, rows, position of the first, offset of
    its path in `paths`). A path lists the slots of positions 0, 1, ... up to the run's last token.

    A *segment* is a run cut wherever recurrent state forks or is kept: (first row, end row, earlier segment or -1,
    snapshot to start from if it continues no earlier segment, snapshot to save at its end or 0).
    """

    slots: Indices  # [rows], where each row's key and value go
    cos: Tensor  # [rows, rotary pairs]
    sin: Tensor
    runs: Indices
    paths: Indices
    segments: Indices
    reads: Indices  # one run of a single row for each row whose output is read
    derived: dict[Any, Any] = field(default_factory=dict)  # what kernels work out once for all layers

    def windows(self, taps: int) -> Indices:
        """[rows, taps]: the inputs of each row's convolution, oldest first and ending with the row itself.

        An entry below zero, `~(snapshot * (taps - 1) + j)`, is row j of that snapshot's history.
        """
        if ("windows", taps) not in self.derived:
            windows = np.empty((len(self.slots), taps), np.int64)
            for start, stop, parent, resume, _ in self.segments.tolist():
                before = windows[self.segments[parent, 1] - 1, 1:]
                if parent < 0:
                    before = ~(resume * (taps - 1) + np.arange(taps - 1))
                sequence = np.concatenate([before, np.arange(start, stop)])
                windows[start:stop] = sequence[np.arange(stop - start)[:, None] + np.arange(taps)]
            self.derived["windows", taps] = windows
        return self.derived["windows", taps]
