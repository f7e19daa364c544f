"""One prompt through the engine's own kernels and mixer, keeping every position of every layer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from adjudge.engines.base import TRACE_ROWS, Trace
from adjudge.engines.native.mixer import TreeMixer
from adjudge.engines.native.plan import Plan
from adjudge.engines.native.store import Store
from adjudge.engines.native.tree import Tree
from adjudge.errors import ModelError
from adjudge.models.decoder import Decoder
from adjudge.prompts import Ids


def trace(decoder: Decoder, ids: Ids, lock: AbstractContextManager[Any]) -> Trace:
    """The ids are one block, in a tree and a store of their own, so the prefix cache is neither read nor changed."""
    if int(ids.max()) >= decoder.config.vocab_size:
        raise ModelError(f"the token id {ids.max()} is too high: the model has {decoder.config.vocab_size} tokens")
    tree, store = Tree(), Store(decoder.kernels, [layer.mixing for layer in decoder.layers], 0, len(ids))
    tree.hold(end := tree.extend(tree.root, ids))
    with lock, torch.inference_mode():
        decoder.kernels.begin()
        tokens, block = Plan(tree, store.recurrent, [end], len(ids)).layout(store, decoder)
        mixer, x = TreeMixer(decoder.kernels, store, block), decoder.embed(tokens)
        hidden = []
        for layer in decoder.layers:
            hidden.append(x.numpy().copy())
            x = layer(x, mixer, False)
        hidden.append(torch.rms_norm(x, x.shape[1:], decoder.norm.weight, decoder.norm.eps).numpy())

    def logits() -> Iterator[NDArray[np.float32]]:
        for rows in x.split(TRACE_ROWS):
            with lock, torch.inference_mode():
                decoder.kernels.begin()
                piece = decoder.logits(rows).numpy()
            yield piece

    return Trace(hidden, logits())
