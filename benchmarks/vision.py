"""Time a Clef request, and six OpenJev questions on an image, against transformers and llama-server.

python -m benchmarks.shapes 0.8B FOLDER --clef --tokenizer QWEN35_TOKENIZER
python -m benchmarks.vision FOLDER [--llama-server PATH --clef-gguf FILE --openjev-gguf FILE --mmproj FILE]
"""

import argparse
import base64
import gc
import io
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from PIL import Image

import adjudge
from adjudge.decider import begin
from adjudge.loading import find_checkpoint
from adjudge.protocols import open_protocol
from adjudge.protocols.base import Protocol
from adjudge.schema import as_request
from adjudge.settings import Settings
from benchmarks import peers
from benchmarks.run import median_seconds
from benchmarks.workloads import QUESTIONS, TEXT

CLEF_TOKENS = 450
PROTOCOLS = {"clef": "clef", "image": "openjev"}
LLAMA_FLAGS = "-fa on -kvu -c 16384 -cram 0 -np 8"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--workloads", nargs="+", choices=PROTOCOLS, default=list(PROTOCOLS))
    parser.add_argument("--side", nargs="+", type=int, default=[448], help="of the square image")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeats", type=int, default=3, help="the median is shown")
    parser.add_argument("--transformers", action=argparse.BooleanOptionalAction, default=True)
    for name in ("llama-server", "clef-gguf", "openjev-gguf", "mmproj"):
        parser.add_argument(f"--{name}", type=Path)
    parser.add_argument("--llama-flags", action="append", help=f"repeatable; default: {LLAMA_FLAGS}")
    return parser.parse_args()


def as_case(protocol: Protocol, request: dict[str, Any]) -> peers.Case:
    return peers.Case(request, [prompt.ids.tolist() for prompt in next(begin(protocol, as_request(request)))])


def make_case(protocol: Protocol, side: int, rng: random.Random) -> peers.Case:
    """A state, and an image, that no earlier request had."""
    state = "".join(rng.choices("bcdfghjklmnpqrstvwxz", k=4))
    if protocol.joint:
        request, words = {"state": state, "questions": dict(list(QUESTIONS.items())[:3])}, iter(TEXT.split())
        while len((case := as_case(protocol, request)).prompts[0]) < CLEF_TOKENS:
            request["state"] += f" {next(words)}"
        return case
    Image.frombytes("RGB", (16, 16), rng.randbytes(768)).resize((side, side)).save(file := io.BytesIO(), "JPEG")
    image = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return as_case(protocol, {"state": f"{state}: the customer's photo.", "questions": QUESTIONS, "images": [image]})


@contextmanager
def in_process(model: str, **options: Any) -> Iterator[peers.Run]:
    decider = adjudge.load(model, **options)
    yield lambda case: decider.decide(**case.request)


def contenders(options: argparse.Namespace, workload: str) -> Iterator[tuple[str, AbstractContextManager[peers.Run]]]:
    settings = {"protocol": PROTOCOLS[workload], "threads": options.threads}
    yield "adjudge", in_process(options.model, **settings)
    if options.llama_server:
        for flags in options.llama_flags or [LLAMA_FLAGS]:
            gguf, more = options.clef_gguf, ""
            if workload == "image":
                gguf, more = options.openjev_gguf, f" --mmproj {options.mmproj}"
            yield f"llama-server {flags}", peers.llama_server(options.llama_server, gguf, flags + more, options.threads)
    if options.transformers:
        yield "transformers bfloat16", in_process(f"transformers:{options.model}", precision="bfloat16", **settings)


def main() -> None:
    options, rng = parse_options(), random.Random(0)
    print("| workload | engine | ms per request | relative to adjudge |\n|---|---|---|---|")
    for workload in options.workloads:
        protocol = open_protocol(find_checkpoint(options.model), Settings(protocol=PROTOCOLS[workload]))
        for side in options.side if workload == "image" else [0]:
            cases = [make_case(protocol, side, rng) for _ in range(options.repeats)]
            warm_up, ours = [make_case(protocol, 256, rng)], None
            for name, contender in contenders(options, workload):
                with contender as run:
                    median_seconds(run, warm_up)
                    seconds = median_seconds(run, cases)
                del run
                gc.collect()
                ours = ours or seconds
                print(
                    f"| {workload} {side or ''} | {name} | {1000 * seconds:,.0f} | {seconds / ours:.2f} |", flush=True
                )


if __name__ == "__main__":
    main()
