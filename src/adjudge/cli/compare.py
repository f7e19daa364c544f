"""`adjudge compare`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from adjudge.cli.options import Json
from adjudge.cli.outputs import check_outputs
from adjudge.errors import RequestError
from adjudge.settings import Precision

_SIDE = "A logits file (.npy, .safetensors or raw float32), or a model."
_Saved = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Save this side's logits. The ending picks the format.")
]


def _ids(given: str) -> list[int]:
    """A list as JSON, Python or llama.cpp's tools print it, or a file that holds one."""
    words = given.translate(str.maketrans("[],", "   ")).split()
    if words and all(word.isdecimal() for word in words):
        return [int(word) for word in words]
    raise RequestError("--tokens takes whole numbers, separated by commas or spaces, or @FILE")


def _or_file(value: str) -> str:
    try:
        return Path(value[1:]).read_bytes().decode("utf-8-sig") if value.startswith("@") else value
    except (OSError, UnicodeDecodeError) as error:
        raise RequestError(f"cannot read {value[1:]}: {error}") from error


def compare(
    oracle: Annotated[str, typer.Argument(help=f"{_SIDE} A model runs in float32, through transformers.")],
    runtime: Annotated[str, typer.Argument(help=_SIDE)],
    text: Annotated[str | None, typer.Option(help="The text that a model runs, or @FILE.")] = None,
    tokens: Annotated[str | None, typer.Option(metavar="1,2,3", help="The token ids, or @FILE.")] = None,
    vocab_size: Annotated[int | None, typer.Option(min=1, help="The length of a raw file's rows.")] = None,
    tensor: Annotated[str | None, typer.Option(help="Which tensor of a safetensors file, if it holds several.")] = None,
    oracle_cache: Annotated[
        Literal["f32", "f16"], typer.Option(help="With f16, the oracle rounds its keys and values.")
    ] = "f32",
    save_oracle: _Saved = None,
    save_runtime: _Saved = None,
    max_kl: Annotated[float | None, typer.Option(help="A position diverges above this KL. Default: 0.001.")] = None,
    max_layer_error: Annotated[
        float | None, typer.Option(help="A layer diverges above this relative error. Default: by the precision.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Exit with 1 if anything diverges.")] = False,
    every: Annotated[bool, typer.Option("--all", help="Show every position, with both top tens.")] = False,
    as_json: Json = False,
    precision: Annotated[Precision, typer.Option(help="The runtime's arithmetic.")] = "auto",
    device: Annotated[str, typer.Option(help="Where the runtime computes.")] = "auto",
    threads: Annotated[int | None, typer.Option(help="Default: one for each core.")] = None,
) -> None:
    """Compare two sets of logits, position by position, to find where a port goes wrong."""
    from adjudge.cli.divergence import show
    from adjudge.compare import run_compare

    listed = [value[1:] for value in (text, tokens) if value and value.startswith("@")]
    check_outputs([save_oracle, save_runtime], [oracle, runtime, *listed])
    result = run_compare(
        oracle,
        runtime,
        text=None if text is None else _or_file(text),
        tokens=None if tokens is None else _ids(_or_file(tokens)),
        vocab_size=vocab_size,
        tensor=tensor,
        oracle_cache=oracle_cache,
        save_oracle=save_oracle,
        save_runtime=save_runtime,
        max_kl=max_kl,
        max_layer_error=max_layer_error,
        precision=precision,
        device=device,
        threads=threads,
    )
    if as_json:
        typer.echo(result.model_dump_json(indent=1).encode())
    else:
        show(result, every)
    raise typer.Exit(1 if check and result.diverges else 0)
