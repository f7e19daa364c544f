"""Clef and Clef-Flash: all questions in one prompt, read by a joint head."""

import json
from functools import cache
from typing import Any

import numpy as np

from adjudge.answers import Distribution, outcomes
from adjudge.checkpoint import Checkpoint
from adjudge.errors import ModelError, RequestError, TooLongError
from adjudge.prompts import HEAD_CONFIG, Pictures, Prompt, Spans
from adjudge.protocols.base import IMAGE_BLOCK, Exchange, Protocol
from adjudge.protocols.letters import log_softmax
from adjudge.schema import Choice, Noul, Question, Request
from adjudge.settings import Settings

OPENING = (
    "<|im_start|>system\nRead the complete state and schema. Decide every field jointly. Each answer must be exactly "
    "one of that field's allowed options.<|im_end|>\n<|im_start|>user\nSTATE:\n"
)
CLOSING = "\n<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nJOINT SCHEMA DECISIONS:"
NOUL_DESCRIPTIONS = {
    "true": "The proposition is true or the answer is yes.",
    "false": "The proposition is false or the answer is no.",
}
KINDS = ("noul", "choice", "score")  # in the order of the head's type embedding
MAX_TOKENS = 16_384


def render(value: Any) -> str:
    """A string as it is, and anything else as compact JSON with sorted keys."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)


def options(question: Question) -> dict[str, Any]:
    """Descriptions by option id, in the prompt's order. A noul's explicit null removes its default description."""
    if isinstance(question, Noul):
        return NOUL_DESCRIPTIONS | (question.criteria.model_dump(exclude_unset=True) if question.criteria else {})
    if isinstance(question, Choice):
        return {key: question.criteria[key] for key in sorted(question.criteria)}
    return dict(zip(outcomes(question), question.criteria, strict=True))


class Clef(Protocol):
    name = "clef"
    marker = HEAD_CONFIG
    joint = True
    max_tokens = MAX_TOKENS

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        if settings.rotations > 1:
            raise ModelError("the protocol clef has no rotations: it sorts the options, and reads no labels")
        super().__init__(checkpoint, settings)

    def ask(
        self, request: Request, label_mass: bool = False, pictures: Pictures = ()
    ) -> Exchange[dict[str, Distribution]]:
        [reading] = yield [self._prompt(request, pictures)]
        logits, distributions = iter(reading.logits.tolist()), {}
        for name, question in request.questions.items():
            by_id = {key: next(logits) for key in options(question)}
            ordered = [by_id[key] for key in (by_id if isinstance(question, Noul) else outcomes(question))]
            distributions[name] = Distribution(np.exp(log_softmax(np.array(ordered))).tolist())
        return distributions

    def _prompt(self, request: Request, pictures: Pictures) -> Prompt:
        """The model was trained on pieces that were each tokenised alone."""
        encode, trusted = cache(self.tokenizer.encode), self.tokenizer.trusted
        media = IMAGE_BLOCK * len(pictures) + "\n" if pictures else ""
        opening = np.concatenate([encode(text) for text in (trusted(OPENING), trusted(media), render(request.state))])
        prefix, placed = self.place(opening, pictures)
        pieces, end = [], len(prefix)

        def add(text: str) -> tuple[int, int]:
            nonlocal end
            pieces.append(encode(text))
            start, end = end, end + len(pieces[-1])
            if end - len(prefix) > 4 * MAX_TOKENS:  # no use in counting on
                raise TooLongError(f"the state and questions take over {end:,} tokens; the limit is {MAX_TOKENS:,}")
            return start, end

        add("\n\nSCHEMA FIELDS:\n")
        questions = []
        for number, (name, question) in enumerate(request.questions.items(), 1):
            add(f"\nFIELD {number}\nID: {name}\nTYPE: {question.type}\nINSTRUCTION: ")
            asked = add(name if question.instructions in (None, "") else render(question.instructions))
            if asked[0] == asked[1]:
                raise RequestError("questions: a question with an empty id needs instructions")
            add("\nALLOWED OPTIONS:\n")
            spans = []
            for place, (key, description) in enumerate(options(question).items(), 1):
                add(f"OPTION {place}: ")
                spans.append(
                    add(render({"option_id": key} | ({} if description is None else {"description": description})))
                )
                add("\n")
            add("END FIELD\n")
            questions.append(Spans(KINDS.index(question.type), asked, tuple(spans)))
        add(trusted(CLOSING))
        return Prompt(prefix, np.concatenate(pieces), labels=(), pictures=placed, questions=tuple(questions))
