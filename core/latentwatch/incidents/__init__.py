"""One alarm for one fault: incidents, which open, re-alarm and close, for each asset."""

from latentwatch.incidents.entries import Incident, Rules
from latentwatch.incidents.tracker import Tracker

__all__ = ["Incident", "Rules", "Tracker"]
