"""Clef's joint head from the stock layers of torch.nn: the oracle's, which shares no code with the native one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from adjudge.prompts import Spans


def _perceptron(inputs: int, inner: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, inner), nn.GELU(), nn.Identity(), nn.Linear(inner, outputs))


class _Evidence(nn.Module):
    def __init__(self, width: int, heads: int, feedforward: int) -> None:
        super().__init__()
        self.query_norm, self.memory_norm, self.feedforward_norm = (nn.LayerNorm(width) for _ in range(3))
        self.attention = nn.MultiheadAttention(width, heads)
        self.feedforward = _perceptron(width, feedforward, width)

    def forward(self, options: Tensor, memory: Tensor) -> Tensor:
        source = self.memory_norm(memory)
        options = options + self.attention(self.query_norm(options), source, source, need_weights=False)[0]
        return options + self.feedforward(self.feedforward_norm(options))


class StockHead(nn.Module):
    """The arguments are the keys of joint_head_config.json, and the state dict is joint_head.safetensors."""

    def __init__(
        self, hidden_size: int, width: int, routing_layers: int, layers: int, heads: int, feedforward: int, **_: object
    ) -> None:
        super().__init__()
        self.hidden_norm = nn.LayerNorm(hidden_size)
        self.memory_projection = nn.Linear(hidden_size, width, bias=False)
        self.question_projection = nn.Linear(hidden_size, width, bias=False)
        self.option_question_projection = nn.Linear(hidden_size, width, bias=False)
        self.global_projection = nn.Linear(hidden_size, width, bias=False)
        self.option_context_projection = nn.Linear(hidden_size, width, bias=False)
        self.option_lexical_projection = nn.Linear(hidden_size, width, bias=False)
        self.type_embedding = nn.Embedding(3, width)
        self.evidence_layers = nn.ModuleList(_Evidence(width, heads, feedforward) for _ in range(routing_layers))
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(width, heads, feedforward, 0.0, "gelu", norm_first=True) for _ in range(layers)
        )
        self.option_summary_norm, self.field_norm, self.option_norm = (nn.LayerNorm(width) for _ in range(3))
        self.residual_scorer = _perceptron(4 * width, width, 1)
        self.prior_logit_scale, self.joint_logit_scale, self.residual_gate = (
            nn.Parameter(torch.zeros(())) for _ in range(3)
        )

    def forward(self, hidden: Tensor, ids: Tensor, table: Tensor, questions: Sequence[Spans]) -> Tensor:
        """`hidden` is the backbone's output after its final norm, and `table` its output embedding."""
        normed = self.hidden_norm(hidden)
        memory, whole = self.memory_projection(normed), normed[-1]
        asked, lexical, queries = [], [], []
        for _, (start, end), spans in questions:
            asked.append(normed[start:end].mean(0))
            lexical.append(torch.stack([table[ids[a:b]].mean(0) for a, b in spans]))
            queries.append(
                self.option_context_projection(torch.stack([normed[a:b].mean(0) for a, b in spans]))
                + self.option_lexical_projection(lexical[-1])
                + self.option_question_projection(asked[-1])
            )
        routed = torch.cat(queries)
        for layer in self.evidence_layers:
            routed = layer(routed, memory)
        options = routed.split([len(query) for query in queries])

        rows = []
        for question, pooled, own in zip(questions, asked, options, strict=True):
            base = self.question_projection(pooled)
            summary = self.option_summary_norm((own @ base / math.sqrt(len(base))).softmax(0) @ own)
            rows.append(base + summary + self.global_projection(whole) + self.type_embedding.weight[question.kind])
        fields = torch.stack(rows)
        for layer in self.layers:
            fields = layer(fields, memory)

        prior_scale, joint_scale = (
            scale.clamp(max=math.log(100)).exp() for scale in (self.prior_logit_scale, self.joint_logit_scale)
        )
        logits = []
        for field, pooled, own, words in zip(self.field_norm(fields), asked, options, lexical, strict=True):
            prior = prior_scale * (functional.normalize(words, dim=-1) @ functional.normalize(pooled + whole, dim=-1))
            option = self.option_norm(own)
            f = field.expand_as(option)
            extra = self.residual_scorer(torch.cat([f, option, f * option, (f - option).abs()], -1))[:, 0]
            joint = joint_scale * functional.cosine_similarity(f, option, dim=-1) + extra
            logits.append(prior + self.residual_gate.sigmoid() * joint)
        return torch.cat(logits)
