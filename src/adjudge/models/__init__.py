"""The native engine's architectures, by the `model_type` of their config."""

from typing import Any

from pydantic import ValidationError

from adjudge.errors import ModelError
from adjudge.models.config import Config
from adjudge.models.llama import Llama, Qwen2, Qwen3
from adjudge.models.qwen35 import Qwen35

ARCHITECTURES: dict[str, type[Config]] = {
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35,
}


def read_config(name: str, config: dict[str, Any]) -> Config:
    """Understand all of a config.json that affects the forward pass, or refuse it."""
    hint = f"transformers:{name} may run it"
    if (architecture := ARCHITECTURES.get(str(config.get("model_type")))) is None:
        known = ", ".join(ARCHITECTURES)
        raise ModelError(
            f"{name} has model_type {config.get('model_type')!r}, and the native engine runs {known}; {hint}"
        )
    try:
        return architecture.model_validate(config)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        if first["loc"]:
            found = "" if first["type"] == "missing" else f" is {first['input']!r}"
            reason = f"{'.'.join(map(str, first['loc']))}{found}: {reason}"
        raise ModelError(f"the native engine cannot honour config.json of {name} ({reason}); {hint}") from error
