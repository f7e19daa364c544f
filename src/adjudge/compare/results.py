"""What a comparison finds. A figure is null where logits are not finite."""

import math
from typing import Literal

from pydantic import BaseModel


class Position(BaseModel):
    position: int
    input_token: int | None
    oracle_argmax: int
    runtime_argmax: int
    argmax_agrees: bool
    oracle_top10: list[int]
    runtime_top10: list[int]
    top10_overlap: int
    centered_cosine: float | None = None  # also null if one side is constant
    kl_oracle_to_runtime: float | None = None
    kl_runtime_to_oracle: float | None = None
    max_abs_logit_difference: float | None = None

    @property
    def kl(self) -> float:
        """The larger of the two directions."""
        return max(math.inf if kl is None else kl for kl in (self.kl_oracle_to_runtime, self.kl_runtime_to_oracle))


class Layer(BaseModel):
    """A hidden state, at the position where it lies furthest from the oracle's."""

    layer: int  # -1 is the embedding
    position: int
    relative_error: float | None
    diverges: bool

    @property
    def name(self) -> str:
        return "the embedding" if self.layer < 0 else f"layer {self.layer}"


class Comparison(BaseModel):
    format: Literal["adjudge-comparison"] = "adjudge-comparison"
    version: Literal[1] = 1
    tokens: list[int] | None
    vocab_size: int
    oracle_logits_sha256: str
    runtime_logits_sha256: str
    oracle_precision: str
    runtime_precision: str
    oracle_cache_mode: str | None
    max_abs_logit_difference: float | None
    rmse: float | None
    max_kl: float
    first_divergent_position: int | None
    first_argmax_disagreement: int | None
    max_layer_error: float | None = None
    first_divergent_layer: int | None = None
    layers: list[Layer] = []
    positions: list[Position]

    @property
    def diverges(self) -> bool:
        return self.first_divergent_position is not None or self.first_divergent_layer is not None
