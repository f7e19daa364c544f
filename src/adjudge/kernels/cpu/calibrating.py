"""Kernels that turn a model into int8 while a sample prompt passes through it."""

from collections.abc import Sequence

from torch import Tensor

from adjudge.kernels.base import Norm
from adjudge.kernels.calibration import strongest_directions
from adjudge.kernels.cpu.kernels import CpuKernels
from adjudge.kernels.cpu.packing import PackedMatrix
from adjudge.kernels.formats import Rotated, Weight, dense
from adjudge.kernels.plain import rms_norm


class CalibratingKernels(CpuKernels):
    """A matrix waits for the first rows that it multiplies, and is quantised to suit them.

    So each layer is calibrated on the output of the quantised layers before it, and no 16-bit copy is ever made.
    """

    def __init__(self, threads: int) -> None:
        super().__init__("int8", threads)

    def pack(self, parts: Sequence[Weight], bias: Tensor | None, *, normed: bool, gated: bool = False) -> PackedMatrix:
        matrix = self._packer.blank([part.shape[0] for part in parts], bias, gated)
        matrix.parts = parts
        return matrix

    def project(self, x: Tensor, norm: Norm, matrix: PackedMatrix) -> Tensor:
        if matrix.basis is None:
            self.settle(matrix, rms_norm(x.double(), norm))
        return super().project(x, norm, matrix)

    def accumulate(self, x: Tensor, rows: Tensor, matrix: PackedMatrix) -> Tensor:
        if matrix.basis is None:
            self.settle(matrix, rows)
        return super().accumulate(x, rows, matrix)

    def settle(self, matrix: PackedMatrix, inputs: Tensor) -> list[Rotated]:
        basis = strongest_directions(inputs)
        parts = [self._packer.rotate(dense(part), basis) for part in matrix.parts]
        self._packer.int8(matrix, parts)
        matrix.parts = ()
        return parts
