"""Tell a feed by exception whose records are seldom partial from whole rows with gaps."""

import math

import msgspec

from latentwatch.feeds import holding
from latentwatch.feeds.holding import Tag
from latentwatch.feeds.merging import CREDIT, Merger, Plan
from latentwatch.feeds.types import Record

TRIAL_RECORDS = 500
COMPLETE_COST = 10  # a record that leaves nothing out counts as this many


class Trial(msgspec.Struct, array_like=True):
    """Follows the tags of an asset that has sent a partial record. It changes no row."""

    tags: list[Tag]
    left: int = TRIAL_RECORDS

    def add(self, record: Record, plan: Plan) -> Merger | None:
        """Returns a merger for this record and later ones, once a tag has shown a deadband."""
        if not holding.are_sent_by_exception(self.tags, plan.habits):
            cells = record.cells()
            holding.update(self.tags, cells, cells)
            self.left -= 1 if record.has_absent else COMPLETE_COST
            return None
        for tag in self.tags:
            tag.time = -math.inf  # it was not kept up, and would make the feed look slow
        return Merger(self.tags, is_holding=True, credit=CREDIT)
