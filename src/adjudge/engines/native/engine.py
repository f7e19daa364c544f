"""The native engine's main loop: choose a block, run it, answer the prompts that it completes."""

import threading
from collections.abc import Sequence

import torch

from adjudge.engines.base import Engine, Task, Trace
from adjudge.engines.native.mixer import TreeMixer
from adjudge.engines.native.plan import Plan, needs_state
from adjudge.engines.native.store import Store
from adjudge.engines.native.trace import trace
from adjudge.engines.native.tree import Node, Tree
from adjudge.errors import InferenceError, ModelError
from adjudge.models.decoder import Decoder
from adjudge.prompts import Ids, Prompt, Reading

BLOCK_TOKENS = 512

# Some of Numba's threading layers abort the process if two threads launch kernels at once.
KERNEL_LOCK = threading.RLock()


class _TreeTask(Task):
    def __init__(self, prompts: Sequence[Prompt], deadline: int) -> None:
        super().__init__(prompts)
        self.deadline = deadline
        self.ends: dict[int, Node] = {}  # of the unanswered prompts, in depth-first order


class NativeEngine(Engine):
    """Tasks run in order of deadline: the tokens computed when they arrived, plus their own size.

    So a short task overtakes a long one, and no task waits for ever.
    """

    name = "native"
    device = "cpu"

    def __init__(self, decoder: Decoder, cache_bytes: int, block_tokens: int = BLOCK_TOKENS) -> None:
        self.decoder = decoder
        self.precision, self.exact = decoder.kernels.precision, decoder.kernels.exact
        self.context = decoder.config.max_position_embeddings
        self._cache_bytes, self._block_tokens = cache_bytes, block_tokens
        self._tasks: dict[Task, _TreeTask] = {}
        self.clear_cache()

    @property
    def cached_bytes(self) -> int:
        return self._store.used_bytes

    def clear_cache(self) -> None:
        """Forget all that was computed. Prompts in flight start again."""
        mixings = [layer.mixing for layer in self.decoder.layers]
        self._tree = Tree()
        self._store = Store(self.decoder.kernels, mixings, self._cache_bytes, self._block_tokens)
        self._waypoints: set[Node] = set()  # nodes whose state is kept only for prompts in flight
        for task in self._tasks.values():
            self._plant(task)

    def page_in(self, size: int) -> None:
        """Make up to `size` bytes of the empty cache resident. On a virtual machine, memory that is touched for
        the first time can add a tenth to a request's time."""
        for pool in (self._store.slots, self._store.snapshots):
            pool.page_in(min(size // (1 + self._store.recurrent), pool.budget))

    def submit(self, prompts: Sequence[Prompt]) -> Task:
        prefixes = {id(prompt.prefix): prompt.prefix for prompt in prompts}.values()
        pieces = [*prefixes, *(prompt.rest for prompt in prompts)]
        highest = max(*(int(ids.max(initial=0)) for ids in pieces), *(max(p.labels, default=0) for p in prompts))
        if highest >= (size := self.decoder.config.vocab_size):
            raise ModelError(f"the tokenizer gave the id {highest}, and the model has only {size} tokens")
        task = _TreeTask(prompts, self.computed_tokens + sum(map(len, pieces)))
        self._plant(task)
        self._tasks[task] = task
        return task

    def cancel(self, task: Task) -> None:
        if known := self._tasks.pop(task, None):
            for end in known.ends.values():
                self._tree.release(end)
            self._trim()

    def step(self) -> list[Task]:
        tasks = sorted(self._tasks.values(), key=lambda task: task.deadline)
        try:
            with KERNEL_LOCK, torch.inference_mode():
                self.decoder.kernels.begin()
                ends = (end for task in tasks for end in task.ends.values())
                plan = Plan(self._tree, self._store.recurrent, ends, self._block_tokens)
                if plan.nodes:
                    self._run(plan)
                for task in tasks:
                    self._answer(task)
        except BaseException as error:  # Ctrl-C too: a half-written block must never be reused
            self.clear_cache()
            if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
                raise InferenceError("out of memory while computing; shorten the input or lower cache_mb") from error
            raise
        finished: list[Task] = [self._tasks.pop(task) for task in tasks if task.done]
        self._trim()
        return finished

    def trace(self, ids: Ids, half_cache: bool = False) -> Trace:
        if half_cache:
            raise ModelError("the native engine cannot round its keys and values to float16; transformers can")
        return trace(self.decoder, ids, KERNEL_LOCK)

    def _plant(self, task: _TreeTask) -> None:
        """Put the unanswered prompts in the tree."""
        stems: dict[int, Node] = {}
        task.ends = {}
        for index, prompt in sorted(enumerate(task.prompts), key=lambda item: item[1].rest.tobytes()):
            if index not in task.readings:
                if id(prompt.prefix) not in stems:
                    stems[id(prompt.prefix)] = self._tree.extend(self._tree.root, prompt.prefix)
                    stems[id(prompt.prefix)].landmark = True
                task.ends[index] = self._tree.extend(stems[id(prompt.prefix)], prompt.rest)
                self._tree.hold(task.ends[index])

    def _run(self, plan: Plan) -> None:
        tokens, block = plan.layout(self._store, self.decoder.frequencies)
        outputs = self.decoder(tokens, TreeMixer(self.decoder.kernels, self._store, block))
        self.computed_tokens += len(tokens)
        for node, output in zip(plan.reads, outputs, strict=True):
            self._store.keep_output(node, output)
        self._waypoints |= {node for node in plan.nodes if node.snapshot and not node.landmark}

    def _answer(self, task: _TreeTask) -> None:
        for index, end in list(task.ends.items()):
            if end.output is not None:
                prompt = task.prompts[index]
                if prompt.whole_vocabulary:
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
        while store.over_budget and self._tree.idle:
            store.drop(self._tree.evict())
        if not self._tasks and (store.slots.overgrown or store.snapshots.overgrown):
            self.clear_cache()
