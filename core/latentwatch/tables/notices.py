"""Notices about how files were read, and counts of what was skipped."""

import logging
import reprlib
from collections import Counter
from dataclasses import dataclass, field

import polars as pl

from latentwatch.errors import listing


@dataclass
class Notices:
    layout: dict[str, object] = field(default_factory=dict)
    passed_over: Counter[str] = field(default_factory=Counter)  # what -> how many
    unread_cells: Counter[str] = field(default_factory=Counter)  # column -> how many
    decisions: list[str] = field(default_factory=list)
    example: str = ""

    def add(self, what: str, count: int) -> None:
        if count > 0:
            self.passed_over[what] += count

    def add_cells(self, column: str, cells: pl.Series) -> None:
        if len(cells):
            self.unread_cells[column] += len(cells)
            self.example = self.example or f"{reprlib.repr(cells[0])} in {column!r}"

    def skipped(self) -> dict[str, int]:
        """How many of each kind of thing were left out of the table."""
        return dict(self.passed_over + Counter({"unreadable cells": self.unread_cells.total()}))

    def log(self) -> None:
        notices = list(dict.fromkeys(self.decisions))
        if self.passed_over:
            counts = ", ".join(f"{what}: {count:,}" for what, count in self.passed_over.items())
            notices.append(f"Passed over {counts}.")
        if self.unread_cells:
            notices.append(
                f"{self.unread_cells.total():,} cells cannot be read, such as {self.example}, and "
                f"count as missing. They are in {listing(list(self.unread_cells))}."
            )
        for notice in notices:
            logging.getLogger("latentwatch").warning("%s", notice)
