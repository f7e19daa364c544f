"""Choosing, from a sample of a product's inputs, the directions that its int8 form keeps exact.

After a rotation, rounding error grows with the length of the input. Much of that length lies in a few directions:
the massive activations of a prompt's first token, and an offset that all tokens share.
"""

import numpy as np
import torch
from torch import Tensor

from adjudge.kernels.formats import EXACT_DIRECTIONS

FIRST_TOKEN_WEIGHT = 16  # every later token attends to it


def strongest_directions(inputs: Tensor) -> Tensor:
    """The basis of `Rotated` for inputs [tokens, in]. Its rows are zero where the inputs span too few directions."""
    rows = np.nan_to_num(inputs.double().numpy(), posinf=0, neginf=0)
    rows /= np.sqrt((rows**2).sum(1, keepdims=True)) + 1e-30
    rows[0] *= FIRST_TOKEN_WEIGHT**0.5
    mixes = torch.linalg.eigh(torch.from_numpy(rows) @ torch.from_numpy(rows).T).eigenvectors.flip(1).T
    basis = np.zeros((EXACT_DIRECTIONS, rows.shape[1]))
    # Rounding the mixes removes last-bit differences between thread counts; NumPy's own sums have none.
    for index, mix in enumerate(mixes[:EXACT_DIRECTIONS].bfloat16().double().numpy()):
        direction = whole = np.einsum("t,tk->k", mix, rows)
        for earlier in basis[:index]:
            direction = direction - earlier * (earlier * direction).sum()
        if (length := np.sqrt((direction**2).sum())) > 1e-6 * np.sqrt((whole**2).sum()):
            basis[index] = direction / length
    return torch.from_numpy(basis).float()
