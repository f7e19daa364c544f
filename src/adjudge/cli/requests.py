"""A request as the command line takes it: a file, standard input, or flags."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from adjudge.errors import RequestError

if TYPE_CHECKING:
    from adjudge.schema import Request

RequestFile = Annotated[
    Path | None, typer.Argument(metavar="[REQUEST.json]", help="A System One request. Default: standard input.")
]
ImageFiles = Annotated[
    list[Path] | None, typer.Option("--image", metavar="FILE", help="An image to show the model. Can be repeated.")
]


def with_images(request: "Request", files: list[Path] | None) -> "Request":
    return request.model_copy(update={"images": [*(request.images or ()), *files]}) if files else request


def read_request(file: Path | None) -> "Request":
    from adjudge.schema import as_request, parse_json

    if file is None or str(file) == "-":
        if file is None and sys.stdin.isatty():
            raise RequestError("no request: name a file or pipe one in; --help shows the other ways")
        return as_request(parse_json(sys.stdin.buffer.read(), "standard input"))
    try:
        return as_request(parse_json(file.read_bytes(), str(file)))
    except OSError as error:
        raise RequestError(f"cannot read {file}: {error.strerror}") from error


def quick_request(
    state: str | None, choices: list[str], options: list[str], scores: list[str], levels: list[str], nouls: list[str]
) -> "Request":
    """Each question's id is its type; a second --noul is `noul2`."""
    from adjudge.schema import as_request

    if state is None:
        raise RequestError("a quick question needs --state or --image")
    questions: dict[str, Any] = {}
    for kind, asked, flag, given in (("choice", choices, "--option", options), ("score", scores, "--level", levels)):
        if len(asked) > 1:
            raise RequestError(f"give --{kind} once; a request file can hold any number")
        if bool(asked) != bool(given):
            raise RequestError(f"--{kind} and {flag} go together")
    if choices:
        criteria: dict[str, str | None] = {}
        for name, _, description in (option.partition("=") for option in options):
            if name in criteria:
                raise RequestError(f"--option {name} is repeated")
            criteria[name] = description or None
        questions["choice"] = {"type": "choice", "instructions": choices[0], "criteria": criteria}
    if scores:
        questions["score"] = {"type": "score", "instructions": scores[0], "criteria": levels}
    for number, instructions in enumerate(nouls, 1):
        questions[f"noul{number if number > 1 else ''}"] = {"type": "noul", "instructions": instructions}
    if not questions:
        raise RequestError("there is no question: give --choice, --score or --noul")
    if state == "-":
        try:
            state = sys.stdin.buffer.read().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise RequestError(f"standard input is not UTF-8 text: {error}") from error
    return as_request({"state": state, "questions": questions})
