"""Deliver incidents to other systems."""
