"""A real `adjudge serve` process on a free loopback port, for benchmarks and tests."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import httpx
from prometheus_client.parser import text_string_to_metric_families

T = TypeVar("T")


def wait_for(condition: Callable[[], T | None], seconds: float = 300) -> T:
    """The first true value of `condition()`. The default allows for compiling the kernels."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"nothing happened for {seconds} seconds")
        time.sleep(0.02)
    return value


def metric(client: httpx.Client, name: str, **labels: str) -> float:
    """The sum of the samples that have the name and the labels."""
    families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


@dataclass
class Server:
    url: str
    client: httpx.Client  # sends the key, if there is one
    process: subprocess.Popen[bytes]
    log: Path


@contextmanager
def started(*arguments: object, key: str = "") -> Iterator[Server]:
    command = [sys.executable, "-m", "adjudge", "serve", "--port", "0", *map(str, arguments)]
    with tempfile.NamedTemporaryFile() as output:
        log = Path(output.name)
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | {"ADJUDGE_API_KEY": key})

        def ready() -> re.Match[str] | None:
            if process.poll() is not None:
                raise RuntimeError(f"the server ended with status {process.returncode}:\n{log.read_text()}")
            return re.search(r"^Ready: .*?(http://\S+)/ ", log.read_text(), re.MULTILINE)

        try:
            url = wait_for(ready)[1]
            headers = {"authorization": f"Bearer {key}"} if key else {}
            with httpx.Client(base_url=url, headers=headers, timeout=300, trust_env=False) as client:
                yield Server(url, client, process, log)
        finally:
            process.kill()
            process.wait()
