"""One pod's part of a `dbt build`, run by dbt's own task with its selection and hooks taken over.

No selector names exactly one node, and dbt's own graph costs time in the project's size. So the
nodes and their order come from the plan.
"""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from kubedbt_runner import invocation, jinja_graph, shape, shortcuts
from kubedbt_runner.protocol import Failure
from kubedbt_runner.records import Record
from kubedbt_runner.report import results_of
from kubedbt_runner.workspace import Workspace

START, END = "on-run-start", "on-run-end"


@dataclass
class Part:
    nodes: Collection[str]
    order: Mapping[str, Sequence[str]] = field(default_factory=dict)
    executes: bool = True
    hooks: Collection[str] = ()
    creates_schemas: bool = True
    selected: Collection[str] = ()  # dbt's selected_resources
    notes: dict[str, Any] = field(default_factory=dict)
    earlier: Sequence[Record] = ()  # results from other pods, for on-run-end
    unfinished: Sequence[Record] = ()  # microbatch results whose failed batches alone can be run
    # Called with dbt's task once the project is parsed, before anything is compiled or run.
    on_parsed: Callable[[Any], None] | None = None
    task: Any = None  # dbt's, once it exists

    def run(self, space: Workspace, manifest: Any = None, more: Sequence[str] = ()) -> None:
        is_freshness = bool(self.nodes) and all(each.startswith("source.") for each in self.nodes)
        if is_freshness and self.executes:
            module, name, words = "freshness", "FreshnessTask", ["source", "freshness"]
        else:
            module, name, words = "build", "BuildTask", ["build", *build_arguments(space)]
        holder = importlib.import_module(f"dbt.task.{module}")
        on_loaded = shortcuts.skip_validation() if manifest is not None else lambda: None
        setattr(holder, name, _taken_over(getattr(holder, name), self, on_loaded))
        _inline_in_turn()
        if "threads" in space.request:
            words += ["--threads", str(space.request["threads"])]
        invocation.invoke(space, [*words, "--no-write-json", *more], manifest)


def build_arguments(space: Workspace) -> list[str]:
    request = space.request
    if request.get("full_refresh"):
        return ["--full-refresh"]
    words = []
    if "event_time_start" in request and invocation.release() >= (1, 9):
        for flag, text in (
            ("start", request["event_time_start"]),
            ("end", request["event_time_end"]),
        ):
            moment = datetime.fromisoformat(text).astimezone(timezone.utc)
            words += [f"--event-time-{flag}", f"{moment:%Y-%m-%d %H:%M:%S}"]
    return words


def _can_resume(result: Any, full_refresh: bool) -> bool:
    """A full refresh makes the table anew from its first batch, which would drop those kept."""
    own = result.node.config.full_refresh
    batches = result.batch_results
    return bool(batches.successful and batches.failed) and not (
        full_refresh if own is None else own
    )


def _inline_in_turn() -> None:
    """dbt compiles an ephemeral model before its children. Here the first to read it does.

    Two threads that did so at once would each put the model's own CTEs into it.
    """
    from dbt.compilation import Compiler

    inline, lock = Compiler._recursively_prepend_ctes, threading.RLock()

    def in_turn(compiler: Any, node: Any, *arguments: Any) -> Any:
        with lock if node.extra_ctes else nullcontext():
            return inline(compiler, node, *arguments)

    Compiler._recursively_prepend_ctes = in_turn


def _add_catalogs(config: Any) -> None:
    """dbt 1.11 gives the adapter those of catalogs.yml only when it parses."""
    import click

    catalogs = click.get_current_context().obj.get("catalogs")
    if not catalogs or invocation.release() >= (1, 12):
        return
    from dbt.adapters.catalogs import DbtCatalogIntegrationAlreadyExistsError
    from dbt.adapters.factory import get_adapter
    from dbt.config.catalogs import get_active_write_integration

    for catalog in catalogs:
        with suppress(DbtCatalogIntegrationAlreadyExistsError):
            get_adapter(config).add_catalog_integration(get_active_write_integration(catalog))


def _taken_over(base: Any, part: Part, on_loaded: Callable[[], None]) -> Any:
    import networkx
    from dbt import selected_resources
    from dbt.artifacts.schemas.results import RunStatus
    from dbt.graph import Graph, GraphQueue

    class Task(base):  # type: ignore[misc]
        def compile_manifest(self) -> None:
            self.config.load_dependencies()  # or the first node would, and validate them
            on_loaded()
            _add_catalogs(self.config)
            part.task = self
            if not isinstance(self.manifest.flat_graph, jinja_graph.LazyGraph):
                super().defer_to_manifest()
            if part.on_parsed:
                part.on_parsed(self)
            if missing := set(part.nodes) - shape.members(self.manifest).keys():
                raise Failure(f"With this task's settings, dbt has no {shape.listed(missing)}.")
            jinja_graph.restore(self.manifest.flat_graph, part.notes)
            self.compiler.initialize()
            graph = networkx.DiGraph()
            graph.add_nodes_from(part.nodes)
            edges = ((before, each) for each in part.nodes for before in part.order.get(each, ()))
            graph.add_edges_from(edge for edge in edges if edge[0] in graph)
            self.graph = Graph(graph)

        def defer_to_manifest(self) -> None:
            """Done before the parse is cut, since it makes `graph` anew from the nodes at hand."""

        def get_graph_queue(self) -> Any:
            selected_resources.set_selected_resources(part.selected)
            self.batch_map = {
                each.node.unique_id: each.batch_results
                for each in results_of(part.unfinished, self)
                if _can_resume(each, self.args.full_refresh)
            }
            return GraphQueue(self.graph.graph.copy(), self.manifest, set(part.nodes))

        def get_runner(self, node: Any) -> Any:
            # From dbt 1.12, a foreign key defers unless its target is among these.
            self.compiler.selected_node_ids = part.selected
            return super().get_runner(node)

        def create_schemas(self, adapter: Any, schemas: Any) -> None:
            if part.creates_schemas:
                super().create_schemas(adapter, schemas)

        def populate_adapter_cache(self, adapter: Any, *arguments: Any) -> None:
            # To list a schema late is safe only while no other thread changes it.
            nodes = map(shape.members(self.manifest).__getitem__, part.nodes)
            readers = [
                node for node in nodes if node.is_relational or node.resource_type == "unit_test"
            ]
            if part.executes and len(readers) > 1:
                super().populate_adapter_cache(adapter, *arguments)
            elif part.executes and readers and readers[0].is_relational:
                shortcuts.list_on_demand(adapter, readers[0])
            else:
                shortcuts.list_on_demand(adapter)

        def safe_run_hooks(self, adapter: Any, kind: Any, context: Any) -> Any:
            if kind not in part.hooks or not self.get_hooks_by_type(kind):
                return RunStatus.Success
            return super().safe_run_hooks(adapter, kind, context)

        def execute_nodes(self) -> Any:
            self.node_results += results_of(part.earlier, self)
            failed_start = part.hooks and any(
                each.thread_id == "main" and each.status == "error" for each in self.node_results
            )
            return (
                super().execute_nodes() if part.executes and not failed_start else self.node_results
            )

        def print_results_line(self, *arguments: Any) -> None:
            if part.executes:
                super().print_results_line(*arguments)

        def task_end_messages(self, results: Any) -> None:
            if part.executes:
                super().task_end_messages(results)

    return Task
