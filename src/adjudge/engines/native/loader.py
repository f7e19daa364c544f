"""From a checkpoint to a running native engine: checks first, then the weights."""

import math
import warnings
from collections import Counter

import torch

from adjudge.checkpoint import Checkpoint
from adjudge.engines.native.engine import KERNEL_LOCK, NativeEngine
from adjudge.errors import AdjudgeWarning, ModelError
from adjudge.kernels.base import Kernels
from adjudge.kernels.cpu.kernels import CpuKernels
from adjudge.kernels.cpu.target import DOT16
from adjudge.memory import available_memory, require_memory
from adjudge.models import read_config
from adjudge.models.config import Config
from adjudge.models.decoder import EMBEDDING, HEAD, Decoder, tensor_shapes
from adjudge.settings import Settings
from adjudge.weights.safetensors import SafetensorsWeights


def open_engine(checkpoint: Checkpoint, settings: Settings, depth: int | None) -> NativeEngine:
    if settings.device not in ("auto", "cpu"):
        hint = f"transformers:{checkpoint.name} takes any PyTorch device"
        raise ModelError(f"the native engine runs on cpu, not {settings.device!r}; {hint}")
    try:
        engine = NativeEngine(
            load_decoder(checkpoint, settings, depth), settings.cache_mb * 2**20, checkpoint=checkpoint
        )
        # No more than the weights take, so that a small model stays small until its cache is used.
        weights = 2 * sum(map(math.prod, tensor_shapes(engine.decoder.config, len(engine.decoder.layers)).values()))
        engine.page_in(min(weights, available_memory() // 2))
        return engine
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or "allocate memory" in str(error):
            raise ModelError(f"{checkpoint.name} and a cache of {settings.cache_mb} MB do not fit in memory") from error
        raise


def load_decoder(
    checkpoint: Checkpoint, settings: Settings, depth: int | None = None, kernels: Kernels | None = None
) -> Decoder:
    """The model on the given kernels; by default, on the tuned ones that the settings ask for."""
    config = read_config(checkpoint.name, checkpoint.config)
    depth = depth or config.num_hidden_layers
    if depth > config.num_hidden_layers:
        raise ModelError(f"low effort runs {depth} layers; {checkpoint.name} has {config.num_hidden_layers}")
    shapes = tensor_shapes(config, depth)
    resident = {name: math.prod(shape) for name, shape in shapes.items() if name not in (EMBEDDING, HEAD)}
    require_memory(checkpoint.name, 2 * sum(resident.values()))  # the least that it can take, before any download

    weights = SafetensorsWeights(checkpoint)
    dtypes = {name: weights.dtype(name, shape) for name, shape in shapes.items()}
    config = _account_for_the_rest(config, weights)
    sizes: Counter[torch.dtype] = Counter()
    for name, size in resident.items():
        sizes[dtypes[name]] += size
    if kernels is None:
        precision = _precision(settings, stored=sizes.most_common(1)[0][0])
        kernels = CpuKernels(precision, settings.threads or torch.get_num_threads())
    if kernels.precision == "float32":
        require_memory(checkpoint.name, sum(size * dtype.itemsize for dtype, size in sizes.items()))
    if settings.threads:
        torch.set_num_threads(settings.threads)
    with KERNEL_LOCK:
        kernels.begin()
        return Decoder(config, weights, kernels, depth)


def _account_for_the_rest(config: Config, weights: SafetensorsWeights) -> Config:
    """Refuse tensors that the forward pass would ignore. As in transformers, a stored head is used even if tied."""
    if unused := set(weights) - set(tensor_shapes(config, config.num_hidden_layers)) - {HEAD}:
        raise ModelError(f"{weights.name} holds {min(unused)}, which its config does not account for")
    if HEAD in set(weights):
        weights.dtype(HEAD, (config.vocab_size, config.hidden_size))
        return config.model_copy(update={"tie_word_embeddings": False})
    return config


def _precision(settings: Settings, stored: torch.dtype) -> str:
    """`auto` never rounds weights to bfloat16, which would about double the error."""
    if settings.precision == "auto":
        return "bfloat16" if DOT16 and stored == torch.bfloat16 else "float32"
    if settings.precision == "bfloat16" and not DOT16:
        warnings.warn("this processor lacks AVX-512 BF16, so the arithmetic is float32", AdjudgeWarning, stacklevel=2)
        return "float32"
    return settings.precision
