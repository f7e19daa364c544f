"""The progress file: an SQLite database of answers, each under a digest of its request.

An answer is either there or not, whatever stopped the run. The order of rows comes from the input alone, so none can
be lost, repeated or moved, and equal rows share one answer.
"""

import json
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from adjudge.batch.workers import Outcome
from adjudge.errors import AdjudgeError

APPLICATION = int.from_bytes(b"adjb")
VERSION = 1
COMMIT_SECONDS = 0.2

_CREATE = f"""
BEGIN;
PRAGMA application_id = {APPLICATION};
PRAGMA user_version = {VERSION};
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE outcomes (key BLOB PRIMARY KEY, answers BLOB, error TEXT);
COMMIT;
"""
_PENDING = "FROM plan WHERE error IS NULL AND NOT EXISTS (SELECT 1 FROM outcomes WHERE outcomes.key = plan.key)"


@contextmanager
def open_journal(path: Path | None) -> Iterator["Journal"]:
    """Held by one run at a time. With no path, it lasts as long as the block."""
    try:
        with closing(sqlite3.connect(path.absolute() if path else "", timeout=0, check_same_thread=False)) as database:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            _prepare(database, path)
            try:
                yield Journal(database)
            except AdjudgeError:
                if path and not database.execute("SELECT 1 FROM facts").fetchall():  # the job never began
                    database.close()
                    path.unlink()
                raise
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            raise AdjudgeError(f"another run is using {path}") from error
        if not isinstance(error, sqlite3.OperationalError):
            raise AdjudgeError(f"{path} is damaged or not a progress file ({error}); move it away") from error
        raise AdjudgeError(
            f"cannot write {path or 'a temporary file'}: {error}. Check the free space and permissions there and in "
            "the temporary folder, then run the same command to go on"
        ) from error


def _prepare(database: sqlite3.Connection, path: Path | None) -> None:
    application, version, tables = (
        database.execute(query).fetchone()[0]
        for query in ("PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master")
    )
    if tables and application != APPLICATION:
        raise AdjudgeError(f"{path} is not a progress file of adjudge; move it away")
    if version > VERSION:
        raise AdjudgeError(f"{path} has format {version}, and this adjudge reads up to {VERSION}; upgrade it")
    database.execute("PRAGMA journal_mode = WAL")
    database.execute("PRAGMA synchronous = NORMAL")
    if not tables:
        database.executescript(_CREATE)
    database.executescript("BEGIN EXCLUSIVE; COMMIT")
    database.execute("CREATE TEMP TABLE plan (number INTEGER PRIMARY KEY, key BLOB, error TEXT)")


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def recall(self, name: str) -> Any:
        found = self._database.execute("SELECT value FROM facts WHERE name = ?", [name]).fetchone()
        return found and json.loads(found[0])

    def note(self, **facts: Any) -> None:
        with self._database:
            pairs = [(name, json.dumps(value)) for name, value in facts.items()]
            self._database.executemany("REPLACE INTO facts VALUES (?, ?)", pairs)

    @property
    def has_answers(self) -> bool:
        return bool(self._database.execute("SELECT 1 FROM outcomes WHERE error IS NULL LIMIT 1").fetchone())

    def forget(self, *, answers: bool) -> None:
        """Drop the failures, so that they are tried again, and on request the answers too."""
        with self._database:
            self._database.execute("DELETE FROM outcomes WHERE error IS NOT NULL OR ?", [answers])

    def plan(self, rows: Iterable[tuple[bytes | None, str | None]]) -> None:
        """Take each row's key, or the reason why it has none. They are kept for this run only."""
        with self._database:
            self._database.executemany("INSERT INTO plan (key, error) VALUES (?, ?)", rows)
            self._database.execute("CREATE INDEX by_key ON plan (key)")

    def pending(self) -> tuple[int, int]:
        """How many rows lack an outcome, and how many different requests they make."""
        return self._database.execute(f"SELECT count(*), count(DISTINCT key) {_PENDING}").fetchone()

    def first_rows(self) -> Iterator[tuple[int, bytes]]:
        """For each request without an outcome, the first row that makes it (from 1) and its key."""
        # A page at a time: while a query is open, SQLite cannot fold its log back into the file.
        first = "number = (SELECT min(number) FROM plan AS same WHERE same.key = plan.key)"
        query = f"SELECT number, key {_PENDING} AND number > ? AND {first} ORDER BY number LIMIT 1024"
        after = 0
        while page := self._database.execute(query, [after]).fetchall():
            yield from page
            after = page[-1][0]

    def copies(self, key: bytes) -> int:
        """How many rows make this request."""
        return self._database.execute("SELECT count(*) FROM plan WHERE key = ?", [key]).fetchone()[0]

    def record(self, outcomes: Iterable[Outcome]) -> None:
        committed = 0.0
        try:
            for outcome in outcomes:
                self._database.execute("REPLACE INTO outcomes VALUES (?, ?, ?)", outcome)
                if time.monotonic() - committed > COMMIT_SECONDS:
                    self._database.commit()
                    committed = time.monotonic()
        finally:
            self._database.commit()

    def results(self) -> Iterator[tuple[bytes | None, str | None]]:
        """Each planned row's answers and error, in order."""
        return self._database.execute(
            "SELECT answers, coalesce(plan.error, outcomes.error) FROM plan LEFT JOIN outcomes USING (key) "
            "ORDER BY number"
        )
