"""The gate's figures: how far each question's probabilities lie from the oracle's, and their summary."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np
from pydantic import BaseModel

from adjudge.gate.record import Row

CLOSE_CALL = 0.2  # the oracle's top two are nearer than this


class Difference(BaseModel):
    """One question on both sides."""

    id: str  # of its request
    question: str
    type: str
    part: str | None
    outcomes: list[str]
    p_oracle: list[float]
    p: list[float]
    oracle_answer: str
    answer: str
    oracle_margin: float
    max_abs_dp: float
    mean_abs_dp: float
    # Set if a near tie sent the sides to different second rounds. The figures above are then the first round's.
    forked_max_abs_dp: float | None = None

    def __str__(self) -> str:
        return f"{self.id}/{self.question}"

    @property
    def agrees(self) -> bool:
        return self.answer == self.oracle_answer


class Summary(BaseModel):
    requests: int
    questions: int
    same_answers: int
    near_ties: int
    close_calls: int
    smallest_margin: float
    max_abs_dp: float
    mean_abs_dp: float  # the mean over requests of the mean over their questions


def margin(p: Sequence[float]) -> float:
    """How far the top probability lies above the next."""
    first, second, *_ = [*sorted(p, reverse=True), 0.0]
    return first - second


def difference(
    place: tuple[str, str], kind: str, part: str | None, keys: list[str], expected: list[float], actual: list[float]
) -> Difference:
    """`place` is the request's id and the question's."""
    apart = np.abs(np.subtract(expected, actual))
    return Difference(
        id=place[0],
        question=place[1],
        type=kind,
        part=part,
        outcomes=keys,
        p_oracle=expected,
        p=actual,
        oracle_answer=keys[int(np.argmax(expected))],
        answer=keys[int(np.argmax(actual))],
        oracle_margin=margin(expected),
        max_abs_dp=apart.max(),
        mean_abs_dp=apart.mean(),
    )


def largest_difference(a: Row, b: Row) -> float:
    """Between two answered rows with the same questions. Options are matched by name."""
    assert a.answers is not None and b.answers is not None
    return max(
        float(np.abs(np.subtract(a.answers[name].distribution(question), b.answers[name].distribution(question))).max())
        for name, question in a.request.questions.items()
    )


def _grouped(rows: Sequence[Difference], key: Callable[[Difference], str | None]) -> dict[str, list[Difference]]:
    groups = defaultdict(list)
    for row in rows:
        if (name := key(row)) is not None:
            groups[name].append(row)
    return groups


def summarise(rows: Sequence[Difference], near_tie: float) -> Summary:
    requests = _grouped(rows, lambda row: row.id).values()
    return Summary(
        requests=len(requests),
        questions=len(rows),
        same_answers=sum(row.agrees for row in rows),
        near_ties=sum(row.oracle_margin < near_tie for row in rows),
        close_calls=sum(row.oracle_margin < CLOSE_CALL for row in rows),
        smallest_margin=min(row.oracle_margin for row in rows),
        max_abs_dp=max(row.max_abs_dp for row in rows),
        mean_abs_dp=fmean(fmean(row.mean_abs_dp for row in request) for request in requests),
    )


def split(rows: Sequence[Difference], key: Callable[[Difference], str | None], near_tie: float) -> dict[str, Summary]:
    return {name: summarise(group, near_tie) for name, group in _grouped(rows, key).items()}
