"""What serving costs: time added to a request, throughput under 32 clients, and first requests of each length.

python -m benchmarks.serving MODEL overhead|throughput|lengths ... [--workload NAME] [--peer URL]
"""

import argparse
import http.client
import json
import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Any, TypeVar

import numpy as np

import adjudge
from benchmarks.servers import started
from benchmarks.workloads import TEXT, WORKLOADS, make_request

T = TypeVar("T")
Json = dict[str, Any]

CLIENTS = 32
SETTLE_SECONDS = 0.03  # lets one process's idle OpenMP workers stop spinning before the other is timed


def timed(function: Callable[..., T], *arguments: Any) -> tuple[float, T]:
    started = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - started, result


def connect(url: str) -> http.client.HTTPConnection:
    """The standard library's client, because it takes the least time from the cores under test."""
    return http.client.HTTPConnection(url.removeprefix("http://"))


def call(connection: http.client.HTTPConnection, request: Json | None) -> Json:
    """Decide a request or, given none, check health."""
    if request is None:
        connection.request("GET", "/health")
    else:
        connection.request("POST", "/v1/systemone", json.dumps(request).encode(), {"content-type": "application/json"})
    response = connection.getresponse()
    if response.status != 200:
        raise RuntimeError(f"status {response.status}: {response.read()!r}")
    return json.load(response)


def overhead(decider: adjudge.Decider, url: str, label: str, requests: Sequence[Json]) -> None:
    """Each request goes once to the server and once to the same model in this process, in alternating order."""
    ways = {"http": partial(call, connect(url)), "python": lambda request: decider.decide(**request)}
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    for number, request in enumerate(requests):
        for way in sorted(ways, reverse=bool(number % 2)):
            time.sleep(SETTLE_SECONDS)
            seconds[way].append(timed(ways[way], request)[0])
    low, middle, high = np.percentile(1000 * np.subtract(seconds["http"], seconds["python"]), (25, 50, 75))
    direct = 1000 * statistics.median(seconds["python"])
    print(f"{label}: {direct:.1f} ms in Python; HTTP adds {middle:.2f} ms (quartiles {low:.2f} and {high:.2f})")


def under_load(url: str, requests: Sequence[Json]) -> tuple[list[Json], float]:
    """The responses, and the longest that a health check took meanwhile."""
    waiting, responses, checks = iter(enumerate(requests)), {}, []

    def client() -> None:
        connection = connect(url)
        for number, request in waiting:
            responses[number] = call(connection, request)

    with ThreadPoolExecutor(CLIENTS + 1) as pool:

        def check_health() -> None:
            while not all(one.done() for one in clients):
                checks.append(timed(call, connect(url), None)[0])
                wait(clients, timeout=0.5)

        clients = [pool.submit(client) for _ in range(CLIENTS)]
        for one in (pool.submit(check_health), *clients):
            one.result()
    return [responses[number] for number in range(len(requests))], max(checks)


def throughput(decider: adjudge.Decider, url: str, peers: Sequence[str], requests: Sequence[Json]) -> None:
    batch_seconds, _ = timed(decider.decide_many, requests)
    print(f"decide_many: {len(requests) / batch_seconds:.2f} requests/s")
    seconds, (responses, health) = timed(under_load, url, requests)
    print(f"{CLIENTS} clients: {len(requests) / seconds:.2f} requests/s, {batch_seconds / seconds:.1%} of decide_many")
    print(f"slowest health check: {1000 * health:.0f} ms")
    same = 0
    for request, response in zip(requests, responses, strict=True):
        decider.engine.clear_cache()
        same += decider.decide(**request).model_dump() == response
    print(f"bit-identical to the request alone, with an empty cache: {same} of {len(requests)}")
    for peer in peers:
        call(connect(peer), requests[0] | {"state": "Warm up."})
        peer_seconds, _ = timed(under_load, peer, requests)
        print(f"{peer}: {len(requests) / peer_seconds:.2f} requests/s; adjudge is {peer_seconds / seconds:.2f}x")


def lengths(url: str) -> None:
    """On a server that has just become ready. The repeat has the same length and another first word, so no cache."""
    connection, words, rows = connect(url), TEXT.split() * 5, []
    counts = [round(count) + step for step, count in enumerate(np.geomspace(1, 900, 50))]
    random.Random(0).shuffle(counts)
    for count in counts:
        states = (f"{count:03}{digit} {' '.join(words[:count])}" for digit in "12")
        requests = ({"state": state, "questions": WORKLOADS["single"][1]} for state in states)
        rows.append([1000 * timed(call, connection, request)[0] for request in requests])
    ratios = [first / repeat for first, repeat in rows]
    first, repeat = rows[int(np.argmax(ratios))]
    print(f"first time over repeat, {len(rows)} lengths: median {statistics.median(ratios):.2f}, ", end="")
    print(f"worst {max(ratios):.2f} ({first:.0f} against {repeat:.0f} ms), very first request {ratios[0]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("parts", nargs="+", choices=("overhead", "throughput", "lengths"))
    parser.add_argument("--protocol", default="openjev")
    parser.add_argument("--workload", default="single", choices=WORKLOADS)
    parser.add_argument("--requests", type=int, default=96)
    parser.add_argument("--peer", action="append", default=[], help="the URL of another, idle System One server")
    options = parser.parse_args()

    decider, rng = adjudge.load(options.model, protocol=options.protocol), random.Random(0)

    def fresh(count: int) -> list[Json]:
        tokens = decider.protocol.tokenizer.encode
        return [make_request(options.workload, TEXT, lambda text: len(tokens(text)), rng) for _ in range(count)]

    decider.decide_many(fresh(2))
    with started("--model", options.model, "--protocol", options.protocol) as server:
        if "lengths" in options.parts:
            lengths(server.url)
        if "overhead" in options.parts:
            overhead(decider, server.url, "cached request", fresh(1) * options.requests)
            overhead(decider, server.url, "new state", fresh(options.requests))
        if "throughput" in options.parts:
            throughput(decider, server.url, options.peer, fresh(options.requests))


if __name__ == "__main__":
    main()
