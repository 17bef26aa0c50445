"""The rule for quality flags. A reading of bad quality is missing; an uncertain one counts."""

import re

from latentwatch.formats.numbers import read_number

_BAD_WORD = re.compile(r"(?i)\W*(status|opc[ _]?quality)?[ _]?(bad|invalid|error|false)").match
_UA_BAD = re.compile(r"(?i)StatusBad|\(0x[89a-f][0-9a-f]{7}\)").search  # Telegraf puts words first
_HEXADECIMAL = re.compile(r"(?i)0x[0-9a-f]{1,8}").fullmatch

DA_UNCERTAIN, DA_GOOD = 64, 192  # OPC DA's codes are bad below the first
UA_BAD = 0x8000_0000


def is_bad(quality: object, zero_is_bad: bool = False) -> bool:
    """Reads words, booleans, and the codes of OPC DA and OPC UA.

    0 is good in OPC UA and bad in OPC DA, and 1 often means "valid". Both count as good, unless the
    other codes of a table show that it is OPC DA.
    """
    if isinstance(quality, str):
        if _BAD_WORD(text := quality.strip()[:1000]) or _UA_BAD(text):
            return True
        quality = int(text, 16) if _HEXADECIMAL(text) else text
    if isinstance(quality, bool):
        return not quality
    code = read_number(quality)
    return code < 0 or code >= UA_BAD or (0 if zero_is_bad else 2) <= code < DA_UNCERTAIN
