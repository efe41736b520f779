"""Numbers of bytes, as people write them in settings."""

from __future__ import annotations

import re
from typing import Annotated

from pydantic import BeforeValidator

_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", 1):
    _UNITS |= dict.fromkeys([_letter, f"{_letter}b"], 1000**_power)
    _UNITS |= dict.fromkeys([f"{_letter}i", f"{_letter}ib"], 1024**_power)


def parse_size(value: object) -> int:
    """Pydantic's own `ByteSize` would read "1,5 GB" as one byte."""
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*([a-z]*)", str(value).strip().lower())
    if match is None or match[2] not in _UNITS:
        raise ValueError("expected a number of bytes, or a size such as 500MB or 1.5GiB")
    return round(float(match[1]) * _UNITS[match[2]])


Size = Annotated[int, BeforeValidator(parse_size)]
