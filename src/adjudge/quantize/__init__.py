"""Writing an int8 model, optionally to a stated error."""

from adjudge.quantize.budget import BudgetMissed, Outcome
from adjudge.quantize.run import quantize

__all__ = ["BudgetMissed", "Outcome", "quantize"]
