"""`adjudge quantize`."""

import json
import re
import signal
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from adjudge.cli.options import Json, ModelChoice, takes_model
from adjudge.cli.terminal import printable, say
from adjudge.errors import RequestError
from adjudge.settings import Scheme

if TYPE_CHECKING:
    from adjudge.quantize import Outcome


@takes_model("protocol", "threads")
def quantize(
    *,
    output: Annotated[Path, typer.Option(help="The new folder.")],
    scheme: Annotated[
        Scheme, typer.Option(help="int8-block32 is the faithful one, int8 the fast one.")
    ] = "int8-block32",
    head: Annotated[bool, typer.Option(help="Quantise the output embedding too.")] = False,
    keep: Annotated[str, typer.Option(metavar="0-3,7", help="Layers that stay in 16 bits.")] = "",
    budget: Annotated[bool, typer.Option("--budget", help="Keep as few layers as meet the gate's limits.")] = False,
    max_dp: Annotated[float | None, typer.Option(help="The budget's limit of the largest |dp|.")] = None,
    mean_dp: Annotated[float | None, typer.Option(help="The budget's limit of the mean |dp|.")] = None,
    requests: Annotated[Path | None, typer.Option(help="Requests for the budget. Default: the gate's own.")] = None,
    as_json: Json = False,
    model: ModelChoice,
) -> None:
    """Write an int8 model, optionally to a stated error."""
    layers = _parse_layers(keep)
    from adjudge import quantize as api
    from adjudge.gate import Limits

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the unfinished folder is removed
    given = {name: value for name, value in (("max_dp", max_dp), ("mean_dp", mean_dp)) if value is not None}
    limits = Limits(**given) if budget or given else None
    choices: dict[str, Any] = {"scheme": scheme, "head": head, "keep": layers, "limits": limits, "requests": requests}
    try:
        outcome = api.quantize(model.name, output=output, progress=_progress, **choices | model.options)
    except api.BudgetMissed as missed:
        _show(missed.outcome, None, as_json)
        say(f"{missed}; nothing was written")
        raise typer.Exit(1) from None
    _show(outcome, output, as_json)


def _parse_layers(text: str) -> list[int]:
    layers: list[int] = []
    for piece in filter(None, text.replace(" ", "").split(",")):
        match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", piece)
        if not match or not (named := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise RequestError(f"--keep takes layer numbers and ranges, such as 0-3,7, not {piece!r}")
        layers += named
    return layers


def _progress(steps: range, title: str) -> Iterable[int]:
    from rich.console import Console
    from rich.progress import track

    return track(steps, title, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())


def _show(outcome: "Outcome", output: Path | None, as_json: bool) -> None:
    report = outcome.report
    if as_json:
        gate = report is not None and report.model_dump(include={"result", "mean_abs_dp", "max_abs_dp"})
        shown = vars(outcome) | {"mixes": [mix._asdict() for mix in outcome.mixes], "report": gate or None}
        typer.echo(json.dumps({"output": output and str(output)} | shown, indent=2))
        return
    if outcome.mixes:
        typer.echo("On the tuning requests:\n16-bit layers  mean |dp|  largest |dp|     size  tokens/s")
    for kept, mean, largest, size, speed in outcome.mixes:
        typer.echo(f"{len(kept):13}  {mean:9.4f}  {largest:12.4f}  {size / 1e9:4.2f} GB  {speed:8,.0f}")
    if report is not None:
        figures = f"mean |dp| {report.mean_abs_dp or 0:.4f}, largest {report.max_abs_dp or 0:.4f}"
        failed = f" ({', '.join(report.failed)})" if report.failed else ""
        typer.echo(f"On the held-out requests, attempt {outcome.attempts}: {report.result}{failed}, {figures}")
    if output:
        kept_text = ", ".join(map(str, outcome.layers_in_16_bits)) or "none"
        sizes = f"{outcome.bytes / 1e9:.2f} GB, from {outcome.source_bytes / 1e9:.2f} GB"
        typer.echo(printable(f"Wrote {output}: {sizes}. Layers in 16 bits: {kept_text}."))
