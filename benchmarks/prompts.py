"""Compare wordings of the `chat` prompt on labelled data. The slices `choose` and `report` share no row.

python -m benchmarks.prompts DATA --slice choose --rows 40

DATA holds clinc150/, banking77/, nlupp/ and vader/ as their authors publish them.
"""

import argparse
import csv
import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr

import adjudge
from adjudge.loading import find_checkpoint
from adjudge.protocols.chat import Chat
from adjudge.protocols.letters import LetterProtocol, Menu, as_text
from adjudge.protocols.openjev import OpenJev
from adjudge.schema import Text
from adjudge.settings import DEFAULT_MODEL, Settings

Row = tuple[str, dict[str, Any], int]  # the state, the question, and the index of the right outcome


def choice(instructions: str, names: list[str], right: str) -> tuple[dict[str, Any], int]:
    criteria = dict.fromkeys(name.replace("_", " ") for name in names)
    return {"type": "choice", "instructions": instructions, "criteria": criteria}, names.index(right)


def clinc(data: Path, rng: random.Random) -> Iterator[Row]:
    domains = json.loads((data / "clinc150/domains.json").read_text())
    domain_of = {intent: domain for domain, intents in domains.items() for intent in intents}
    for text, intent in json.loads((data / "clinc150/data_small.json").read_text())["test"]:
        yield text, *choice("Which topic is this request about?", rng.sample(list(domains), 10), domain_of[intent])


def banking(data: Path, rng: random.Random) -> Iterator[Row]:
    """The right intent among five others."""
    with (data / "banking77/test.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    intents = sorted({row["category"] for row in rows})
    for row in rows:
        names = [row["category"], *rng.sample([name for name in intents if name != row["category"]], 5)]
        yield row["text"], *choice("What does the customer need help with?", rng.sample(names, 6), row["category"])


def nlupp(data: Path, rng: random.Random) -> Iterator[Row]:
    """One question for each message, true half of the time."""
    intents = json.loads((data / "nlupp/ontology.json").read_text())["intents"]
    for file in sorted((data / "nlupp/banking").glob("*.json")):
        for row in json.loads(file.read_text()):
            if present := row.get("intents"):
                yes = rng.random() < 0.5
                absent = [name for name, i in intents.items() if name not in present and i["domain"] != ["hotels"]]
                question = {
                    "type": "noul",
                    "instructions": intents[rng.choice(present if yes else absent)]["description"],
                }
                yield row["text"], question, 0 if yes else 1


def vader(data: Path, rng: random.Random) -> Iterator[Row]:
    levels = ["very negative", "negative", "neutral", "positive", "very positive"]
    for line in (data / "vader/amazonReviewSnippets_GroundTruth.txt").read_text(encoding="utf-8").splitlines():
        _, rating, text = line.split("\t")
        question = {"type": "score", "instructions": "What is the sentiment of this review?", "criteria": levels}
        yield text, question, int(np.digitize(float(rating), [-2, -0.5, 0.5, 2]))


TASKS = {"clinc": clinc, "banking": banking, "nlupp": nlupp, "vader": vader}


def wording(state: str, line: str, ending: str, lead: str, first_level: int | None = None) -> type[LetterProtocol]:
    """With `first_level`, yes/no questions are answered with Yes or No, and scores with digits from there."""

    class Variant(Chat):
        def opening(self, text: Text) -> str:
            return state.format(as_text(text)) + "\n\nQuestion"

        def closing(self, menu: Menu) -> str:
            names = self.names(menu)
            if names[0] == "Yes":
                return f": {menu.instructions}\nAnswer Yes or No."
            lines = [line.format(name, text or key) for name, (key, text) in zip(names, menu.options, strict=True)]
            end = ending.replace("letter", "number") if names[0].isdigit() else ending
            return "\n".join([f": {menu.instructions}", *lines, end])

        def names(self, menu: Menu) -> Sequence[str]:
            if first_level is None or menu.kind == "choice":
                return self.letters[: len(menu.options)]
            return ["Yes", "No"] if menu.kind == "noul" else [str(first_level + n) for n in range(len(menu.options))]

        def lead(self, menu: Menu) -> str:
            return lead if self.names(menu)[0].isdigit() else lead.rstrip(" ")

        def labels(self, menu: Menu) -> Sequence[str]:
            return [lead.removeprefix(self.lead(menu)) + name for name in self.names(menu)]

    return Variant


WORDINGS: dict[str, type[LetterProtocol]] = {
    "chat": Chat,
    "openjev": OpenJev,
    "bare": wording("{}", "{}. {}", "Answer with the letter.", "Answer: "),
    "quoted": wording('Text: "{}"', "{}. {}", "Answer with the letter.", "The correct answer is "),
    "brackets": wording("Text:\n{}", "({}) {}", "Choose the best option.", "The best option is ("),
    "no-lead": wording("Text:\n{}", "{}) {}", "Reply with the letter of the best option.", ""),
    "words-no-lead": wording('Text: "{}"', "{}. {}", "Answer with the letter.", "", first_level=1),
    "words-newline": wording("Text:\n{}", "{}. {}", "Answer with the letter.", "Answer:\n", first_level=1),
    "words-from-0": wording("Text:\n{}", "{}. {}", "Answer with the letter.", "Answer: ", first_level=0),
    "words-from-1": wording("Text:\n{}", "{}. {}", "Answer with the letter.", "Answer: ", first_level=1),
    "words-quoted": wording('Text: "{}"', "{}. {}", "Answer with the letter.", "Answer: ", first_level=0),
    "words-equals": wording('Text: "{}"', "{} = {}", "Answer with the letter.", "Answer: ", first_level=1),
}


def measure(decider: adjudge.Decider, rows: list[Row]) -> str:
    """Spearman's rho is between the expected outcome and the right one, for the ordered kinds."""
    requests = [{"state": state, "questions": {"q": question}} for state, question, _ in rows]
    answers = [response.answers["q"] for response in decider.decide_many(requests, label_mass=True)]
    p, right = np.array([list(a.probabilities.values()) for a in answers]), np.array([row[2] for row in rows])
    figures = {
        "accuracy": (p.argmax(1) == right).mean(),
        "log loss": -np.log(p[np.arange(len(p)), right]).mean(),
        "label mass": np.mean([answer.x_label_mass for answer in answers]),
    }
    if answers[0].type != "choice":
        figures["rho"] = spearmanr(p @ np.arange(p.shape[1]), right).statistic
    return "  ".join(f"{name} {value:.2f}" for name, value in figures.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--slice", choices=["choose", "report"], default="report")
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--rotations", type=int, default=1)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--wordings", nargs="+", choices=WORDINGS, default=list(WORDINGS))
    options = parser.parse_args()

    engine, checkpoint = adjudge.load(options.model).engine, find_checkpoint(options.model)
    for task in options.tasks:
        rng = random.Random(0)
        rows = list(TASKS[task](options.data, rng))
        rng.shuffle(rows)
        rows = rows[options.slice == "report" :: 2][: options.rows]
        for name in options.wordings:
            protocol = WORDINGS[name](checkpoint, Settings(rotations=options.rotations))
            print(f"{task:8} {name:11} {measure(adjudge.Decider(options.model, protocol, engine), rows)}", flush=True)


if __name__ == "__main__":
    main()
