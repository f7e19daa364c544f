"""Authors' fixtures as records. These alone hold prompts that adjudge did not build."""

from typing import Any

from adjudge.answers import outcomes
from adjudge.gate.record import Pass, Record, Row, Source
from adjudge.remote.replies import StatedAnswer
from adjudge.schema import Noul, Question, as_request

Json = dict[str, Any]


class _UnaskableError(Exception):
    """A row that no System One request reproduces."""


def _answer(question: Question, p: list[float]) -> StatedAnswer:
    if isinstance(question, Noul):
        return StatedAnswer(noul=p[0])
    return StatedAnswer(probabilities=dict(zip(outcomes(question), p, strict=True)))


def _letter_row(row: Json, state: Any, question: Json, logits: list[float], p: list[float]) -> Row:
    request = as_request({"state": state, "questions": {"q": question}})
    return Row(
        id=row["id"],
        request=request,
        prompts=[Pass(ids=row["ids"], positions=[row["slot"]], labels=row["label_ids"], logits=list(logits))],
        input_tokens=row["tokens"],
        answers={"q": _answer(request.questions["q"], p)},
    )


def _openjev(row: Json, _effort: str) -> Row:
    p = [row["noul"]] if row["question"]["type"] == "noul" else row["p_oracle"]
    return _letter_row(row, row["state"], row["question"], row["raw_logits"], p)


def _apus(row: Json, effort: str) -> Row:
    """The model never sees an option's id, so the description becomes the option's name."""
    asked, api = row["request"], (row["low_effort"] if effort == "low" else row)["api"]
    if asked["primitive"] not in ("choice", "noul"):
        raise _UnaskableError(f"System One has no question type {asked['primitive']}")
    question = {"type": asked["primitive"], "instructions": asked["instructions"]}
    if asked["primitive"] == "choice":
        question["criteria"] = dict.fromkeys(option["description"] for option in asked["criteria"])
    p = [api["probabilities"][option["id"]] for option in asked["criteria"]]
    return _letter_row(row, asked["state"], question, api["logits"], p)


def _clef(row: Json, _effort: str) -> Row:
    """One prompt holds all questions. Each gives its own span, then its options' spans; logits are by option."""
    if row.get("n_image_tokens"):
        raise _UnaskableError("the fixtures do not hold its image")
    request, answers = as_request(row["request"]), {}
    for asked in row["questions"]:
        question, p = (
            request.questions[asked["question_id"]],
            dict(zip(asked["option_ids"], asked["probs"], strict=True)),
        )
        keys = ["true"] if isinstance(question, Noul) else outcomes(question)
        answers[asked["question_id"]] = _answer(question, [p[key] for key in keys])
    prompt = Pass(
        ids=row["ids"],
        spans=[span for asked in row["questions"] for span in (asked["question_span"], *asked["option_spans"])],
        logits=[logit for asked in row["questions"] for logit in asked["logits"]],
    )
    return Row(id=row["id"], request=request, prompts=[prompt], input_tokens=row["tokens"], answers=answers)


# A key that only this family's rows have: its protocol and its reader.
_SHAPES = {"question": ("openjev", _openjev), "api": ("apus", _apus), "questions": ("clef", _clef)}


def from_fixtures(fixtures: Json, effort: str) -> Record:
    shape = next((shape for key, shape in _SHAPES.items() if key in fixtures["rows"][0]), None)
    if shape is None:
        raise ValueError("it has no format field, and its rows are not in the shape of OpenJev, APUS or Clef fixtures")
    protocol, read = shape
    rows, left_out = [], {}
    for row in fixtures["rows"]:
        try:
            rows.append(read(row, effort))
        except _UnaskableError as reason:
            left_out["/".join(filter(None, [row["id"], row.get("arm")]))] = str(reason)
    source = Source(
        model=fixtures["model"],
        repository=fixtures["model"],
        revision=fixtures.get("revision"),
        protocol=protocol,
        effort=effort if protocol == "apus" else "high",
        rotations=1,
        engine="its author's fixtures",
    )
    return Record(source=source, rows=rows, left_out=left_out)
