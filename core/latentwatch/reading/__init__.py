"""The one reader of data files, for every command: as loggers, historians and people save them."""

from latentwatch.reading.reader import Reader

__all__ = ["Reader"]
