"""The incidents stage: one alarm for one fault, which opens, re-alarms and closes."""
