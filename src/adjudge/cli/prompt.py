"""`adjudge prompt`."""

import json

import typer

from adjudge.cli.options import Json, ModelChoice, takes_model
from adjudge.cli.requests import ImageFiles, RequestFile, read_request, with_images
from adjudge.cli.terminal import printable, say
from adjudge.settings import Settings


@takes_model("protocol", "rotations", "image_size")
def prompt(file: RequestFile = None, *, image: ImageFiles = None, as_json: Json = False, model: ModelChoice) -> None:
    """Show what the model would read. Needs no weights.

    For a menu too large for one prompt this is the first round; the last depends on its winners.
    """
    from adjudge.decider import begin
    from adjudge.loading import find_checkpoint
    from adjudge.protocols import open_protocol

    request = with_images(read_request(file), image)
    protocol = open_protocol(find_checkpoint(model.name), Settings(**model.options))
    prompts = next(begin(protocol, request))
    texts = [protocol.tokenizer.decode(one.ids) for one in prompts]
    if as_json:
        listed = [{"text": text, "ids": one.ids.tolist()} for text, one in zip(texts, prompts, strict=True)]
        typer.echo(json.dumps({"prompts": listed}, ensure_ascii=False).encode())
        return
    for number, (text, one) in enumerate(zip(texts, prompts, strict=True), 1):
        say(f"--- prompt {number} of {len(prompts)}: {len(one):,} tokens, protocol {protocol.name} ---")
        typer.echo(printable(text))
