"""The native engine's main loop: choose a block, run it, answer the prompts that it completes."""

import threading
from collections.abc import Sequence

import numpy as np
import torch

from adjudge.checkpoint import Checkpoint
from adjudge.engines.base import Engine, Sight, Task, Trace
from adjudge.engines.native.gallery import Gallery
from adjudge.engines.native.mixer import TreeMixer
from adjudge.engines.native.parts import load_head, load_tower
from adjudge.engines.native.plan import Plan, needs_state
from adjudge.engines.native.store import Store
from adjudge.engines.native.trace import trace
from adjudge.engines.native.tree import Node, Tree
from adjudge.errors import InferenceError, ModelError
from adjudge.images.processor import Picture
from adjudge.models.decoder import Decoder
from adjudge.models.joint import JointHead
from adjudge.models.vision import Tower
from adjudge.prompts import Ids, Prompt, Reading

BLOCK_TOKENS = 512
GALLERY_SHARE = 8  # at most one part in this many of the cache holds the vision tower's rows

# Some of Numba's threading layers abort the process if two threads launch kernels at once.
KERNEL_LOCK = threading.RLock()


class _TreeTask(Task):
    def __init__(self, prompts: Sequence[Prompt], deadline: int) -> None:
        super().__init__(prompts)
        self.deadline = deadline
        self.ends: dict[int, Node] = {}  # of the unanswered prompts, in depth-first order
        self.pictures = {picture for prompt in prompts for _, picture in prompt.pictures}


class NativeEngine(Engine):
    """Tasks run in order of deadline: the tokens computed when they arrived, plus their own size.

    So a short task overtakes a long one, and no task waits for ever.
    """

    name = "native"
    device = "cpu"

    def __init__(
        self, decoder: Decoder, cache_bytes: int, block_tokens: int = BLOCK_TOKENS, checkpoint: Checkpoint | None = None
    ) -> None:
        """The vision tower and the joint head come from `checkpoint`, when they are first needed."""
        self.decoder, self._checkpoint, self.reads_images = decoder, checkpoint, checkpoint is not None
        self.tower: Tower | None = None
        self.head: JointHead | None = None
        self.encoded_images = 0
        self.precision, self.exact = decoder.kernels.precision, decoder.kernels.exact
        self.context = decoder.config.max_position_embeddings
        self._cache_bytes, self._block_tokens = cache_bytes, block_tokens
        self._tasks: dict[Task, _TreeTask] = {}
        self._store = Store(decoder.kernels, [layer.mixing for layer in decoder.layers], cache_bytes, block_tokens)
        self.clear_cache()

    @property
    def cached_bytes(self) -> int:
        return self._store.used_bytes + self._gallery.used_bytes

    def clear_cache(self) -> None:
        """Forget all that was computed. Prompts in flight start again."""
        self._tree = Tree()
        self._store.reset()
        self._gallery = Gallery(self._cache_bytes // GALLERY_SHARE)
        self._waypoints: set[Node] = set()  # nodes whose state is kept only for prompts in flight
        for task in self._tasks.values():
            self._plant(task)

    def page_in(self, size: int) -> None:
        """Make up to `size` bytes of the empty cache resident. On a virtual machine, memory that is touched for
        the first time can add a tenth to a request's time."""
        for pool in (self._store.slots, self._store.snapshots):
            pool.page_in(min(size // (1 + self._store.recurrent), pool.budget))

    def load_head(self) -> None:
        """From here on, the last layer finishes every row, and the tree keeps them."""
        assert self._checkpoint is not None
        with KERNEL_LOCK:
            self.decoder.kernels.begin()
            self.head = load_head(self._checkpoint, self.decoder)
        if self.computed_tokens:
            self.clear_cache()

    def submit(self, prompts: Sequence[Prompt]) -> Task:
        prefixes = {id(prompt.prefix): prompt.prefix for prompt in prompts}.values()
        pieces = [*prefixes, *(prompt.rest for prompt in prompts)]
        highest = max(*(int(ids.max(initial=0)) for ids in pieces), *(max(p.labels, default=0) for p in prompts))
        if highest >= (size := self.decoder.config.vocab_size):
            raise ModelError(f"the tokenizer gave the id {highest}, and the model has only {size} tokens")
        task = _TreeTask(prompts, self.computed_tokens + sum(map(len, pieces)))
        if task.pictures:
            self._need_tower()
        self._plant(task)
        self._tasks[task] = task
        return task

    def cancel(self, task: Task) -> None:
        if known := self._tasks.pop(task, None):
            for end in known.ends.values():
                self._tree.release(end)
            self._gallery.release(known.pictures)
            self._trim()

    def step(self) -> list[Task]:
        tasks = sorted(self._tasks.values(), key=lambda task: task.deadline)
        try:
            with KERNEL_LOCK, torch.inference_mode():
                self.decoder.kernels.begin()
                ends = (end for task in tasks for end in task.ends.values())
                plan = Plan(self._tree, self._store.recurrent, ends, self._block_tokens, self._gallery.rows)
                if plan.nodes:
                    self._run(plan)
                elif plan.awaited:
                    self.encoded_images += self._gallery.advance(plan.awaited, self._need_tower())
                for task in tasks:
                    self._answer(task)
        except BaseException as error:  # Ctrl-C too: a half-written block must never be reused
            self.clear_cache()
            if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
                raise InferenceError("out of memory while computing; shorten the input or lower cache_mb") from error
            raise
        finished = [self._tasks.pop(task) for task in tasks if task.done]
        self._gallery.release(picture for task in finished for picture in task.pictures)
        self._trim()
        return list(finished)

    def trace(self, ids: Ids, half_cache: bool = False) -> Trace:
        if half_cache:
            raise ModelError("the native engine cannot round its keys and values to float16; transformers can")
        return trace(self.decoder, ids, KERNEL_LOCK)

    def see(self, picture: Picture) -> Sight:
        gallery, tower = Gallery(0), self._need_tower()
        gallery.hold([picture])
        with KERNEL_LOCK, torch.inference_mode():
            self.decoder.kernels.begin()
            while not gallery.advance(picture.digest, tower):
                pass
        return Sight(np.concatenate(list(picture.patches(picture.tokens))), gallery.rows[picture.digest].numpy())

    def _need_tower(self) -> Tower:
        if self.tower is None:
            assert self._checkpoint is not None
            with KERNEL_LOCK:
                self.decoder.kernels.begin()
                self.tower = load_tower(self._checkpoint, self.decoder)
        return self.tower

    def _plant(self, task: _TreeTask) -> None:
        """Put the unanswered prompts in the tree."""
        stems: dict[tuple[int, int], Node] = {}
        task.ends = {}
        self._gallery.hold(task.pictures)
        for index, prompt in sorted(enumerate(task.prompts), key=lambda item: item[1].rest.tobytes()):
            if index not in task.readings:
                if (key := (id(prompt.prefix), id(prompt.pictures))) not in stems:
                    stem = stems[key] = self._tree.plant(prompt.prefix, prompt.pictures)
                    # A joint head's questions all come in one prompt, and an image is dear to run again.
                    stem.landmark, stem.reused = True, bool(prompt.questions or prompt.pictures)
                task.ends[index] = self._tree.extend(stems[key], prompt.rest)
                self._tree.hold(task.ends[index])

    def _run(self, plan: Plan) -> None:
        tokens, block = plan.layout(self._store, self.decoder)
        mixer = TreeMixer(self.decoder.kernels, self._store, block, every_row=self.head is not None)
        outputs = self.decoder(tokens, mixer, plan.shown(self._gallery.rows))
        self.computed_tokens += len(tokens)
        if self.head:
            for node, rows in zip(plan.nodes, outputs.split([len(node.tokens) for node in plan.nodes]), strict=True):
                self._store.keep_rows(node, rows)
            outputs = outputs[torch.from_numpy(block.reads[:, 0])]
        for node, output in zip(plan.reads, outputs, strict=True):
            self._store.keep_output(node, output)
        self._waypoints |= {node for node in plan.nodes if node.snapshot and not node.landmark}

    def _answer(self, task: _TreeTask) -> None:
        for index, end in list(task.ends.items()):
            if end.output is not None:
                prompt = task.prompts[index]
                if self.head and prompt.questions:
                    rows = [node.rows for node in end.lineage() if node.rows is not None]
                    reading = Reading(self.head(torch.cat(rows[::-1]), prompt.ids, prompt.questions).numpy())
                elif prompt.whole_vocabulary:
                    reading = Reading.of_vocabulary(self.decoder.logits(end.output[None])[0].numpy(), prompt)
                else:
                    reading = Reading(self.decoder.logits(end.output[None], prompt.labels)[0].numpy())
                task.readings[index] = reading
                self._tree.release(task.ends.pop(index))

    def _trim(self) -> None:
        """Bring the cache back within its budget."""
        store = self._store
        for node in [node for node in self._waypoints if not needs_state(node)]:
            self._waypoints.remove(node)
            if not node.landmark:
                store.drop_snapshot(node)
        self._gallery.trim()
        while store.over_budget(self._gallery.used_bytes) and self._tree.idle:
            store.drop(self._tree.evict())
        if not self._tasks and (store.slots.overgrown or store.snapshots.overgrown):
            self.clear_cache()
