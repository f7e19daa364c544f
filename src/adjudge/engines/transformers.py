"""One plain forward pass per prompt through transformers: the oracle, and the way other architectures run.

It shares no forward code with the native engine.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch

from adjudge.checkpoint import Checkpoint
from adjudge.engines.base import TRACE_ROWS, Engine, Task, Trace
from adjudge.errors import AdjudgeError, InferenceError, ModelError, needs_extra
from adjudge.memory import require_memory
from adjudge.prompts import Ids, Prompt, Reading
from adjudge.settings import Settings

with needs_extra("transformers"):
    import transformers


class _HalfCache(transformers.DynamicCache):
    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().update(keys.half().to(keys.dtype), values.half().to(values.dtype), *args, **kwargs)


class TransformersEngine(Engine):
    name = "transformers"

    def __init__(self, model: Any) -> None:
        self.model = model
        self.precision = str(model.dtype).removeprefix("torch.")
        self.device = str(model.device)
        self.context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        accepted = inspect.signature(model.forward).parameters
        self._options = {key: value for key, value in (("use_cache", False), ("logits_to_keep", 1)) if key in accepted}
        self._tasks: list[Task] = []

    def submit(self, prompts: Sequence[Prompt]) -> Task:
        self._tasks.append(task := Task(prompts))
        return task

    def step(self) -> list[Task]:
        """Run one prompt. Tasks take turns."""
        if not self._tasks:
            return []
        task = self._tasks[0]
        index = len(task.readings)
        task.readings[index] = self._read(task.prompts[index])
        self._tasks.remove(task)
        if task.done:
            return [task]
        self._tasks.append(task)
        return []

    def cancel(self, task: Task) -> None:
        if task in self._tasks:
            self._tasks.remove(task)

    def trace(self, ids: Ids, half_cache: bool = False) -> Trace:
        """The decoder runs once. The model's own forward then applies the head, and any capping, piece by piece."""
        if int(ids.max()) >= (size := self.model.get_input_embeddings().num_embeddings):
            raise ModelError(f"the token id {ids.max()} is too high: the model has {size} tokens")
        decoder, accepted = self.model.get_decoder(), inspect.signature(self.model.forward).parameters
        cache_argument = next((name for name in ("cache", "past_key_values") if name in accepted), None)
        if half_cache and not cache_argument:
            raise ModelError("this architecture has no keys and values to round")

        @torch.inference_mode()
        def forward(**options: Any) -> Any:
            if half_cache:
                options |= {str(cache_argument): _HalfCache(config=self.model.config), "use_cache": True}
            try:
                return self.model(input_ids=torch.from_numpy(ids).long()[None].to(self.device), **options)
            except (RuntimeError, IndexError, MemoryError) as error:
                raise InferenceError(f"transformers failed on {len(ids):,} tokens: {error}") from error

        decoded: list[Any] = []
        with decoder.register_forward_hook(lambda _module, _inputs, output: decoded.append(output)):
            whole = forward(**self._options, output_hidden_states=True)

        def logits() -> Iterator[Any]:
            if "logits_to_keep" not in self._options:
                yield whole.logits[0].float().cpu().numpy()
                return
            for positions in torch.arange(len(ids)).split(TRACE_ROWS):
                with patch.object(decoder, "forward", lambda *_, **__: decoded[0]):
                    piece = forward(**self._options | {"logits_to_keep": positions})
                yield piece.logits[0].float().cpu().numpy()

        return Trace([state.reshape(len(ids), -1).float().cpu().numpy() for state in whole.hidden_states], logits())

    @torch.inference_mode()
    def _read(self, prompt: Prompt) -> Reading:
        ids = torch.from_numpy(prompt.ids).long()[None].to(self.device)
        self.computed_tokens += len(prompt)
        try:
            logits = self.model(input_ids=ids, **self._options).logits[0, -1]
            return Reading.of_vocabulary(logits.float().cpu().numpy(), prompt)
        except (RuntimeError, IndexError, MemoryError) as error:
            raise InferenceError(f"transformers failed on a prompt of {len(prompt):,} tokens: {error}") from error


def _load(checkpoint: Checkpoint, dtype: torch.dtype, depth: int | None) -> Any:
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    if depth is not None:
        text = config.get_text_config()
        if depth > text.num_hidden_layers:
            raise ModelError(f"low effort runs {depth} layers; {checkpoint.name} has {text.num_hidden_layers}")
        text.num_hidden_layers = depth
        if getattr(text, "layer_types", None):
            text.layer_types = text.layer_types[:depth]
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    require_memory(checkpoint.name, outline.num_parameters() * dtype.itemsize)
    checkpoint.weight_files()
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint.folder,
        config=config,
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if report["missing_keys"]:  # transformers would fill them with random numbers
        raise ModelError(f"{checkpoint.name} lacks the tensor {min(report['missing_keys'])}")
    return model.eval()


def open_engine(checkpoint: Checkpoint, settings: Settings, depth: int | None) -> TransformersEngine:
    """`auto` precision is float32 here, since this engine is the reference."""
    if not checkpoint.config.get("model_type"):
        raise ModelError(f"config.json of {checkpoint.name} has no model_type")
    if settings.threads:
        torch.set_num_threads(settings.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = _load(checkpoint, torch.bfloat16 if settings.precision == "bfloat16" else torch.float32, depth)
        return TransformersEngine(model.to("cpu" if settings.device == "auto" else settings.device))
    except AdjudgeError:
        raise
    except Exception as error:  # a broken checkpoint fails in many ways, with no common type
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"transformers cannot load {checkpoint.name}: {reason}") from error
