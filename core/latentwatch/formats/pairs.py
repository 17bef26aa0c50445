"""Read a record that a producer wrote to the stream as name, value, name, value..."""

from types import GenericAlias

import msgspec

from latentwatch.columns import Columns
from latentwatch.formats.records import Row, Rows, layout_of


class PairsReader:
    """Reads the entries that have these names, in this order."""

    def __init__(self, columns: Columns, names: list[bytes]) -> None:
        self.names = names
        places = {_text(name): 2 * place + 1 for place, name in enumerate(names)}
        self._layout = layout = layout_of(columns, places)
        self._reading_places = [places[key] for key in layout.reading_keys]
        self._meta_places = [places[key] for key in layout.meta_keys]
        self._ignored = (None,) * (len(places) - len(layout.reading_keys) - len(layout.meta_keys))
        floats = GenericAlias(tuple, (float,) * len(layout.reading_keys))
        self._decode_floats = msgspec.json.Decoder(floats).decode

    def read(self, pairs: list[bytes]) -> Rows:
        cells = [pairs[place] for place in self._reading_places]
        try:  # msgspec reads plain numbers three times as fast as `float` does
            readings: Row = self._decode_floats(b"[%b]" % b",".join(cells))
        except ValueError:
            readings = tuple(map(_text, cells))
        meta = [_text(pairs[place]) for place in self._meta_places]
        return Rows(self._layout, [(*readings, *meta, *self._ignored)])


def _text(content: bytes) -> str:
    return content.decode(errors="replace")
