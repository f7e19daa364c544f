"""Any stock instruct model. docs/protocols.md gives the measurements behind this wording."""

from collections.abc import Sequence

from adjudge.images.sources import mark
from adjudge.protocols.base import IMAGE_BLOCK
from adjudge.protocols.letters import LetterProtocol, Menu, Option, as_text, described_outcomes
from adjudge.schema import Question, Text

DEFAULT_INSTRUCTIONS = {
    "choice": "Which option fits best?",
    "score": "Which level fits best?",
    "noul": "Is it yes or no?",
}


class Chat(LetterProtocol):
    """Choices are answered with letters, scores with digits, and yes/no questions with those words."""

    name = "chat"
    trained = False
    rotatable = ("choice",)

    def menu(self, question: Question) -> Menu:
        options = [Option(key, as_text(description)) for key, description in described_outcomes(question)]
        return Menu(question.type, as_text(question.instructions) or DEFAULT_INSTRUCTIONS[question.type], options)

    def opening(self, state: Text) -> str:
        return f"Text:\n{as_text(state)}\n\nQuestion"

    def message(self, state: Text, menus: Sequence[Menu], images: int) -> tuple[str, list[str]]:
        """Each image follows the mark by which the text refers to it."""
        opening, closings = super().message(state, menus, 0)
        blocks = "".join(f"{mark(number)} {self.tokenizer.trusted(IMAGE_BLOCK)}\n" for number in range(1, images + 1))
        return blocks + ("Question" if images and state == "" else opening), closings

    def closing(self, menu: Menu) -> str:
        shown = [(label.strip(), *option) for label, option in zip(self.labels(menu), menu.options, strict=True)]
        if menu.kind == "noul":
            lines = [*(f"{label} means: {text}" for label, _, text in shown if text), "Answer Yes or No."]
        elif menu.kind == "score":
            lines = [*(f"{label} = {text}" for label, _, text in shown), "Answer with the number."]
        else:
            lines = [f"{label}. {key}: {text}" if text else f"{label}. {key}" for label, key, text in shown]
            lines.append("Answer with the letter.")
        return "\n".join([f": {menu.instructions}", *lines])

    def lead(self, menu: Menu) -> str:
        return "Answer: " if menu.kind == "score" else "Answer:"  # tokenizers join a space to a word, not to a digit

    def labels(self, menu: Menu) -> Sequence[str]:
        count = len(menu.options)
        if menu.kind == "score":
            return "123456789"[:count] if count < 10 else "0123456789"
        return [" Yes", " No"] if menu.kind == "noul" else [f" {letter}" for letter in self.letters[:count]]
