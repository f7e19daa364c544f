"""Clef's joint head: the backbone's output at every position in, a logit for every option of every question out."""

import math
from collections.abc import Callable, Sequence
from typing import Self

import torch
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor
from torch.nn import functional

from adjudge.kernels.base import Norm
from adjudge.kernels.encoder import EncoderKernels
from adjudge.models.config import Shapes
from adjudge.models.decoder import Weights
from adjudge.models.sublayers import CHUNK, FeedForward, LayerNorm, Linear, OpenAttention, affine, affine_shapes
from adjudge.prompts import Ids, Spans

EPS = 1e-5
MAX_SCALE = 100.0

_PROJECTIONS = ("memory", "question", "option_question", "global", "option_context", "option_lexical")


class HeadConfig(BaseModel):
    """joint_head_config.json."""

    hidden_size: PositiveInt
    width: PositiveInt
    routing_layers: NonNegativeInt = Field(le=4096)
    layers: NonNegativeInt = Field(le=4096)
    heads: PositiveInt
    feedforward: PositiveInt

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("width is not a multiple of twice heads")
        return self

    def shapes(self) -> Shapes:
        width, wide = self.width, self.feedforward
        layers: Shapes = {"hidden_norm": (self.hidden_size,)}
        layers |= dict.fromkeys(("option_summary_norm", "field_norm", "option_norm"), (width,))
        layers |= {"residual_scorer.0": (width, 4 * width), "residual_scorer.3": (1, width)}
        attentions = []
        for stem in (f"evidence_layers.{index}." for index in range(self.routing_layers)):
            layers |= {f"{stem}{name}_norm": (width,) for name in ("query", "memory", "feedforward")}
            layers |= {f"{stem}feedforward.0": (wide, width), f"{stem}feedforward.3": (width, wide)}
            attentions.append(f"{stem}attention")
        for stem in (f"layers.{index}." for index in range(self.layers)):
            layers |= {f"{stem}norm{number}": (width,) for number in (1, 2, 3)}
            layers |= {f"{stem}linear1": (wide, width), f"{stem}linear2": (width, wide)}
            attentions += [f"{stem}self_attn", f"{stem}multihead_attn"]
        shapes = affine_shapes(layers | {f"{name}.out_proj": (width, width) for name in attentions})
        for name in attentions:
            shapes |= {f"{name}.in_proj_weight": (3 * width, width), f"{name}.in_proj_bias": (3 * width,)}
        shapes |= {f"{name}_projection.weight": (width, self.hidden_size) for name in _PROJECTIONS}
        shapes |= dict.fromkeys(("prior_logit_scale", "joint_logit_scale", "residual_gate"), ())
        return shapes | {"type_embedding.weight": (3, width)}


def _attend(attention: OpenAttention, x: Tensor, source: Tensor) -> Tensor:
    memory = attention.memory(len(source))
    for index, rows in enumerate(source.split(CHUNK)):
        attention.remember(rows, memory, index * CHUNK)
    return attention(x, memory, len(source))


class JointHead:
    """`norm` and `table` are the backbone's final norm and output embedding. Only options' rows of it are read.

    Sums outside the kernels are in float64, where their order does not reach the float32 result.
    """

    def __init__(self, config: HeadConfig, weights: Weights, kernels: EncoderKernels, norm: Norm, table: Tensor):
        def layer_norm(name: str) -> LayerNorm:
            return LayerNorm(affine(weights, name), EPS)

        def attention(stem: str, name: str, query_norm: str, source_norm: str | None) -> OpenAttention:
            inputs = weights[f"{stem}{name}.in_proj_weight"], weights[f"{stem}{name}.in_proj_bias"]
            norms = layer_norm(stem + query_norm), layer_norm(stem + source_norm) if source_norm else None
            return OpenAttention(kernels, config.heads, inputs, affine(weights, f"{stem}{name}.out_proj"), *norms)

        def feedforward(stem: str, before: str, up: str, down: str) -> FeedForward:
            matrices = affine(weights, stem + up), affine(weights, stem + down)
            return FeedForward(kernels, layer_norm(stem + before), *matrices, tanh=False)

        self.kernels, self._final_norm, self._table = kernels, norm, table
        self._norms = {name: layer_norm(f"{name}_norm") for name in ("hidden", "option_summary", "field", "option")}
        self._project = {name: Linear(kernels, weights[f"{name}_projection.weight"]) for name in _PROJECTIONS}
        self._types = weights["type_embedding.weight"].to(torch.float32, copy=True)
        self._evidence = [
            (
                attention(stem, "attention", "query_norm", "memory_norm"),
                feedforward(stem, "feedforward_norm", "feedforward.0", "feedforward.3"),
            )
            for stem in (f"evidence_layers.{index}." for index in range(config.routing_layers))
        ]
        self._layers = [
            (
                attention(stem, "self_attn", "norm1", "norm1"),
                attention(stem, "multihead_attn", "norm2", None),
                feedforward(stem, "norm3", "linear1", "linear2"),
            )
            for stem in (f"layers.{index}." for index in range(config.layers))
        ]
        self._scorer = [Linear(kernels, *affine(weights, f"residual_scorer.{number}")) for number in (0, 3)]
        self._prior_scale, self._joint_scale = (
            math.exp(min(float(weights[f"{name}_logit_scale"]), math.log(MAX_SCALE))) for name in ("prior", "joint")
        )
        self._gate = float(weights["residual_gate"].double().sigmoid())

    def __call__(self, residual: Tensor, ids: Ids, questions: Sequence[Spans]) -> Tensor:
        """`residual` is [tokens, hidden] before the backbone's final norm, and is overwritten."""
        for rows in residual.split(CHUNK):
            rows.copy_(self._norms["hidden"](torch.rms_norm(rows, rows.shape[1:], *self._final_norm)))
        hidden, project, tokens = residual, self._project, torch.from_numpy(ids)
        memory, whole = project["memory"](hidden), hidden[-1:]
        spans = [span for question in questions for span in question.options]
        counts = [len(question.options) for question in questions]
        owner = torch.repeat_interleave(torch.tensor(counts))
        asked = _means([question.question for question in questions], hidden.__getitem__)
        lexical = _means(spans, lambda span: self._table[tokens[span]])

        options = project["option_context"](_means(spans, hidden.__getitem__)) + project["option_lexical"](lexical)
        options += project["option_question"](asked)[owner]
        for attention, feedforward in self._evidence:
            options = feedforward(_attend(attention, options, memory))

        fields = project["question"](asked)
        summaries = [
            torch.softmax(own @ field / math.sqrt(len(field)), 0) @ own
            for own, field in zip(options.double().split(counts), fields.double(), strict=True)
        ]
        fields += self._norms["option_summary"](torch.stack(summaries).float()) + project["global"](whole)
        fields += self._types[[question.kind for question in questions]]
        for among, across, feedforward in self._layers:
            fields = feedforward(_attend(across, _attend(among, fields, fields), memory))

        f, v = self._norms["field"](fields)[owner], self._norms["option"](options)
        features = self.kernels.gelu(self._scorer[0](torch.cat([f, v, f * v, (f - v).abs()], 1)), tanh=False)
        extra = self._scorer[1].add_to(torch.zeros(len(v), 1), features)[:, 0]
        joint = self._joint_scale * functional.cosine_similarity(f.double(), v.double()) + extra
        prior = functional.cosine_similarity(lexical.double(), (asked + whole)[owner].double(), eps=1e-12)
        return (self._prior_scale * prior + self._gate * joint).float()


def _means(spans: Sequence[tuple[int, int]], rows: Callable[[slice], Tensor]) -> Tensor:
    return torch.stack([rows(slice(*span)).double().mean(0) for span in spans]).float()
