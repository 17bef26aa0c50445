"""The rules of the align stage, for one asset's records at a time."""
