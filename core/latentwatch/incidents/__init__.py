"""One alarm for one fault: incidents, which open, re-alarm and close, for each asset."""

from latentwatch.incidents.tracker import Tracker
from latentwatch.incidents.types import Incident, Rules

__all__ = ["Incident", "Rules", "Tracker"]
