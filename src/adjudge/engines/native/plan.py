"""Choosing the next block of work from the tree, and laying it out for the kernels."""

from collections.abc import Container, Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from adjudge.engines.native.store import MAX_SAVES, Store
from adjudge.engines.native.tree import Node, Tree
from adjudge.kernels.block import Block, Indices
from adjudge.models.decoder import Decoder
from adjudge.models.rope import angles

# The tokens that a landmark's state must spare a later request to be worth writing out: few where prompts have
# already parted, many where a second prompt is only a guess.
MIN_SAVING, MIN_GUESSED_SAVING = 16, 256
MIN_CUT = 64  # a shorter node is left for the next block, since cutting it would cost a saved state


def needs_state(node: Node, planned: Container[Node] = ()) -> bool:
    """Whether some waiting prompt would go on from the node's state, once the `planned` nodes are computed."""
    below = list(node.children.values())
    while below:
        child = below.pop()
        if not child.waiting or child in planned:
            continue
        ends_here = child.waiting > sum(grandchild.waiting for grandchild in child.children.values())
        if child.slots is None or (ends_here and child.output is None):
            return True
        if child.snapshot is None:
            below += child.children.values()
    return False


def _slots(nodes: Iterable[Node]) -> list[Indices]:
    return [node.slots for node in nodes if node.slots is not None]


def _positions(node: Node) -> Indices:
    """[3, tokens]: the rotary positions of time, row and column, which differ only inside an image."""
    indices = np.arange(node.start, node.end)
    if node.image is None:
        return np.broadcast_to(indices - node.lag, (3, len(indices)))
    rows, columns = np.divmod(indices - node.image.start, node.image.columns)
    return np.stack([0 * rows, rows, columns]) + node.image.start - node.lag


class Plan:
    """Up to `budget` tokens towards the given ends of prompts, taken in order.

    It stops at the first prompt that needs the rows of an image which is not among the `encoded`, and names that image.
    """

    def __init__(
        self, tree: Tree, recurrent: bool, ends: Iterable[Node], budget: int, encoded: Container[bytes] = ()
    ) -> None:
        self._recurrent = recurrent
        self.awaited: bytes | None = None
        self.nodes: dict[Node, None] = {}  # in the order of their rows
        self.reads: dict[Node, None] = {}
        for end in ends:
            if end.output is not None:
                continue
            missing = self._missing(tree, end)
            for node in missing:
                if node.image and node.image.digest not in encoded:
                    self.awaited = node.image.digest
                    return
            for node in missing:
                if len(node.tokens) > budget:
                    if self.nodes and len(node.tokens) < MIN_CUT:
                        return
                    node = tree.split(node, budget)
                self.nodes[node] = None
                budget -= len(node.tokens)
                if budget == 0 and node is not end:
                    return
            self.reads[end] = None
            if budget == 0:
                return

    def resumable(self, node: Node) -> bool:
        """Whether work can go on from the node's end."""
        return node.slots is not None and (node.snapshot is not None or not self._recurrent)

    def _missing(self, tree: Tree, end: Node) -> list[Node]:
        """The nodes to compute for `end`'s output, from the top. Recurrent state cannot be rewound, so that includes
        nodes computed before, back to the last kept state."""
        if end in self.nodes:
            return []
        if end.slots is not None and not self._recurrent and len(end.tokens) > 1:
            tree.split(end, len(end.tokens) - 1)
        missing = [end]
        while (parent := missing[-1].parent) is not None and parent not in self.nodes and not self.resumable(parent):
            missing.append(parent)
        return missing[::-1]

    def shown(self, encoded: Mapping[bytes, Tensor]) -> Iterator[tuple[int, Tensor]]:
        """For each node of an image, its first row in the block and its part of the tower's rows."""
        row = 0
        for node in self.nodes:
            if image := node.image:
                yield row, encoded[image.digest][node.start - image.start : node.end - image.start]
            row += len(node.tokens)

    def layout(self, store: Store, decoder: Decoder) -> tuple[Tensor, Block]:
        """Give the nodes their slots and snapshots, and return the block's tokens and description."""
        for node in self.nodes:
            if node.slots is None:
                node.slots = store.slots.take(len(node.tokens))
        saves = {node: int(store.snapshots.take(1)[0]) for node in self._worth_saving()} if self._recurrent else {}

        numbers: dict[Node, int] = {}
        chains: list[list[Node]] = []
        segments: list[tuple[int, ...]] = []
        row = 0
        for node in self.nodes:
            assert node.parent is not None
            if chains and chains[-1][-1] is node.parent:
                chains[-1].append(node)
            else:
                chains.append([node])
            parent = numbers.get(node.parent, -1)  # a parent with a snapshot may itself come later, to be read
            numbers[node] = len(segments)
            segments.append((row, row + len(node.tokens), parent, node.parent.snapshot or 0, saves.get(node, 0)))
            row += len(node.tokens)
        for node, snapshot in saves.items():
            node.snapshot = snapshot

        reads: dict[Node, tuple[int, ...]] = {}
        runs, paths, offset = [], [], 0
        for chain in chains:
            first, last = chain[0], chain[-1]
            runs.append((segments[numbers[first]][0], last.end - first.start, first.start, offset))
            paths += _slots(last.lineage())[::-1]
            reads |= {n: (segments[numbers[n]][1] - 1, 1, n.end - 1, offset) for n in chain if n in self.reads}
            offset += last.end

        if any(node.image for node in self.nodes):
            axes = decoder.config.rope.axes(len(decoder.frequencies)).numpy()
            positions = np.concatenate([_positions(node) for node in self.nodes], 1).T.take(axes, 1)
        else:
            positions = np.concatenate([np.arange(node.start - node.lag, node.end - node.lag) for node in self.nodes])
        block = Block(
            np.concatenate(_slots(self.nodes)),
            *angles(decoder.frequencies, torch.from_numpy(positions)),
            runs=np.array(runs, np.int64),
            paths=np.concatenate(paths),
            segments=np.array(segments, np.int64),
            reads=np.array([reads[node] for node in self.reads], np.int64).reshape(-1, 4),
        )
        return torch.from_numpy(np.concatenate([node.tokens for node in self.nodes])), block

    def _worth_saving(self) -> list[Node]:
        """The nodes whose state later blocks need, and a few landmarks that later requests may need."""
        chosen: list[Node] = []
        gaps: dict[Node | None, int] = {}  # tokens since the last landmark that has a state
        landmarks = 0
        for node in self.nodes:
            assert node.parent is not None
            gaps[node] = gaps.get(node.parent, 0 if node.parent.landmark else node.start) + len(node.tokens)
            if node.snapshot is not None:
                continue
            likely = node.reused or node.waiting > 1 or len(node.children) > 1
            least = MIN_SAVING if likely else MIN_GUESSED_SAVING
            if node.landmark and gaps[node] >= least and landmarks < MAX_SAVES:
                gaps[node] = 0
                landmarks += 1
                chosen.append(node)
            elif needs_state(node, self.nodes):
                chosen.append(node)
        return chosen
