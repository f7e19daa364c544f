"""A report as one HTML page, with no scripts and nothing to fetch."""

from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from adjudge.files import replacing
from adjudge.gate.report import Report
from adjudge.gate.verdict import facts


def save_page(report: Report, path: Path) -> None:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    points = [
        (row, outcome, expected, actual)
        for row in report.rows
        for outcome, expected, actual in zip(row.outcomes, row.p_oracle, row.p, strict=True)
    ]
    reach = 1.25 * max(report.limits.max_dp, report.max_abs_dp or 0) or 1.0  # of the differences' axis
    with replacing(path) as temporary:
        temporary.write_text(template.render(report=report, facts=facts(report), points=points, reach=reach), "utf-8")
