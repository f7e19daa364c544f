"""The options that commands share, declared once."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from adjudge.cli.terminal import say
from adjudge.settings import DEFAULT_MODEL, Effort, ImageSize, Precision, Settings

if TYPE_CHECKING:
    from adjudge.decider import Decider

Command = Callable[..., None]

Json = Annotated[bool, typer.Option("--json", help="Write the result as JSON.")]

_MODEL = Annotated[
    str, typer.Option(help="A Hugging Face id (@revision optional), a folder, a .gguf, or transformers:ID.")
]
# One for each field of Settings, which holds the defaults.
_SETTINGS: dict[str, Any] = {
    "protocol": Annotated[
        str | None, typer.Option(help="How to ask: openjev, apus, clef, h2o or chat. Default: by the model's files.")
    ],
    "precision": Annotated[Precision, typer.Option(help="The arithmetic.")],
    "device": Annotated[str, typer.Option(help="Where to compute.")],
    "threads": Annotated[int | None, typer.Option(help="Default: one for each core.")],
    "effort": Annotated[Effort, typer.Option(help="With low, an APUS model stops after 16 layers.")],
    "rotations": Annotated[int, typer.Option(help="Average over up to this many rotations of the options.")],
    "image_size": Annotated[ImageSize, typer.Option(help="Read images at their own size, or as 256 or 448 squares.")],
    "max_tokens": Annotated[int | None, typer.Option(help="Refuse longer prompts. Default: the model's limit.")],
    "cache_mb": Annotated[int | None, typer.Option(help="The prefix cache's budget in MiB. Default: 1024; GGUF 384.")],
}


@dataclass(frozen=True)
class ModelChoice:
    """The arguments of `adjudge.load`, as the user gave them."""

    name: str
    options: dict[str, Any]

    def load(self, **overrides: Any) -> "Decider":
        from adjudge.loading import load

        decider = load(self.name, **self.options | overrides)
        if self.name == DEFAULT_MODEL and sys.stderr.isatty():
            say("This is a small general model. For real work, try --model apus-ailab/APUS-OpenJev-v1-4B (Apache-2.0).")
        return decider


def takes_model(*names: str) -> Callable[[Command], Command]:
    """Give a command --model and the named settings (default: all). They arrive as its keyword argument `model`."""

    def decorate(command: Command) -> Command:
        settings = names or tuple(_SETTINGS)

        @functools.wraps(command)
        def wrapper(model: str, **arguments: Any) -> None:
            options = {name: arguments.pop(name) for name in settings}
            Settings(**options)  # refuse a bad value before any slow work
            command(model=ModelChoice(model, options), **arguments)

        shared = {"model": (_MODEL, DEFAULT_MODEL)} | {n: (_SETTINGS[n], getattr(Settings, n)) for n in settings}
        parameters = [p for p in inspect.signature(command).parameters.values() if p.name != "model"] + [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)
            for name, (annotation, default) in shared.items()
        ]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate
