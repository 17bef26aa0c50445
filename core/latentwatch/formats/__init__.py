"""Decoders for each form of record, and the rules for names, numbers and times that they share."""
