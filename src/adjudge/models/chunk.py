"""The decoder as a function of a fixed chunk of tokens and explicit state, which `torch.export` can trace."""

from collections.abc import Sequence

import torch
from torch import Tensor

from adjudge.kernels.base import Attention, DeltaRule
from adjudge.kernels.plain import attention_inputs, causal_attention, delta_rule
from adjudge.models.decoder import Decoder
from adjudge.models.rope import angles

# Two tensors for each layer: keys and values [context, kv_heads, head_dim], or the delta rule's state and history.
State = list[tuple[Tensor, Tensor]]


class ChunkMixer:
    """Mixes one unbranched chunk. `state` is replaced layer by layer with the state after the chunk."""

    def __init__(self, positions: Tensor, cos: Tensor, sin: Tensor, state: State) -> None:
        self.positions, self.cos, self.sin, self.state = positions, cos, sin, list(state)

    def mix(self, index: int, layer: Attention | DeltaRule, projected: Tensor, last: bool) -> Tensor:
        if isinstance(layer, DeltaRule):
            output, state, history = delta_rule(projected, layer, *self.state[index])
            self.state[index] = state, history
            return output
        q, k, v, gate = attention_inputs(projected, layer, self.cos, self.sin)
        keys, values = (
            old.index_copy(0, self.positions, new) for old, new in zip(self.state[index], (k, v), strict=True)
        )
        self.state[index] = keys, values
        return (causal_attention(q, keys, values, self.positions) * gate).flatten(1)

    def wanted(self, rows: Tensor) -> Tensor:
        return rows


class ChunkDecoder(torch.nn.Module):
    """A decoder on the plain kernels. Padding a last chunk on the right spoils only the state after it."""

    def __init__(self, decoder: Decoder, context: int, labels: Sequence[int] | None = None) -> None:
        super().__init__()
        self.decoder, self.context, self.labels = decoder, context, labels
        self.cos, self.sin = angles(decoder.frequencies, torch.arange(context))

    def empty_state(self) -> State:
        state = []
        for mixing in (layer.mixing for layer in self.decoder.layers):
            if isinstance(mixing, Attention):
                shape = (self.context, mixing.kv_heads, mixing.head_dim)
                state.append((torch.zeros(shape), torch.zeros(shape)))
            else:
                states, history = self.decoder.kernels.snapshots(mixing, 1)
                state.append((states[0], history[0]))
        return state

    def forward(self, tokens: Tensor, positions: Tensor, state: State) -> tuple[Tensor, State]:
        """The logits of the labels (default: of every token) at each position, and the next state."""
        mixer = ChunkMixer(positions, self.cos[positions], self.sin[positions], state)
        return self.decoder.logits(self.decoder(tokens, mixer), self.labels), mixer.state
