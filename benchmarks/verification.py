"""What the gate and compare cost.

python -m benchmarks.verification gate HuggingFaceTB/SmolLM2-360M-Instruct
python -m benchmarks.verification compare FOLDER   (writes two files of 4.1 GB there, and removes them)
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

POSITIONS, VOCABULARY = 4096, 248_320
ADJUDGE = [sys.executable, "-m", "adjudge"]


def gate(model: str, arguments: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "report.json"
        start = time.perf_counter()
        subprocess.run([*ADJUDGE, "gate", "--model", model, "--report", path, *arguments], check=False)
        total = time.perf_counter() - start
        report = json.loads(path.read_text())
    forward, load = (
        sum(report[side][key] for side in ("oracle", "candidate")) for key in ("forward_seconds", "load_seconds")
    )
    print(f"{total:.1f} s in all: {forward:.1f} s of forward passes, {load:.1f} s to load both sides")
    print(f"beyond the forward passes: {total / forward - 1:.1%}; loading aside: {(total - load) / forward - 1:.1%}")


def compare(place: str) -> None:
    rng = np.random.default_rng(0)
    rows, noise = (rng.normal(0, scale, (64, VOCABULARY)).astype("<f4") for scale in (3, 0.01))
    with tempfile.TemporaryDirectory(dir=place) as folder:
        paths = [Path(folder) / name for name in ("oracle.bin", "runtime.bin")]
        for path, block in zip(paths, (rows, rows + noise), strict=True):
            with path.open("wb") as file:
                for _ in range(POSITIONS // len(block)):
                    block.tofile(file)
        start, peak = time.perf_counter(), 0
        command = [*ADJUDGE, "compare", *paths, "--vocab-size", str(VOCABULARY), "--json"]
        process = psutil.Popen(command, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)  # on Linux, `shared` is the mapped files' pages
            time.sleep(0.05)
    seconds = time.perf_counter() - start
    print(f"status {process.returncode}, {seconds:.1f} s, {peak / 1e6:.0f} MB beyond the mapped files")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["gate", "compare"])
    parser.add_argument("target", help="a model for the gate, a folder for compare")
    options, rest = parser.parse_known_args()
    if options.what == "gate":
        gate(options.target, rest)
    else:
        compare(options.target)
