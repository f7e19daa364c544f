"""A comparison of logits in the terminal. Bars are logarithmic, so that a jump stands out wherever it starts."""

import math

from rich.console import Console
from rich.table import Table
from rich.text import Text

from adjudge.compare.results import Comparison, Position

LISTED = 40  # positions; of more, the telling ones are picked
CONTEXT = 4  # positions on either side of the first that diverges
JUMP = 100  # a rise by this factor above all earlier positions is pointed out
FLOOR = 1e-10  # where the bars begin
STEPS = 2  # a bar's characters for each factor of ten


def _figure(value: float | None, form: str = ".2e") -> str:
    return "-" if value is None else format(value, form)


def _bar(console: Console, value: float | None, diverges: bool) -> Text:
    if value is None:
        return Text("not finite", "bold red")
    length = round(STEPS * math.log10(min(max(value, FLOOR), 1.0) / FLOOR))
    return Text(("█" if console.encoding.startswith("utf") else "#") * length, "red" if diverges else "green")


def _table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("", overflow="crop")
    return table


def _telling(result: Comparison) -> list[Position]:
    """The start, the surroundings of the first divergence, the worst positions, and the end."""
    positions = result.positions
    if len(positions) <= LISTED:
        return positions
    picked = {*range(CONTEXT), len(positions) - 1}
    picked |= {one.position for one in sorted(positions, key=lambda one: -one.kl)[:5]}
    for centre in (result.first_divergent_position, result.first_argmax_disagreement):
        if centre is not None:
            picked |= set(range(centre - CONTEXT, centre + CONTEXT + 1))
    return [one for one in positions if one.position in picked]


def _positions(console: Console, result: Comparison, shown: list[Position]) -> Table:
    table = _table("pos", "token", "argmax", "top 10", "cosine", "max diff", "KL o>r", "KL r>o")
    previous = -1
    for one in shown:
        if one.position > previous + 1:
            table.add_row("...")
        previous = one.position
        argmaxes = f"{one.oracle_argmax}{'=' if one.argmax_agrees else '/'}{one.runtime_argmax}"
        table.add_row(
            str(one.position),
            _figure(one.input_token, "d"),
            Text(argmaxes, "" if one.argmax_agrees else "bold red"),
            str(one.top10_overlap),
            _figure(one.centered_cosine, ".6f"),
            _figure(one.max_abs_logit_difference),
            _figure(one.kl_oracle_to_runtime),
            _figure(one.kl_runtime_to_oracle),
            _bar(console, one.kl if one.kl < math.inf else None, one.kl > result.max_kl),
        )
    return table


def _top_tens(one: Position) -> str:
    lists = {"oracle ": one.oracle_top10, "runtime": one.runtime_top10}
    return "\n".join(f"  top ten at {one.position}, {side} {' '.join(map(str, top))}" for side, top in lists.items())


def _position_verdict(result: Comparison) -> Text:
    if (first := result.first_divergent_position) is None:
        return Text(f"No position diverges: KL is at most {max(p.kl for p in result.positions):.2g}.", "bold green")
    kl, before = result.positions[first].kl, max((one.kl for one in result.positions[:first]), default=None)
    how = f"KL is {kl:.2g}"
    if kl == math.inf:
        how = "its logits are not finite"
    elif before is not None and kl > JUMP * before:
        how = f"KL jumps from {before:.2g} to {kl:.2g}" + (f" ({kl / before:,.0f} times)" if before > FLOOR else "")
    count = sum(one.kl > result.max_kl for one in result.positions)
    tally = f"{count:,} of {len(result.positions):,} are over {result.max_kl:g}"
    return Text(f"First divergence at position {first}: {how}. {tally}.", "bold red")


def _layers(console: Console, result: Comparison) -> None:
    table = _table("after", "error", "at pos")
    for one in result.layers:
        bar = _bar(console, one.relative_error, one.diverges)
        table.add_row(one.name, _figure(one.relative_error), str(one.position), bar)
    console.print(table, "")
    if first := next((one for one in result.layers if one.diverges), None):
        error = "not finite" if first.relative_error is None else f"off by {first.relative_error:.2g}"
        console.print(f"First divergence after {first.name}: the hidden state is {error}.", style="bold red")
    else:
        console.print(f"No hidden state diverges: all are within {result.max_layer_error:g}.", style="bold green")


def show(result: Comparison, every: bool = False) -> None:
    console = Console(highlight=False, markup=False)
    console.width = max(console.width, 100)  # narrower, the figures would be cut
    console.print(_positions(console, result, result.positions if every else _telling(result)))
    console.print()
    for one in result.positions:
        if every or one.position == result.first_divergent_position:
            console.print(_top_tens(one), soft_wrap=True)
    agreeing = sum(one.argmax_agrees for one in result.positions)
    console.print(
        f"{len(result.positions):,} positions of {result.vocab_size:,} logits; {agreeing:,} argmaxes agree\n"
        f"Largest difference {_figure(result.max_abs_logit_difference, '.4g')}, RMSE {_figure(result.rmse, '.4g')}\n"
        f"Oracle  SHA-256 {result.oracle_logits_sha256}\nRuntime SHA-256 {result.runtime_logits_sha256}\n"
    )
    if result.layers:
        _layers(console, result)
    console.print(_position_verdict(result), soft_wrap=True)
