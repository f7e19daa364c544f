"""`adjudge batch`."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from adjudge.cli.options import Json, ModelChoice, takes_model
from adjudge.cli.terminal import say

if TYPE_CHECKING:
    from adjudge.batch import Progress, Summary

LOG_SECONDS = 30  # between lines of progress where there is no terminal

# How a table is read, for every command that reads one.
TableFile = Annotated[Path, typer.Argument(metavar="FILE", help="CSV, TSV, Excel, JSON, JSON Lines or Parquet.")]
QuestionsFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The questions, as JSON or YAML. Not needed for whole requests.")
]
StateColumns = Annotated[
    list[str] | None, typer.Option(metavar="COLUMN", help="A column that the model reads. Can be repeated.")
]
ImageColumns = Annotated[
    list[str] | None, typer.Option(metavar="COLUMN", help="A column of image paths, relative to the table.")
]
NoHeader = Annotated[bool, typer.Option("--no-header", help="The first row is data; columns are column1, column2...")]
Sheet = Annotated[str | None, typer.Option(metavar="NAME", help="The worksheet, or the array of a JSON object.")]
Separator = Annotated[str | None, typer.Option(metavar="CHARACTER", help="Default: by the file's first lines.")]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="Needed for code pages, such as windows-1252.")]


@takes_model()
def batch(
    file: TableFile,
    *,
    questions: QuestionsFile = None,
    output: Annotated[Path, typer.Option(metavar="FILE", help="A .csv, .tsv, .parquet or .jsonl file.")],
    state: StateColumns = None,
    image: ImageColumns = None,
    no_header: NoHeader = False,
    sheet: Sheet = None,
    separator: Separator = None,
    encoding: Encoding = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the results of a different job.")] = False,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on Ray: host:port, auto or local.")] = None,
    workers: Annotated[int | None, typer.Option(help="On Ray. Default: one for each GPU, or each node.")] = None,
    as_json: Json = False,
    model: ModelChoice,
) -> None:
    """Answer every row of a table. The same command resumes an interrupted run.

    The exit status is 1 if some rows could not be answered.
    """
    try:
        from adjudge.batch import run

        with redirect_stdout(sys.stderr), _progress() as progress:  # Ray prints news of lost workers
            summary = run(
                file,
                questions,
                output=output,
                state=state or (),
                image=image or (),
                header=not no_header,
                sheet=sheet,
                separator=separator,
                encoding=encoding,
                overwrite=overwrite,
                ray=ray,
                workers=workers,
                progress=progress,
                model=model.name,
                **model.options,
            )
    except KeyboardInterrupt:
        say("Interrupted. Finished rows are saved; run the same command to go on.")
        raise typer.Exit(130) from None
    _report(summary, output)
    if as_json:
        typer.echo(json.dumps(asdict(summary), indent=2))
    if summary.failed:
        raise typer.Exit(1)


def _report(summary: "Summary", output: Path) -> None:
    notes = [
        f"read {', '.join(summary.state)}" if summary.state else "",
        f"{summary.resumed:,} from an earlier run" if summary.resumed else "",
        f"{summary.duplicates:,} duplicated" if summary.duplicates else "",
    ]
    details = f" ({'; '.join(filter(None, notes))})" if any(notes) else ""
    say(f"Answered {summary.rows - summary.failed:,} of {summary.rows:,} rows into {output}{details}.")
    if summary.failed:
        say(f"{summary.failed:,} failed. The column {summary.error_column} says why, such as:")
        for reason, place in summary.reasons.items():
            say(f"  {place}: {reason[:300]}")


@contextmanager
def _progress() -> Iterator["Progress"]:
    """A bar on a terminal, and a line now and then in a log. The rate leaves out rows done earlier."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    bar = Progress(BarColumn(), TextColumn("{task.description}"), console=Console(stderr=True), refresh_per_second=2)
    task, terminal = bar.add_task(""), sys.stderr.isatty()
    start: tuple[float, int] | None = None
    shown = 0.0

    def show(done: int, total: int) -> None:
        nonlocal start, shown
        now, status = time.monotonic(), f"{done:,}/{total:,} rows"
        if start is None:
            start, shown = (now, done), now
            if terminal:
                bar.start()
        elif rate := (done - start[1]) / max(now - start[0], 1e-9):
            left = timedelta(seconds=round((total - done) / rate))
            status += f", {rate:,.{1 if rate >= 1 else 3}f} a second, {left} left"
        if terminal:
            bar.update(task, completed=done, total=total, description=status)
        elif now - shown >= LOG_SECONDS:
            shown = now
            say(status)

    try:
        yield show
    finally:
        if terminal and start:
            bar.stop()
