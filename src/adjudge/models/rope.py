"""Rotary position embeddings."""

import math
from typing import Literal, Self

import torch
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, model_validator
from torch import Tensor


class Rope(BaseModel):
    rope_type: Literal["default", "linear", "llama3"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat = 10_000.0
    partial_rotary_factor: float = Field(1.0, gt=0, le=1)
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveFloat = 8192
    mrope_section: tuple[int, int, int] = (11, 11, 10)
    divisors: list[PositiveFloat] | None = None  # of each frequency: how a GGUF stores the type llama3

    @model_validator(mode="after")
    def _complete(self) -> Self:
        llama3 = {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"}
        needed = {"default": set(), "linear": {"factor"}, "llama3": llama3}[self.rope_type]
        if missing := needed - self.model_fields_set:
            raise ValueError(f"rope type {self.rope_type} needs {min(missing)}")
        return self

    def frequencies(self, head_dim: int) -> Tensor:
        """One for each pair of dimensions that turns, in float32 as the models were trained."""
        turning = int(head_dim * self.partial_rotary_factor)
        plain = 1.0 / self.rope_theta ** (torch.arange(0, turning, 2, dtype=torch.float32) / turning)
        if self.divisors:
            plain = plain / torch.tensor(self.divisors)
        if self.rope_type == "default":
            return plain
        if self.rope_type == "linear":
            return plain / self.factor
        # Waves that are slow compared with the original context are stretched, fast ones stay, and the rest blend.
        turns = self.original_max_position_embeddings / (2 * math.pi / plain)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return (1 - kept) * plain / self.factor + kept * plain

    def axes(self, pairs: int) -> Tensor:
        """For each pair, which of an image token's positions turns it: time (0), row (1) or column (2)."""
        return torch.tensor([pair % 3 if pair // 3 < self.mrope_section[pair % 3] else 0 for pair in range(pairs)])


def angles(frequencies: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """cos and sin, [rows, pairs], given a position for each row or for each pair of each row.

    Through float64, their last bit does not depend on the tensor's shape.
    """
    turned = (positions.float().reshape(len(positions), -1) * frequencies).double()
    return turned.cos().float(), turned.sin().float()
