"""The prefix tree of token ids. It holds the prompts in flight and, as the prefix cache, those that came before."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from adjudge.kernels.block import Indices
from adjudge.prompts import Ids, Placed


class Grid(NamedTuple):
    """An image as the tree knows it. Its tokens are all alike, so its digest tells it from another."""

    digest: bytes
    start: int  # the index of its first token
    rows: int
    columns: int


@dataclass(eq=False, slots=True)
class Node:
    """A stretch of tokens without a branch, and what has been computed for it."""

    tokens: Ids
    start: int  # the index of its first token
    parent: "Node | None"
    children: dict[int | bytes, "Node"] = field(default_factory=dict)  # by key
    waiting: int = 0  # unanswered prompts that pass through it
    slots: Indices | None = None  # where its keys and values are, once computed
    snapshot: int | None = None  # the recurrent state after its last token, if kept
    output: Tensor | None = None  # its last token's residual after the last layer, if a prompt ended here
    landmark: bool = False  # whether later requests are likely to branch at its end
    reused: bool = False  # whether that is likely even though only one prompt has come by
    rows: Tensor | None = None  # every token's residual after the last layer, if a joint head reads them
    image: Grid | None = None  # set if all its tokens belong to that image; no node mixes an image with text
    lag: int = 0  # how far rotary positions have fallen behind the index, through the images before it

    @property
    def key(self) -> int | bytes:
        return self.image.digest if self.image else int(self.tokens[0])

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def lineage(self) -> Iterator["Node"]:
        """This node and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent


class Tree:
    def __init__(self) -> None:
        self.root = Node(np.empty(0, np.int32), 0, None, slots=np.empty(0, np.int64), snapshot=0)
        # Computed nodes that no prompt waits for, least recently used first. A node always follows its children.
        self.idle: OrderedDict[Node, None] = OrderedDict()

    def plant(self, tokens: Ids, pictures: Placed) -> Node:
        """`extend` from the root, for tokens among which are images."""
        node = self.root
        for start, picture in pictures:
            node = self.extend(node, tokens[node.end : start])
            image = Grid(picture.digest, start, picture.rows, picture.columns)
            node = self.extend(node, tokens[start : start + picture.tokens], image)
        return self.extend(node, tokens[node.end :])

    def extend(self, node: Node, tokens: Ids, image: Grid | None = None) -> Node:
        """The node that ends `tokens` after `node`, made if need be. `hold` it, or a descendant, afterwards."""
        while len(tokens):
            child = node.children.get(image.digest if image else int(tokens[0]))
            if child is None:
                child = Node(tokens.copy(), node.end, node, image=image, lag=node.lag)
                if (before := node.image) and not image:  # a whole image moves the position on by its longer side
                    child.lag += before.rows * before.columns - max(before.rows, before.columns)
                node.children[child.key] = child
                return child
            size = min(len(tokens), len(child.tokens))
            differs = child.tokens[:size] != tokens[:size]
            shared = int(differs.argmax()) if differs.any() else size
            node, tokens = child, tokens[shared:]
            if shared < len(child.tokens):
                node = self.split(child, shared)
                node.landmark = node.slots is not None  # two requests have now parted here
        return node

    def split(self, node: Node, size: int) -> Node:
        """Give the first `size` tokens to a new parent, and return that. `node` keeps its end."""
        assert node.parent is not None
        upper = Node(
            node.tokens[:size].copy(), node.start, node.parent, {}, node.waiting, image=node.image, lag=node.lag
        )
        node.parent.children[node.key] = upper
        if node.rows is not None:
            upper.rows, node.rows = node.rows[:size].clone(), node.rows[size:].clone()
        if node.slots is not None:
            upper.slots, node.slots = node.slots[:size].copy(), node.slots[size:].copy()
        node.tokens, node.start, node.parent = node.tokens[size:].copy(), upper.end, upper
        upper.children[node.key] = node
        return upper

    def hold(self, end: Node) -> None:
        for node in end.lineage():
            node.waiting += 1
            self.idle.pop(node, None)

    def release(self, end: Node) -> None:
        for node in end.lineage():
            node.waiting -= 1
            if node.waiting == 0:
                if node.slots is None:
                    self._detach(node)
                else:
                    self.idle[node] = None

    def evict(self) -> Node:
        """Remove the least recently used leaf."""
        node, _ = self.idle.popitem(last=False)
        self._detach(node)
        return node

    def _detach(self, node: Node) -> None:
        assert node.parent is not None and not node.children
        del node.parent.children[node.key]
