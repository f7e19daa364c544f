"""Where two runtimes' logits part ways. docs/compare.md is the manual."""

from adjudge.compare.results import Comparison
from adjudge.compare.run import run_compare

__all__ = ["Comparison", "run_compare"]
