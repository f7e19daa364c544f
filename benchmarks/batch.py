"""What a batch job costs. DATA holds banking77/, pubmedqa/, nlupp/, clinc150/ and vader/ as their authors publish them.

python -m benchmarks.batch rate MODEL DATA [--tasks ...] [--rows N] [--protocol NAME] [--peer URL ...]
python -m benchmarks.batch scale MODEL [--formats csv ...]
python -m benchmarks.batch layouts MODEL DATA [--tasks ...] [--rows N]
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import adjudge
from adjudge.batch import run
from adjudge.loading import find_checkpoint
from adjudge.prompts import Prompt
from adjudge.protocols import PROTOCOLS, open_protocol
from adjudge.protocols.chat import Chat
from adjudge.protocols.letters import Menu, as_text
from adjudge.schema import Text
from adjudge.settings import Settings
from adjudge.tables import RowRequests, open_table, read_questions
from benchmarks import prompts
from benchmarks.serving import call, connect, timed, under_load
from benchmarks.workloads import QUESTIONS, TEXT


class QuestionFirst(Chat):
    """`chat` with the question before the state, so that all rows share it. Not offered: see docs/batch.md."""

    name = "question-first"

    def prompts(self, state: Text, menus: Sequence[Menu], whole_vocabulary: bool, _pictures: Any) -> list[Prompt]:
        prompts, text = [], as_text(state)
        for menu in menus:
            question, _, how = self.closing(menu).rpartition("\n")
            lead = self.lead(menu)
            prefix, [rest] = self.tokenizer.encode_branches(
                f"{self._before}Question{question}\n\nText", [f":\n{text}\n\n{how}{self._after}{lead}"]
            )
            labels = tuple(self._label_id(lead, label) for label in self.labels(menu))
            prompts.append(Prompt(prefix, rest, labels, whole_vocabulary))
        return prompts


def job(task: str, data: Path) -> tuple[Path, list[str], dict[str, Any]]:
    """The file, its state columns, and the questions."""
    if task in ("banking77", "banking52"):  # llama-server takes at most 52 options
        intents = json.loads((data / "banking77/categories.json").read_text())[: int(task[-2:])]
        question = {"instructions": "What does the customer need help with?", "criteria": dict.fromkeys(intents)}
        return data / "banking77/test.csv", ["text"], {"intent": {"type": "choice"} | question}
    if task == "pubmedqa":
        criteria = dict.fromkeys(["yes", "no", "maybe"])
        question = {"instructions": "How do the contexts answer the question?", "criteria": criteria}
        return (
            data / "pubmedqa/ori_pqal.test500.json",
            ["QUESTION", "CONTEXTS"],
            {"answer": {"type": "choice"} | question},
        )
    intents = json.loads((data / "nlupp/ontology.json").read_text())["intents"]
    asked = {name: intent["description"] for name, intent in intents.items() if intent["domain"] != ["hotels"]}
    return (
        data / "nlupp/banking/fold0.json",
        ["text"],
        {n: {"type": "noul", "instructions": q} for n, q in asked.items()},
    )


def rate(options: argparse.Namespace, folder: Path) -> None:
    """The whole job, from opening the file to the finished output, against the engine's time on its rows."""
    decider = adjudge.load(options.model, protocol=options.protocol)
    decider.decide(TEXT, QUESTIONS)
    engine, step, inside = decider.engine, decider.engine.step, [0.0]

    def timed_step() -> Any:
        seconds, tasks = timed(step)
        inside[0] += seconds
        return tasks

    def skip_probe(done: int, _total: int) -> None:
        if not done:
            inside[0] = 0.0

    engine.step = timed_step
    for task in options.tasks or ["banking77", "pubmedqa", "nlupp"]:
        source, state, questions = job(task, options.data)
        if options.rows:
            rows = random.Random(0).sample([row.cells for row in open_table(source)], options.rows)
            source = folder / f"{task}.json"
            source.write_text(json.dumps(rows))
        started = time.perf_counter()
        summary = run(source, questions, output=folder / f"{task}.csv", state=state, model=decider, progress=skip_probe)
        seconds = time.perf_counter() - started
        print(
            f"{task}: {summary.rows} rows ({summary.failed} failed) of {len(questions)} questions in {seconds:.1f} s, "
            f"{summary.rows / seconds:.2f} rows/s, {inside[0] / seconds:.1%} of it in the engine",
            flush=True,
        )
        table = open_table(source)
        ask = RowRequests(table, read_questions(questions), state)
        for peer in options.peer:
            requests = [{"state": ask(row).state, "questions": questions} for row in table]
            call(connect(peer), {"state": "Warm up.", "questions": {"angry": QUESTIONS["angry"]}})
            theirs, _ = timed(under_load, peer, requests)
            print(f"  {peer}: {summary.rows / theirs:.2f} rows/s; adjudge is {theirs / seconds:.2f}x", flush=True)


def write_rows(path: Path, count: int) -> None:
    rng, words = random.Random(0), TEXT.split()
    rows = ({"id": f"{n:07}", "text": " ".join(rng.choices(words, k=6))} for n in range(count))
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.Table.from_pylist(list(rows)), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([("id", "text"), *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def scale(options: argparse.Namespace, folder: Path) -> None:
    """The real command on rows that all differ. The prefix cache is small, so that it is full in every run."""
    (folder / "q.json").write_text(json.dumps({"angry": QUESTIONS["angry"]}))
    for form in options.formats:
        for count in (20_000, 200_000):
            source, output = folder / f"{count}.{form}", folder / f"{count}.out.{form}"
            write_rows(source, count)
            arguments = [source, "--questions", folder / "q.json", "--output", output, "--model", options.model]
            started = time.perf_counter()
            process = subprocess.Popen([sys.executable, "-m", "adjudge", "batch", *arguments, "--cache-mb", "16"])
            _, status, usage = os.wait4(process.pid, 0)
            seconds, peak = time.perf_counter() - started, usage.ru_maxrss / 1024
            print(f"{form}, {count:,} rows: {seconds:.1f} s, peak {peak:.0f} MiB, status {status}", flush=True)


def same_order(rows: list[prompts.Row]) -> Iterator[prompts.Row]:
    """As in a table, every row gets the options in one order."""
    for state, question, right in rows:
        if question["type"] == "choice":
            names = list(question["criteria"])
            question, right = prompts.choice(question["instructions"], sorted(names), names[right])
        yield state, question, right


def layouts(options: argparse.Namespace, _: Path) -> None:
    engine, checkpoint = adjudge.load(options.model).engine, find_checkpoint(options.model)
    for task in options.tasks or ["clinc", "vader", "nlupp"]:
        rng = random.Random(0)
        rows = list(same_order(rng.sample(list(prompts.TASKS[task](options.data, rng)), options.rows or 80)))
        for name in ("chat", "question-first"):
            decider = adjudge.Decider(options.model, open_protocol(checkpoint, Settings(protocol=name)), engine)
            before = engine.computed_tokens
            figures = prompts.measure(decider, rows)
            tokens = (engine.computed_tokens - before) / len(rows)
            print(f"{task:8} {name:15} {tokens:4.0f} tokens a row  {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    measures = {measure.__name__: measure for measure in (rate, scale, layouts)}
    parser.add_argument("measure", choices=measures)
    parser.add_argument("model")
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--tasks", nargs="+")
    parser.add_argument("--rows", type=int, help="a seeded sample of this size")
    parser.add_argument("--protocol")
    parser.add_argument("--peer", nargs="+", default=[], help="System One servers that get the same rows")
    parser.add_argument("--formats", nargs="+", choices=["csv", "jsonl", "parquet"], default=["csv"])
    options = parser.parse_args()
    PROTOCOLS[QuestionFirst.name] = QuestionFirst
    with tempfile.TemporaryDirectory() as folder:
        measures[options.measure](options, Path(folder))


if __name__ == "__main__":
    main()
