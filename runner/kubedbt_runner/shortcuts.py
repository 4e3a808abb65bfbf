"""Work that dbt repeats in every call, and that a pod of one node can leave out."""

from __future__ import annotations

import sys
import threading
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


def list_on_demand(adapter: Any, node: Any = None) -> None:
    """In place of dbt's listing of every schema before its first node.

    To find one table dbt makes an object of each in its schema, at half a millisecond apiece.
    `node` asks for its own, and for scratch ones named after it, so only those are kept. Any other
    question about that schema has it listed again, in full.
    """
    list_relations, lock, thread = adapter.list_relations, threading.RLock(), _Thread()
    is_narrow: dict[tuple[str, str], bool] = {}

    def list_(database: str, schema: str) -> Any:
        key = (str(database).lower(), str(schema).lower())
        with lock:
            # dbt also takes a schema for listed once it has built or renamed one relation in it.
            is_listed = key in is_narrow and (database, schema) in adapter.cache
            if is_listed and (thread.wants_own or not is_narrow[key]):
                return list_relations(database, schema)
            adapter.cache.drop_schema(database, schema)
            is_narrow[key] = thread.wants_own
            connection = adapter.connections.get_if_exists()
            is_first_query = connection and connection.state != "open"
            relations = list_relations(database, schema)
            if is_first_query and adapter.type() == "postgres":
                # Or the node's transaction would have begun, too early for a SET TRANSACTION.
                connection.handle.commit()
            return relations

    adapter.list_relations = list_
    # A microbatch model's batches run in several threads.
    if node and adapter.type() in _LISTING_ADAPTERS and not node.config.get("batch_size"):
        _narrow(adapter, node.identifier.lower(), thread)


class _Thread(threading.local):
    wants_own = False


def _narrow(adapter: Any, prefix: str, thread: _Thread) -> None:
    get_relation, read_result = adapter.get_relation, adapter.connections.get_result_from_cursor

    def get(database: str, schema: str, identifier: str) -> Any:
        thread.wants_own = str(identifier).lower().startswith(prefix)
        try:
            return get_relation(database, schema, identifier)
        finally:
            thread.wants_own = False

    def read(cursor: Any, *arguments: Any) -> Any:
        if thread.wants_own and tuple(each[0] for each in cursor.description or ()) == _LISTING:
            rows = [row for row in cursor.fetchall() if row[1].lower().startswith(prefix)]
            cursor = SimpleNamespace(description=cursor.description, fetchall=lambda: rows)
        return read_result(cursor, *arguments)

    adapter.get_relation, adapter.connections.get_result_from_cursor = get, read
