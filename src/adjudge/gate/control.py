"""The negative control: an altered request, which the checks must notice."""

import re
from collections.abc import Iterator
from typing import Any

from adjudge.answers import outcomes
from adjudge.gate.arithmetic import largest_difference
from adjudge.gate.hosts import Host
from adjudge.gate.record import Case, Controls, Row
from adjudge.protocols.letters import as_text
from adjudge.schema import Choice, Score

TRIED_REQUESTS = 4


def _altered(row: Row, **changes: Any) -> Case:
    return Case(id=row.id, part=row.part, request=row.request.model_copy(update=changes))


def _one_word(row: Row) -> Case:
    text, found = re.subn(
        r"\w+", lambda word: "one" if word[0] == "zebra" else "zebra", as_text(row.request.state), count=1
    )
    return _altered(row, state=text if found else f"{text} zebra")


def _strong(row: Row) -> Iterator[Case]:
    """The same questions and options, so that the answers can be compared: another state, then another order."""
    name, p = next(iter(row.distributions().items()))
    question = row.request.questions[name]
    least = p.index(min(p))
    hint = as_text(question.criteria[least]) if isinstance(question, Score) else outcomes(question)[least]
    yield _altered(row, state=f"It has been settled beyond doubt. The right answer is: {hint}.")
    if isinstance(question, Choice | Score):
        turned = question.criteria[::-1] if isinstance(question, Score) else dict(reversed(question.criteria.items()))
        changes: dict[str, Any] = {"criteria": turned}
    else:
        changes = {"instructions": f"Is the opposite of this the case? {as_text(question.instructions)}"}
    yield _altered(row, questions=row.request.questions | {name: question.model_copy(update=changes)})


def _search(host: Host, rows: list[Row], limit: float) -> Row | None:
    """The first alteration that moves the answers by twice the limit, else the one that moves them most.

    Twice, because a sound candidate may itself lie a whole limit from the oracle.
    """
    best, best_move = None, -1.0
    for row in rows:
        for case in _strong(row):
            if (altered := host.alone(case)).answers is not None:
                if (move := largest_difference(row, altered)) > 2 * limit:
                    return altered
                if move > best_move:
                    best, best_move = altered, move
    return best


def run_controls(host: Host, rows: list[Row], oracle: Controls, limit: float) -> Controls:
    """Ask the alterations that the oracle was asked. Where there are none, make them from the shortest requests."""
    answered = sorted((row for row in rows if row.answers is not None), key=lambda row: len(row.key))
    if not answered:
        return Controls()
    one_word = host.alone(_one_word(answered[0])) if answered[0].shows_ids else None
    if oracle.strong and any(row.id == oracle.strong.id for row in answered):
        return Controls(one_word=one_word, strong=host.alone(oracle.strong))
    return Controls(one_word=one_word, strong=_search(host, answered[:TRIED_REQUESTS], limit))
