"""One plain forward pass per prompt through transformers: the oracle, and the way other architectures run.

It shares no forward code with the native engine.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from adjudge.checkpoint import Checkpoint
from adjudge.engines.base import Engine, Task
from adjudge.errors import AdjudgeError, InferenceError, ModelError, needs_extra
from adjudge.memory import require_memory
from adjudge.prompts import Prompt, Reading
from adjudge.settings import Settings

with needs_extra("transformers"):
    import transformers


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
