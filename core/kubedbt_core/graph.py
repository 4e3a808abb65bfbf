"""The published graph: what selection and planning need, and no SQL, hooks or env values.

The controller and the plugin upgrade separately, so fields are only added, each with a default.
"""

import zlib
from typing import Any

import msgspec

FORMAT = 1


class Column(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    description: str = ""
    data_type: str = ""


class Node(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Anything that dbt can select: a model, seed, snapshot, test, source, exposure and so on."""

    unique_id: str
    resource_type: str
    name: str
    package: str
    path: str = ""  # dbt's original_file_path, within the node's package
    fqn: tuple[str, ...] = ()
    parents: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    materialized: str = ""
    version: str = ""
    source_name: str = ""
    database: str = ""
    schema: str = ""
    alias: str = ""  # a source's identifier
    description: str = ""
    owner: str = ""
    columns: tuple[Column, ...] = ()
    meta: dict[str, Any] = {}

    @property
    def operator_args(self) -> dict[str, Any]:
        """The node's own task settings."""
        own: dict[str, Any] = self.meta.get("kubedbt") or self.meta.get("cosmos", {}).get(
            "operator_kwargs", {}
        )
        return own


class Graph(msgspec.Struct, frozen=True, omit_defaults=True):
    format: int
    project: str
    adapter: str
    dbt_version: str
    nodes: dict[str, Node]
    # Where the warehouse is, for asset URIs: those of host, port, account and path that the
    # profile has.
    warehouse: dict[str, str] = {}


def encode(graph: Graph) -> bytes:
    """Equal graphs give equal bytes."""
    return zlib.compress(msgspec.json.encode(graph, order="deterministic"))


def decode(data: bytes) -> Graph:
    return msgspec.json.decode(zlib.decompress(data), type=Graph)
