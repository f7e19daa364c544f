"""A model's run in a process of its own, which gives all its memory back when it ends."""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

from pydantic import BaseModel

from adjudge.errors import AdjudgeError, AdjudgeWarning, InferenceError, ModelError
from adjudge.gate.hosts import LocalHost
from adjudge.gate.record import Record
from adjudge.gate.recording import Assignment, record_side, watching_memory
from adjudge.loading import open_decider
from adjudge.settings import Settings


class _Order(BaseModel):
    model: str
    settings: Settings
    assignment: Assignment


class _Result(BaseModel):
    record: Record | None = None
    error: str | None = None
    warnings: list[str] = []


def record_in_new_process(model: str, settings: Settings, assignment: Assignment) -> Record:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "result.json"
        done = subprocess.run(
            [sys.executable, "-P", "-c", f"from {__name__} import main; main()", path],
            input=_Order(model=model, settings=settings, assignment=assignment).model_dump_json().encode(),
            stdout=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},  # this very adjudge
            check=False,
        )
        if done.returncode:
            cause = "; it may have run out of memory" if done.returncode == -9 else ""
            raise InferenceError(f"the process that ran {model} ended with status {done.returncode}{cause}")
        result = _Result.model_validate_json(path.read_bytes())
    for message in result.warnings:
        warnings.warn(message, AdjudgeWarning, stacklevel=1)
    if result.record is None:
        raise ModelError(str(result.error))
    return result.record


def _work(order: _Order) -> Record:
    source = order.assignment.source
    with watching_memory(source):
        start = time.perf_counter()
        host = LocalHost(open_decider(order.model, order.settings))
        source.load_seconds = time.perf_counter() - start
        return record_side(host, order.assignment)


def main() -> None:
    result = _Result()
    with warnings.catch_warnings(record=True) as caught:
        try:
            result.record = _work(_Order.model_validate_json(sys.stdin.buffer.read()))
        except AdjudgeError as error:
            result.error = str(error)
        except KeyboardInterrupt:
            sys.exit(130)
    result.warnings = [str(warning.message) for warning in caught if issubclass(warning.category, AdjudgeWarning)]
    Path(sys.argv[1]).write_text(result.model_dump_json(), encoding="utf-8")
    os._exit(0)  # taking PyTorch apart object by object would cost a second
