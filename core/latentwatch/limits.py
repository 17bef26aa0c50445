"""Limits on input. Anything past one is refused with `TooLargeError`, or rejected by row."""

from latentwatch.errors import TooLargeError

MAX_BODY_BYTES = 16 * 2**20  # of one request or stream entry
MAX_RECORDS = 100_000  # in one body
MAX_CELLS = 2**24  # records times columns in one body, however few of them are filled
MAX_COLUMNS = 10_000  # of a CSV body, an Arrow stream or a block, beside the model's sensors
MAX_CONTAINERS = 5 * MAX_RECORDS  # JSON objects and arrays, which cost far more memory than text
MAX_NAME_LENGTH = 256  # characters of an asset, time, id or tag


def check_body_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLargeError(f"the body is over {MAX_BODY_BYTES // 2**20} MiB; send it in parts")


def check_width(columns: int, sensors: int) -> None:
    if columns > MAX_COLUMNS + sensors:
        raise TooLargeError(f"the table has over {MAX_COLUMNS:,} unused columns; leave them out")


def check_table_size(records: int, columns: int = 1) -> None:
    if records > MAX_RECORDS:
        raise TooLargeError(f"the body holds over {MAX_RECORDS:,} records; send it in parts")
    if records * columns > MAX_CELLS:
        raise TooLargeError(
            f"{records:,} records of {columns:,} columns are over {MAX_CELLS:,} cells; "
            "send them in parts"
        )
