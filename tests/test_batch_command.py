"""`adjudge batch` in processes of its own, which are killed, interrupted, starved of disk, and spread over Ray."""

import csv
import json
import os
import pty
import random
import resource
import secrets
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from adjudge import AdjudgeError
from adjudge.batch import run
from adjudge.batch.cluster import share_out
from adjudge.settings import Settings
from benchmarks.workloads import TEXT
from tests.conftest import QUESTIONS, run_cli

EXAMPLES = Path(__file__).parents[1] / "examples"
ROWS = 900
# Two logical cores on any machine, and a token of its own, so that Ray writes none into the home folder.
RAY = os.environ | {"RAY_OVERRIDE_RESOURCES": '{"CPU": 2}', "RAY_AUTH_TOKEN": secrets.token_hex(16)}


@pytest.fixture(scope="module")
def job(tmp_path_factory, hybrid, decider):
    """The arguments of a job with duplicates in it, and the output of an undisturbed run."""
    folder, rng = tmp_path_factory.mktemp("job"), random.Random(0)
    texts = [" ".join(rng.choices(TEXT.split(), k=12)) for _ in range(ROWS)]
    with (folder / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts + texts[:50])])
    (folder / "q.json").write_text(json.dumps(QUESTIONS))
    run(folder / "in.csv", QUESTIONS, output=folder / "out.jsonl", model=decider)
    arguments = ["batch", folder / "in.csv", "--questions", folder / "q.json", "--model", hybrid, "--json"]
    return [*arguments, "--protocol", "openjev", "--threads", 1], (folder / "out.jsonl").read_bytes()


def start(*arguments, **options):
    command = [sys.executable, "-m", "adjudge", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def await_saved(process, output, size):
    """Wait until the progress file's log has grown by `size` bytes."""
    log = Path(f"{output}.progress-wal")
    size += log.stat().st_size if log.exists() else 0
    while not (log.exists() and log.stat().st_size > size):
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)


def test_the_example_runs_with_a_progress_bar(hybrid, tmp_path):
    screen, terminal = pty.openpty()
    arguments = [EXAMPLES / "tickets.csv", "--questions", EXAMPLES / "questions.yaml", "--output", tmp_path / "out.csv"]
    command = [sys.executable, "-m", "adjudge", "batch", *arguments, "--model", hybrid]
    done = subprocess.run(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=False)
    shown = os.read(screen, 2**16).decode()
    assert done.returncode == 0, shown
    assert all(part in shown for part in ("8/8 rows", "a second", "left", "Answered 8 of 8 rows"))
    assert (tmp_path / "out.csv").read_text().count('\n"007",') == 1


def test_exit_status_tells_failed_rows_from_bad_input(hybrid, tmp_path):
    (tmp_path / "in.csv").write_text("name,text\nAnn,Hello\nBob,\n")
    arguments = [
        "batch",
        "in.csv",
        "--questions",
        EXAMPLES / "questions.yaml",
        "--output",
        "out.csv",
        "--model",
        hybrid,
    ]
    refused = run_cli(*arguments, cwd=tmp_path)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "--state" in refused.stderr
    assert "'name', 'text'" in refused.stderr
    partly = run_cli(*arguments, "--state", "Text", cwd=tmp_path)
    assert (partly.returncode, partly.stdout) == (1, "")
    assert "1 failed" in partly.stderr
    assert "line 3: nothing to read" in partly.stderr


def test_a_full_disk_a_kill_and_an_interrupt_lose_nothing(job, tmp_path):
    arguments, expected = [*job[0], "--output", tmp_path / "out.jsonl"], job[1]

    process = start(*arguments)
    await_saved(process, tmp_path / "out.jsonl", 60_000)
    process.send_signal(signal.SIGINT)
    assert "run the same command" in process.communicate()[1]
    assert process.returncode == 130

    full = run_cli(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)))
    assert (full.returncode, full.stderr.count("\n")) == (2, 1), full.stderr
    assert "cannot write" in full.stderr

    process = start(*arguments)
    await_saved(process, tmp_path / "out.jsonl", 60_000)
    process.kill()
    process.communicate()
    assert not (tmp_path / "out.jsonl").exists()

    (tmp_path / ".out.jsonl.0badcafe.tmp").write_text("as a kill during the writing leaves it")
    summary = json.loads(run_cli(*arguments).stdout)
    assert summary["resumed"] > 0 < summary["computed"]
    assert (tmp_path / "out.jsonl").read_bytes() == expected
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.jsonl", "out.jsonl.progress"]


def test_two_ray_workers_give_the_local_output_though_one_is_killed(job, tmp_path):
    output = tmp_path / "out.jsonl"
    process = start(*job[0], "--output", output, "--ray", "local", "--workers", 2, env=RAY)
    try:
        await_saved(process, output, 60_000)
        family = psutil.Process(process.pid).children(recursive=True)
        titles = {child: " ".join(child.cmdline()) for child in family if child.is_running()}
        workers = [child for child, title in titles.items() if "_Worker" in title]
        assert len(workers) == 2
        addresses = {end.ip for child in titles for c in child.net_connections() for end in (c.laddr, c.raddr) if end}
        workers[0].kill()
        assert not output.exists()
        summary, messages = process.communicate(timeout=180)
    finally:
        process.kill()
    assert (process.returncode, "Traceback" in messages) == (0, False), messages
    assert output.read_bytes() == job[1]
    assert json.loads(summary)["duplicates"] == 50
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not any("dashboard.py" in title for title in titles.values())  # it would ask for cloud metadata
    assert not psutil.wait_procs(family, timeout=20)[1]


def test_an_address_with_no_cluster_is_refused_at_once(hybrid, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for address, message in ((f"127.0.0.1:{deaf.getsockname()[1]}", "refused"), ("lokal", "host:port")):
            with pytest.raises(AdjudgeError, match=message):
                run(["Hello"], QUESTIONS, output=tmp_path / "out.csv", model=hybrid, ray=address)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("nodes", "settings", "count", "expected"),
    [
        ([{"CPU": 8}], {}, None, (1, 8, 0)),
        ([{"CPU": 8}], {}, 3, (3, 2, 0)),
        ([{"CPU": 8}], {"threads": 2}, None, (4, 2, 0)),
        ([{}, {"CPU": 8}, {"CPU": 8}], {}, None, (2, 8, 0)),
        ([{"CPU": 64}, {"CPU": 16, "GPU": 4}], {}, None, (4, 4, 1)),
        ([{"CPU": 16, "GPU": 4}], {"device": "cpu"}, None, (1, 16, 0)),
    ],
)
def test_workers_fill_the_cluster(nodes, settings, count, expected):
    assert share_out(nodes, Settings(**settings), count) == expected


@pytest.mark.parametrize(
    ("settings", "count", "message"),
    [({}, 3, "room for 2"), ({"threads": 4}, None, "room for 0"), ({"device": "cuda"}, None, "no GPU")],
)
def test_a_job_that_would_wait_for_ever_is_refused(settings, count, message):
    with pytest.raises(AdjudgeError, match=message):
        share_out([{"CPU": 2}], Settings(**settings), count)
