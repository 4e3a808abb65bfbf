"""Durations as people write them in YAML."""

import re

PATTERN = "^([0-9]{1,6}([.][0-9]+)?[smhd])+$"
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds(duration: str) -> float:
    """A duration such as 1h30m. Anything below one second counts as one."""
    parts = re.findall(r"([0-9.]+)([smhd])", duration)
    return max(1.0, sum(float(count) * _UNITS[unit] for count, unit in parts))
