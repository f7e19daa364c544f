"""Any stock instruct model. docs/protocols.md gives the measurements behind this wording."""

from collections.abc import Sequence

from adjudge.protocols.letters import LetterProtocol, Menu, Option, as_text, described_outcomes
from adjudge.schema import Question, Text


class Chat(LetterProtocol):
    name = "chat"
    trained = False
    lead = "Answer:"

    def menu(self, question: Question) -> Menu:
        options = [Option(key, as_text(description)) for key, description in described_outcomes(question)]
        return Menu(question.type, as_text(question.instructions), options)

    def opening(self, state: Text) -> str:
        return f"{as_text(state)}\n\nQuestion"

    def closing(self, menu: Menu) -> str:
        lines = "\n".join(f"{letter}. {key}" for letter, (key, _) in zip(self.letters, menu.options, strict=False))
        return f": {menu.instructions}\n{lines}\nAnswer with the letter."

    def labels(self, menu: Menu) -> Sequence[str]:
        return [f" {letter}" for letter in super().labels(menu)]
