"""The decisions that turn a node into a task. Subclass, override one, and call `super()`."""

from typing import Any

from airflow.sdk import Asset, BaseOperator

from kubedbt.assets import node_asset
from kubedbt_core import naming
from kubedbt_core.graph import Graph, Node
from kubedbt_core.plan import Kind


class Translator(naming.Naming):
    """`task_id`, `group` and `label` come from `Naming`.

    Their answers are cached, so they may depend only on the node, the translator's attributes and
    the file that defines it.
    """

    def asset(self, graph: Graph, node: Node) -> Asset | None:
        """What is emitted once the node is built and its tests have passed."""
        return node_asset(graph, node)

    def operator_args(self, node: Node, kind: Kind) -> dict[str, Any]:
        """For one task: over the DAG's `operator_args`, and under the node's own `meta`."""
        return {}

    def operator(self, node: Node, kind: Kind, **arguments: Any) -> BaseOperator | None:
        """Another operator to take a pod's place. Pass `arguments` on to it."""
        return None


class FolderTranslator(Translator, naming.ByFolder):
    """A group for each folder."""


class CosmosTranslator(Translator, naming.Cosmos):
    """Cosmos's task ids."""
