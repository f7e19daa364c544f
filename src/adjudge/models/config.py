"""What the architectures share: config.json's common fields, and the attention layer that they describe."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from adjudge.kernels.base import Attention, DeltaRule, Norm
from adjudge.models.rope import Rope

Shapes = dict[str, tuple[int, ...]]
Tensors = Callable[[str], Tensor]  # one layer's tensors, by their names within the layer


class Config(BaseModel):
    """A subclass is an architecture. A field's type lists the values that the native engine can honour."""

    norm_offset: ClassVar[float] = 0.0  # added to the stored weight of a norm
    query_key_norms: ClassVar[bool] = False
    gated_attention: ClassVar[bool] = False
    rotary_share: ClassVar[float | None] = None  # the default, where the architecture may turn only part of a head

    vocab_size: PositiveInt
    hidden_size: PositiveInt = Field(multiple_of=4)
    intermediate_size: PositiveInt = Field(multiple_of=2)
    num_hidden_layers: PositiveInt = Field(le=4096)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 32_768
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    rope: Rope
    hidden_act: Literal["silu", "swish"] = "silu"
    is_causal: Literal[True] = True
    use_sliding_window: Literal[False] | None = False
    layer_types: list[Literal["full_attention"]] | None = None

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Flatten a multimodal config, and collect the rope's settings from their old and new places."""
        if isinstance(text := config.get("text_config"), dict):
            outer = ("tie_word_embeddings", "quantization_config", "quantization")
            config = text | {key: config[key] for key in outer if config.get(key) is not None}
        if config.get("quantization_config") or config.get("quantization"):
            raise ValueError("it is a quantised checkpoint")
        nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
            raise ValueError("its rope settings are not one flat object")
        rope = {"partial_rotary_factor": cls.rotary_share or 1.0}
        rope |= {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key) is not None}
        return config | {"rope": rope | nested}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if self.rotary_share is None and self.rope.partial_rotary_factor != 1:
            raise ValueError("this architecture has no partial_rotary_factor")
        if self.head_size % 2 or int(self.head_size * self.rope.partial_rotary_factor) % 2 or not self.head_size:
            raise ValueError("head_dim, and the part of it that rotates, must be even")
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types does not have num_hidden_layers entries")
        return self

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def biased(self, projection: str) -> bool:
        return self.attention_bias and projection.startswith("self_attn.")

    def norm(self, stored: Tensor) -> Norm:
        return Norm(stored.to(torch.float32, copy=True) + self.norm_offset, self.rms_norm_eps)

    def mixer_inputs(self, layer: int) -> dict[str, int]:
        """The projections that make up a mixer's projected row, in order, with their widths."""
        queries, keys = self.num_attention_heads * self.head_size, self.kv_heads * self.head_size
        return {
            "self_attn.q_proj": queries * (1 + self.gated_attention),
            "self_attn.k_proj": keys,
            "self_attn.v_proj": keys,
        }

    def mixer_output(self, layer: int) -> tuple[str, int]:
        """The projection back to the residual stream, and the width that it takes."""
        return "self_attn.o_proj", self.num_attention_heads * self.head_size

    def mixer_shapes(self, layer: int) -> Shapes:
        """The tensors that `mixer` reads."""
        return {f"self_attn.{side}_norm.weight": (self.head_size,) for side in "qk" if self.query_key_norms}

    def mixer(self, layer: int, tensors: Tensors) -> Attention | DeltaRule:
        norms = [self.norm(tensors(name)) for name in self.mixer_shapes(layer)]
        return Attention(self.num_attention_heads, self.kv_heads, self.head_size, self.gated_attention, *norms)
