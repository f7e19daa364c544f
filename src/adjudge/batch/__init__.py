"""Answering every row of a table, here or on a Ray cluster."""

from adjudge.batch.job import Progress, Summary, answer_rows, run

__all__ = ["Progress", "Summary", "answer_rows", "run"]
