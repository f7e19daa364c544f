"""Hold adjudge's precisions and llama-server's GGUFs against one float32 record, on the same token ids.

adjudge gate --model MODEL --record-only --save-oracle oracle.json
python -m benchmarks.fidelity oracle.json --model MODEL --precision auto int8 --llama-server PATH --gguf FILE...
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import httpx
import numpy as np
import torch
from scipy.special import softmax

import adjudge
from adjudge.gate.inputs import read_record
from adjudge.gate.record import Pass
from adjudge.gate.suite import HELD_OUT
from adjudge.prompts import Prompt
from benchmarks import peers


def native(model: str, precision: str, passes: Sequence[Pass]) -> list[Sequence[float]]:
    prompts = [Prompt(np.empty(0, np.int32), np.array(one.ids, np.int32), tuple(one.labels)) for one in passes]
    return [reading.logits for reading in adjudge.load(model, precision=precision, cache_mb=64).engine.read(prompts)]


def served(url: str, passes: Sequence[Pass]) -> list[Sequence[float]]:
    results = []
    for one in passes:
        # The bias makes it write a label, which is a whole character; the probabilities are from before the bias.
        body = {"prompt": one.ids, "n_predict": 1, "n_probs": 1000, "logit_bias": [[one.labels[0], 100]]}
        response = httpx.post(f"{url}/completion", json=body, timeout=None)
        if response.is_error:
            raise SystemExit(response.text)
        [token] = response.json()["completion_probabilities"]
        logprobs = {entry["id"]: entry["logprob"] for entry in token["top_logprobs"]}
        results.append([logprobs[label] for label in one.labels])
    return results


def show(name: str, passes: Sequence[Pass], logits: list[Sequence[float]]) -> None:
    apart = [np.abs(softmax(one.logits) - softmax(z)) for one, z in zip(passes, logits, strict=True)]
    print(f"| {name} | {np.mean([dp.mean() for dp in apart]):.4f} | {max(dp.max() for dp in apart):.4f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("record", type=Path)
    parser.add_argument("--model", nargs="+", default=[], help="each runs at each --precision")
    parser.add_argument("--precision", nargs="+", default=["auto"])
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--gguf", nargs="+", type=Path, default=[])
    parser.add_argument("--max-tokens", type=int, default=400, help="leave longer prompts out")
    options = parser.parse_args()

    rows = [row for row in read_record(options.record).rows if row.part == HELD_OUT]
    passes = [one for row in rows for one in row.prompts or () if len(one.ids) <= options.max_tokens]
    print(f"| {len(passes)} held-out prompts | mean dp | largest dp |\n|---|---|---|")
    for model in options.model:
        for precision in options.precision:
            show(f"adjudge {Path(model).name} {precision}", passes, native(model, precision, passes))
    for gguf in options.gguf:
        with peers.llama_url(options.llama_server, gguf, "-fa on -c 4096 -np 1", torch.get_num_threads()) as url:
            show(f"llama-server {gguf.stem}", passes, served(url, passes))


if __name__ == "__main__":
    main()
