"""Qwen3.5: Gated DeltaNet layers, with gated attention in every few."""

from typing import Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator

from adjudge.kernels.base import Attention, DeltaRule, Norm
from adjudge.models.config import Config, Shapes, Tensors


class Qwen35(Config):
    norm_offset = 1.0
    query_key_norms = True
    gated_attention = True
    rotary_share = 0.25

    head_dim: PositiveInt = 256
    num_key_value_heads: PositiveInt = 4
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None  # type: ignore[assignment]
    full_attention_interval: PositiveInt = 4
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = Field(128, multiple_of=2)
    linear_conv_kernel_dim: int = Field(4, ge=2)
    linear_heads_interleaved: bool = False  # as in a GGUF

    @model_validator(mode="after")
    def _whole_groups(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")
        return self

    def _attends(self, layer: int) -> bool:
        if self.layer_types is None:
            return (layer + 1) % self.full_attention_interval == 0
        return self.layer_types[layer] == "full_attention"

    @property
    def _values(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def _channels(self) -> int:
        return 2 * self.linear_num_key_heads * self.linear_key_head_dim + self._values

    def mixer_inputs(self, layer: int) -> dict[str, int]:
        if self._attends(layer):
            return super().mixer_inputs(layer)
        heads = self.linear_num_value_heads
        widths = {"qkv": self._channels, "z": self._values, "b": heads, "a": heads}
        return {f"linear_attn.in_proj_{name}": width for name, width in widths.items()}

    def mixer_output(self, layer: int) -> tuple[str, int]:
        return super().mixer_output(layer) if self._attends(layer) else ("linear_attn.out_proj", self._values)

    def mixer_shapes(self, layer: int) -> Shapes:
        if self._attends(layer):
            return super().mixer_shapes(layer)
        return {
            "linear_attn.conv1d.weight": (self._channels, 1, self.linear_conv_kernel_dim),
            "linear_attn.A_log": (self.linear_num_value_heads,),
            "linear_attn.dt_bias": (self.linear_num_value_heads,),
            "linear_attn.norm.weight": (self.linear_value_head_dim,),
        }

    def mixer(self, layer: int, tensors: Tensors) -> Attention | DeltaRule:
        if self._attends(layer):
            return super().mixer(layer, tensors)
        conv, a_log, dt_bias, norm = (tensors(name).to(torch.float32, copy=True) for name in self.mixer_shapes(layer))
        return DeltaRule(
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            conv=conv[:, 0].T.contiguous(),
            rate=-a_log.exp(),
            rate_bias=dt_bias,
            norm=Norm(norm, self.rms_norm_eps),  # the one norm that is stored without the offset
            interleaved=self.linear_heads_interleaved,
        )
