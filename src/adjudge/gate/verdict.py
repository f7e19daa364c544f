"""A report in words, for the terminal and the page."""

from typing import NamedTuple

from adjudge.gate.arithmetic import CLOSE_CALL, Difference
from adjudge.gate.record import Source
from adjudge.gate.report import Diagnostics, Report

LISTED = 5  # of refusals and near ties; the report has them all

_STYLES = {"pass": "green", "fail": "bold red", "not run": "yellow"}


class Line(NamedTuple):
    head: str = ""
    rest: str = ""
    style: str = "bold"  # of the head


def _cost(source: Source) -> str:
    seconds = {"load": source.load_seconds, "forward passes": source.forward_seconds}
    parts = [f"{what} {value:.1f} s" for what, value in seconds.items() if value is not None]
    if source.peak_memory_bytes:
        parts.append(f"peak memory {source.peak_memory_bytes / 1e9:.1f} GB")
    return ", ".join(parts)


def _diagnostics(figures: Diagnostics) -> dict[str, str]:
    facts = {}
    if figures.max_abs_logit_difference is not None:
        facts["Logits"] = (
            f"largest difference {figures.max_abs_logit_difference:.3g} "
            f"({figures.max_abs_centered_logit_difference:.3g} centred), mean {figures.mean_abs_logit_difference:.3g}"
        )
    if figures.mean_label_mass:
        facts["Label mass"] = "; ".join(
            f"{side} mean {mean:.3f}, least {figures.min_label_mass[side]:.3f}"
            for side, mean in figures.mean_label_mass.items()
        )
    if figures.prompts_with_top_token:
        labels = figures.top_token_is_label
        facts["Top token"] = (
            f"the same in {figures.same_top_token} of {figures.prompts_with_top_token} prompts; "
            f"a label in {labels['oracle']} (oracle) and {labels['candidate']} (candidate)"
        )
    return facts


def facts(report: Report) -> dict[str, str]:
    """What is reported without deciding the verdict, by heading."""
    requests, summary = report.requests, report.summary
    shown = {"Requests": f"{requests.expected} expected, {requests.run} run, {len(requests.refused)} refused"}
    if summary:
        shown["Questions"] = f"{summary.questions}, of which {summary.questions - summary.same_answers} changed answer"
        shown["Margins"] = (
            f"smallest {summary.smallest_margin:.3g}; close calls (under {CLOSE_CALL:g}): {summary.close_calls}; "
            f"near ties (under {report.limits.near_tie:g}): {summary.near_ties}"
        )
    shown |= _diagnostics(report.diagnostics) | {"Prompt": report.prompt}
    return shown | {
        name: cost
        for name, side in (("Oracle", report.oracle), ("Candidate", report.candidate))
        if (cost := _cost(side))
    }


def _question(row: Difference) -> str:
    answers = f"both {row.answer!r}" if row.agrees else f"{row.oracle_answer!r} became {row.answer!r}"
    return f"{row}: |dp| {row.max_abs_dp:.2g}, margin {row.oracle_margin:.2g}, {answers}"


def verdict(report: Report) -> list[Line]:
    width = max(len(check.title) for check in report.checks)
    lines = [Line(f"{c.status:<9}", f"{c.title:<{width}}  {c.detail}", _STYLES[c.status]) for c in report.checks]
    lines += [Line(), *(Line(f"{heading:<12}", fact) for heading, fact in facts(report).items())]
    lists = {
        "Image sizes": [
            f"{size}: {group.questions} questions, largest |dp| {group.max_abs_dp:.2g}, mean {group.mean_abs_dp:.2g}"
            for size, group in report.by_image_size.items()
        ],
        "Refused": [f"{one.id}, by the {one.side}: {one.reason}" for one in report.requests.refused],
        "Near ties": [_question(row) for row in sorted(report.near_ties, key=lambda row: row.agrees)],
        "Worst": [_question(row) for row in report.worst],
    }
    for heading, entries in lists.items():
        more = [f"and {len(entries) - LISTED} more"] if len(entries) > LISTED else []
        lines += [Line(f"{'' if n else heading:<12}", entry) for n, entry in enumerate(entries[:LISTED] + more)]
    return [
        *lines,
        Line(),
        *(Line(warning, style="bold yellow") for warning in report.warnings),
        Line(f"{report.result:<6}", str(report.candidate), "bold green" if report else "bold red"),
        Line(" " * 6, f"against the oracle {report.oracle}"),
    ]
