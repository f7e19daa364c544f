"""A GGUF's tensors under a checkpoint's names, with the converter's changes undone. Matrices stay compressed."""

import re
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adjudge.errors import ModelError
from adjudge.kernels.formats import BLOCK_KINDS, Blocks, Kind, Table, dense
from adjudge.models.config import Config
from adjudge.weights.base import Weights
from adjudge.weights.gguf.checkpoint import GgufCheckpoint

_TOP = {"token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head"}
_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{f"attn_{name}": f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "output")},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_STORED_AS = {name: stem for stem, name in _LAYER.items()}
_BARE = {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"}
# Tensors that may hold several of a mixer's inputs, and which ones, by whether the layer is recurrent.
_FUSED = {
    ("attn_qkv", False): slice(0, 3),
    ("attn_qkv", True): slice(0, 1),
    ("attn_qkv_gate", True): slice(0, 2),
    ("ssm_beta_alpha", True): slice(2, 4),
}
_NOT_THE_DECODER = re.compile(r"rope_freqs\.|dec\.blk\.|decision\.|token_types\.")


def read_tensor(checkpoint: GgufCheckpoint, name: str) -> Table:
    """A matrix as its blocks. A bfloat16 one gets a mapping of its own, which goes once it is packed."""
    path, tensor = checkpoint.container.tensors[name]
    shape, kind = tuple(map(int, tensor.shape[::-1])), tensor.tensor_type
    if kind not in BLOCK_KINDS:
        known = ", ".join(kind.name for kind in BLOCK_KINDS)
        raise ModelError(f"{checkpoint.name} stores {name} as {kind.name}; the supported tensor types are {known}")
    if kind == Kind.BF16:
        mapped = np.memmap(path, np.uint16, "c", tensor.data_offset, shape)
        return torch.from_numpy(mapped).view(torch.bfloat16)
    blocks = Blocks(
        np.asarray(tensor.data).view(np.uint8).reshape(-1, tensor.n_bytes // np.prod(shape[:-1], dtype=int)), kind
    )
    return blocks if len(shape) == 2 and shape[1] % 32 == 0 else dense(blocks).reshape(shape)


def _rows(table: Table, rows: NDArray[np.int64]) -> Table:
    return table.pick(rows) if isinstance(table, Blocks) else table[torch.from_numpy(rows)]


class GgufWeights(Weights):
    """The value heads of recurrent layers keep the file's order, since blocks cannot be reordered by column."""

    def __init__(self, checkpoint: GgufCheckpoint, config: Config) -> None:
        self.name, self._checkpoint, self._config = checkpoint.name, checkpoint, config
        self._places: dict[str, tuple[str, range | None]] = {}  # the stored tensor, and the rows of it if fused
        self.fused: dict[str, dict[str, range]] = {}  # the rows of each, by the names that they would have unfused
        for stored in checkpoint.container.tensors:
            if match := re.fullmatch(r"blk\.(\d+)\.(.+)", stored):
                if int(match[1]) < config.num_hidden_layers:  # later blocks predict further tokens
                    self._add_layer_tensor(stored, int(match[1]), match[2])
            elif not _NOT_THE_DECODER.match(stored):
                stem, dot, suffix = stored.partition(".")
                self._places[_TOP.get(stem, stem) + dot + suffix] = stored, None

    def _add_layer_tensor(self, stored: str, layer: int, name: str) -> None:
        stem, dot, suffix = name.partition(".")
        inputs = list(self._config.mixer_inputs(layer).items())
        if fused := _FUSED.get((stem, inputs[0][0].startswith("linear_attn"))):
            start = 0
            for part, width in inputs[fused]:
                rows = range(start, start := start + width)
                self._places[f"layers.{layer}.{part}.{suffix}"] = stored, rows
                if (own := _STORED_AS.get(part, "attn_qkv")) != stem:
                    self.fused.setdefault(stored, {})[f"blk.{layer}.{own}.{suffix}"] = rows
            if start != (actual := self._checkpoint.container.tensors[stored][1].shape[-1]):
                raise ModelError(f"{self.name} stores {actual} rows in {stored}, and its metadata implies {start}")
        else:
            self._places[f"layers.{layer}.{_BARE.get(name) or _LAYER.get(stem, stem) + dot + suffix}"] = stored, None

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def header(self, name: str) -> tuple[torch.dtype, tuple[int, ...]] | None:
        if name not in self._places:
            return None
        stored, rows = self._places[name]
        table = read_tensor(self._checkpoint, stored)
        shape = (len(table if rows is None else rows), *([1] if "conv1d" in name else []), *table.shape[1:])
        return (torch.uint8 if isinstance(table, Blocks) else table.dtype), shape

    def __getitem__(self, name: str) -> Table:
        stored, rows = self._places[name]
        table, config = read_tensor(self._checkpoint, stored), self._config
        if rows is not None:
            table = _rows(table, np.array(rows))
        if self._checkpoint.config["model_type"] == "llama" and re.search(r"self_attn\.[qk]_proj", name):
            # The converter puts the two halves of each head's rotary pairs side by side.
            return _rows(table, np.arange(len(table)).reshape(-1, config.head_size // 2, 2).swapaxes(1, 2).ravel())
        if name.endswith("conv1d.weight"):
            return dense(table)[:, None]
        if name.endswith("A_log"):
            return (-dense(table).double()).log()
        if name.endswith("norm.weight") and "linear_attn" not in name:
            return dense(table).float() - config.norm_offset
        return table


def _head_names(routing_layers: int, stored: str) -> str:
    """The checkpoint's name for a tensor of Clef's head. An attention's q, k and v get one name between them."""
    if match := re.fullmatch(r"dec\.blk\.(\d+)\.(\w+)\.(\w+)", stored):
        index, (stem, suffix) = int(match[1]), match.group(2, 3)
        if index < routing_layers:
            layer = f"evidence_layers.{index}"
            names = {"cross_attn_norm": "query_norm", "cross_attn_norm_kv": "memory_norm", "cross_attn": "attention"}
            names |= {"ffn_norm": "feedforward_norm", "ffn_up": "feedforward.0", "ffn_down": "feedforward.3"}
        else:
            layer = f"layers.{index - routing_layers}"
            names = {"attn_norm": "norm1", "attn": "self_attn", "cross_attn_norm": "norm2"}
            names |= {"cross_attn": "multihead_attn", "ffn_norm": "norm3", "ffn_up": "linear1", "ffn_down": "linear2"}
        if stem[-2:] in ("_q", "_k", "_v", "_o") and stem[:-2] in names:
            return f"{layer}.{names[stem[:-2]]}.{'out_proj.' if stem.endswith('_o') else 'in_proj_'}{suffix}"
        return f"{layer}.{names.get(stem, stem)}.{suffix}"
    renamed = {"scorer": "residual_scorer.0", "scorer_out": "residual_scorer.3", "token_types": "type_embedding"}
    stem, dot, suffix = stored.removeprefix("decision.").partition(".")
    return renamed.get(stem, re.sub(r"^proj_(.*)", r"\1_projection", stem)) + dot + suffix


class GgufHeadWeights(Weights):
    """Clef's head, unpacked to float32."""

    def __init__(self, checkpoint: GgufCheckpoint, routing_layers: int) -> None:
        self.name = checkpoint.name
        parts: dict[str, list[Tensor]] = {}
        for stored in sorted(checkpoint.container.tensors, key=lambda name: name.replace("_q.", "_a.")):  # q, k, v
            if _NOT_THE_DECODER.match(stored):
                parts.setdefault(_head_names(routing_layers, stored), []).append(dense(read_tensor(checkpoint, stored)))
        self._tensors = {name: torch.cat(pieces) for name, pieces in parts.items()}
        if len(scales := self._tensors.pop("scales", torch.empty(0)).double()) == 3:  # stored as they are applied
            self._tensors |= {"prior_logit_scale": scales[0].log(), "joint_logit_scale": scales[1].log()}
            self._tensors["residual_gate"] = scales[2].logit()
        if (last := self._tensors.get("residual_scorer.3.weight")) is not None:
            self._tensors["residual_scorer.3.weight"] = last.reshape(1, -1)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def header(self, name: str) -> tuple[torch.dtype, tuple[int, ...]] | None:
        return (self[name].dtype, tuple(self[name].shape)) if name in self._tensors else None

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]
