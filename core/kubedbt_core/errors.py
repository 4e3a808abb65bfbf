"""Errors whose message is for the user: it names the thing, the cause and the next step."""

import difflib
from collections.abc import Iterable


class KubedbtError(Exception):
    """Shown as its message alone, with no traceback."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, with its leading space; empty when nothing is near."""
    nearest = difflib.get_close_matches(name, sorted(set(known)))
    return " Did you mean " + " or ".join(f'"{near}"' for near in nearest) + "?" if nearest else ""
