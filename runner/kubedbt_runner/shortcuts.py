"""Work that dbt repeats in every call, and that a pod of one node can leave out."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

# Those known to list a schema by one query with these columns.
_LISTING_ADAPTERS = ("postgres", "duckdb")
_LISTING = ("database", "name", "schema", "type")


def skip_validation() -> Callable[[], None]:
    """Of the project and the profile, which `start` has validated. Returns what undoes it."""
    from dbt_common.dataclass_schema import dbtClassMixin

    validate = vars(dbtClassMixin)["validate"]
    dbtClassMixin.validate = classmethod(lambda *_: None)
    return lambda: setattr(dbtClassMixin, "validate", validate)


def name_callers_quickly() -> None:
    """To name the module that declares a flag, dbt looks up the source of every frame."""
    try:
        from dbt_common import behavior_flags
    except ImportError:  # It came during dbt 1.8.
        return

    def caller() -> str:
        frames = traceback.walk_stack(sys._getframe(1))
        names = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
        return next(name for name in names if name != behavior_flags.__name__)

    behavior_flags.BehaviorFlagRendered._default_source = staticmethod(caller)


def list_own_relations(adapter: Any, node: Any) -> None:
    """To find one table dbt makes an object of each in its schema, at half a millisecond apiece.

    A node asks for its own, and for scratch ones named after it, so only those are kept. Any other
    question about that schema has it listed again, in full.
    """
    # A microbatch model's batches run in several threads.
    if adapter.type() not in _LISTING_ADAPTERS or node.config.get("batch_size"):
        return
    prefix = node.identifier.lower()
    get_relation, list_relations = adapter.get_relation, adapter.list_relations
    read_result = adapter.connections.get_result_from_cursor
    narrowed: set[tuple[str, str]] = set()
    is_own = False

    def get(database: str, schema: str, identifier: str) -> Any:
        nonlocal is_own
        is_own = str(identifier).lower().startswith(prefix)
        try:
            return get_relation(database, schema, identifier)
        finally:
            is_own = False

    def list_(database: str, schema: str) -> Any:
        key = (str(database).lower(), str(schema).lower())
        if is_own and (database, schema) not in adapter.cache:
            narrowed.add(key)
        elif not is_own and key in narrowed:
            narrowed.remove(key)
            adapter.cache.drop_schema(database, schema)
        return list_relations(database, schema)

    def read(cursor: Any, *arguments: Any) -> Any:
        if is_own and tuple(each[0] for each in cursor.description or ()) == _LISTING:
            rows = [row for row in cursor.fetchall() if row[1].lower().startswith(prefix)]
            cursor = SimpleNamespace(description=cursor.description, fetchall=lambda: rows)
        return read_result(cursor, *arguments)

    adapter.get_relation, adapter.list_relations = get, list_
    adapter.connections.get_result_from_cursor = read
