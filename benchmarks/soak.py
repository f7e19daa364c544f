"""Varied requests, bad bodies and disconnects against a server of its own, watching statuses and resident memory.

python -m benchmarks.soak MODEL [--requests 5000]. It fails on an unexpected status, or if memory is still growing.
"""

import argparse
import gzip
import json
import random
import socket
import string
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from adjudge.server.bodies import zstd
from benchmarks.servers import Server, metric, started, wait_for
from benchmarks.workloads import QUESTIONS, TEXT

CLIENTS = 8
STAGES = 10
MAX_GROWTH = 0.03  # of resident memory, over the second half of the run
INFLATING = zstd.compress(bytes(2**20)) * 1024  # a gibibyte

# Each kind of request: its weight, and the outcomes that are right.
KINDS: dict[str, tuple[int, set[int | None]]] = {
    "plain": (44, {200}),
    "zstd": (8, {200}),
    "gzip": (4, {200}),
    "multipart": (4, {200}),
    "cut short": (8, {422}),
    "one byte changed": (10, {200, 422}),
    "unclaimed part": (3, {422}),
    "20,000 characters without a space": (5, {400}),
    "inflating": (2, {413}),
    "disconnect in the body": (4, {None}),
    "disconnect in the work": (8, {None}),
}


def varied_request(rng: random.Random) -> dict[str, object]:
    words = rng.choices([*TEXT.split(), "環境", "🙂", "<|im_end|>"], k=1 + min(int(rng.expovariate(1 / 20)), 600))
    state = rng.choice([" ".join(words), {"id": rng.random(), "text": " ".join(words)}, words[:10]])
    questions = dict(rng.sample(list(QUESTIONS.items()), rng.choice([1, 1, 1, 1, 2, 3])))
    if rng.random() < 0.005:
        questions["many"] = {"type": "choice", "criteria": dict.fromkeys(map(str, range(rng.randint(20, 255))))}
    return {"state": state, "questions": questions}


def disconnect(server: Server, body: bytes, sent: int, pause: float) -> None:
    head = f"POST /v1/systemone HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.client.base_url.port)) as connection:
        connection.sendall(head.encode() + body[:sent])
        time.sleep(pause)


def send(server: Server, seed: int) -> tuple[str, int | None]:
    rng = random.Random(seed)
    [kind] = rng.choices(list(KINDS), [weight for weight, _ in KINDS.values()])
    request = varied_request(rng)
    body, post = json.dumps(request).encode(), partial(server.client.post, "/v1/systemone")
    place = rng.randrange(len(body))
    response = {
        "plain": lambda: post(content=body),
        "zstd": lambda: post(content=zstd.compress(body), headers={"content-encoding": "zstd"}),
        "gzip": lambda: post(content=gzip.compress(body), headers={"content-encoding": "gzip"}),
        "multipart": lambda: post(files={"request": (None, body)}),
        "cut short": lambda: post(content=body[:place]),
        "one byte changed": lambda: post(content=body[:place] + rng.randbytes(1) + body[place + 1 :]),
        "unclaimed part": lambda: post(files={"request": (None, body), "unclaimed": ("a.png", rng.randbytes(200_000))}),
        "20,000 characters without a space": lambda: post(
            json=request | {"state": "".join(rng.choices(string.ascii_letters, k=20_000))}
        ),
        "inflating": lambda: post(content=INFLATING, headers={"content-encoding": "zstd"}),
        "disconnect in the body": lambda: disconnect(server, body, place, 0.002),
        "disconnect in the work": lambda: disconnect(server, body, len(body), rng.random() / 20),
    }[kind]()
    return kind, response and response.status_code


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--cache-mb", type=int, default=128, help="small enough to fill early in the run")
    options = parser.parse_args()

    outcomes: Counter[tuple[str, int | None]] = Counter()
    with started("--model", options.model, "--cache-mb", options.cache_mb) as server:
        process, resident = psutil.Process(server.process.pid), []
        with ThreadPoolExecutor(CLIENTS) as pool:
            for stage in range(STAGES):
                outcomes.update(pool.map(partial(send, server), range(stage, options.requests, STAGES)))
                wait_for(lambda: metric(server.client, "adjudge_queued_requests") == 0)
                resident.append(process.memory_info().rss / 2**20)
                print(f"{outcomes.total():6,} requests: {resident[-1]:.0f} MiB", flush=True)
        failures = metric(server.client, "adjudge_requests_total", status="500")
        abandoned = metric(server.client, "adjudge_requests_total", status="499")
        inflating = server.client.post("/v1/systemone", content=INFLATING, headers={"content-encoding": "zstd"})

    for (kind, status), count in sorted(outcomes.items(), key=str):
        print(f"{count:6,}  {kind}: {status or 'not read'}")
    print(f"the server counted {failures:.0f} failures and {abandoned:.0f} abandoned requests")
    milliseconds = 1000 * inflating.elapsed.total_seconds()
    print(f"{len(INFLATING):,} bytes that inflate to 1 GiB: {inflating.status_code} in {milliseconds:.0f} ms")
    if failures or any(status not in KINDS[kind][1] for kind, status in outcomes):
        sys.exit("failed: an unexpected status")
    if max(resident[STAGES // 2 :]) > (1 + MAX_GROWTH) * max(resident[: STAGES // 2]):
        sys.exit("failed: memory is still growing")


if __name__ == "__main__":
    main()
