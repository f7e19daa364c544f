"""Proof that a model, precision or engine gives the original's probabilities. docs/gate.md is the manual."""

from adjudge.gate.record import Record
from adjudge.gate.report import Limits, Report
from adjudge.gate.run import assert_passes, run_gate, save_records

__all__ = ["Limits", "Record", "Report", "assert_passes", "run_gate", "save_records"]
