"""A project's plan as tasks and edges, inside a DAG or one of its groups.

    start (setup) -> nodes -> end (teardown) -> done

Clearing a node so runs `start` and `end` again. A teardown neither holds up what follows nor fails
a run, so `done` waits for it and for the last nodes.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
from airflow import __version__ as airflow_version
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, BaseOperator, TaskGroup, XComArg

from kubedbt import cache, worker
from kubedbt.factory import Factory
from kubedbt.layout import Layout
from kubedbt.settings import Settings
from kubedbt.tasks import DbtEndOperator, DbtStartOperator, Group
from kubedbt.translator import Translator
from kubedbt_core import dags
from kubedbt_core.errors import KubedbtError
from kubedbt_core.kube import ApiError
from kubedbt_core.naming import safe
from kubedbt_core.plan import Options
from kubedbt_core.planner import find_node

log = logging.getLogger(__name__)

_OPTIONS = ("select", "exclude", "selector", "indirect_selection", "tests", "sources", "pack")
KEYWORDS = (*_OPTIONS, *Settings.__annotations__, "translator", "operator_args")
# Before 3.2 a teardown starts once its direct upstream tasks are done, though others still run.
_END_WAITS_FOR_ALL = tuple(map(int, airflow_version.split(".")[:2])) < (3, 2)


class Expansion:
    def __init__(self, dag: DAG, parent: TaskGroup, arguments: dict[str, Any]) -> None:
        operator_args = dict(arguments.get("operator_args") or {})
        # Graphs come from the cluster that the pods go to.
        inherited = {**dag.default_args, **parent.default_args, **operator_args}
        arguments.setdefault("kubernetes_conn_id", inherited.get("kubernetes_conn_id"))
        settings = Settings.taken_from(arguments)
        options = Options.of(**{key: arguments.get(key) for key in _OPTIONS})
        translator = arguments.get("translator") or Translator()
        translator = translator() if isinstance(translator, type) else translator
        self.prefix: str = parent.child_id("")
        self._dag = dag
        self._group = Group(settings, options, translator, self.prefix)
        self._running = worker.running_task(dag)
        self._tasks = None if self._running is None else worker.TaskDict.of(dag, self._running)
        self._layout: Layout | None = None
        self._own: dict[str, BaseOperator] = {}  # by their ids in the plan
        self._edges: list[tuple[str, bool, Any]] = []
        self._looping: set[tuple[str, bool]] = set()
        self._no_plan = "The project has no graph."
        self._is_full = False
        self._factory = Factory(self._group, dag, parent, operator_args)
        place: dict[str, Any] = {"dag": dag, "task_group": parent}
        shared: dict[str, Any] = {
            "weight_rule": "absolute",
            **operator_args,
            **place,
            "group": self._group,
            "outlets": [],
        }
        with self._making():
            self.start = DbtStartOperator(task_id="start", **shared)
            self.start.is_setup = True
            self.end = DbtEndOperator(task_id="end", **shared).as_teardown(setups=self.start)
            self.done = EmptyOperator(
                task_id="done", trigger_rule="all_success", weight_rule="absolute", **place
            )
        self.end.set_downstream(self.done)
        XComArg.apply_upstream_relationship(self.start, settings.templates)
        if self._tasks is not None:
            self._tasks.expansions.append(self)
        if self._running != "":
            self.expand()

    def __deepcopy__(self, memo: object) -> "Expansion":
        return self

    def owns(self, task_id: str) -> bool:
        own = (*self._own, "start", "end", "done")
        return task_id.startswith(self.prefix) and task_id.removeprefix(self.prefix) in own

    def expand(self) -> None:
        """Make the tasks anew: all of them, or on a worker the one that is about to run."""
        self._factory.clear()
        self._own, self._layout = {}, None
        self._is_full = self._tasks is None or self._tasks.needs_all
        running = self._running or ""
        if self._is_full:
            with self._making():
                self._make_all()
                for edge in self._edges:
                    self._draw(*edge)
        elif running.startswith(self.prefix) and not self.owns(running):
            self.make_one(running, planned=True)

    def make_one(self, task_id: str, *, planned: bool) -> BaseOperator | None:
        name = task_id.removeprefix(self.prefix)
        layout = self._load()
        with self._making():
            if layout and name in layout.tasks:
                self._own[name] = self._factory.planned(layout.tasks[name])
            elif name.startswith("missing-"):
                self._make_missing(name)
            elif not planned:
                self._own[name] = self._factory.pod(name)
                vars(self._own[name])["is_presumed"] = True
        return self._own.get(name)

    def keep_apart(self, name: str) -> None:
        """This node is about to get an edge to a task outside, so it leaves its pack."""
        options = self._group.options
        if options.pack and self._running != "":
            try:
                unique_id = self._unique_id(name)
            except KubedbtError:
                return
            if unique_id not in options.unpacked:
                unpacked = tuple(sorted([*options.unpacked, unique_id]))
                self._group.options = msgspec.structs.replace(options, unpacked=unpacked)
                self.expand()

    def connect(self, name: str, other: Any, *, upstream: bool) -> None:
        """`other` goes before the node if `upstream`, and otherwise after it."""
        self._edges.append((name, upstream, other))
        if self._is_full:
            with self._making():
                self._draw(name, upstream, other)

    def ends(self, name: str, *, first: bool) -> list[BaseOperator]:
        """The tasks that begin a node, or those after which it is built and tested."""
        if not self._is_full:
            return []
        try:
            return [self._own[each] for each in self._ends(name, first=first)]
        except KubedbtError as error:
            return [self._problem(name, f'dbt["{name}"]: {error}')]

    def _load(self) -> Layout | None:
        source = self._group.settings.source
        if self._layout is None:
            try:
                newest = source.newest()
                self._layout = self._group.layout(newest)
                self._factory.use(self._layout, has_links=bool(source.revision(newest).browse_url))
            except ApiError:
                # With no graph at all, an import error keeps the DAG as Airflow last saw it.
                if self._running is None:
                    raise
            except KubedbtError as error:  # `start` meets the same error, and fails with it.
                log.warning("DAG %s has no dbt tasks. %s", self._dag.dag_id, error)
                self._no_plan = str(error)
        return self._layout

    def _make_all(self) -> None:
        layout = self._load()
        for task in layout.tasks.values() if layout else ():
            self._own[task.id] = operator = self._factory.planned(task)
            for before in [self._own[each] for each in task.upstream] or [self.start]:
                _link(before, operator)
        for operator in self._own.values():
            if not operator.downstream_task_ids:
                _link(operator, self.done)
            if _END_WAITS_FOR_ALL or self.done.task_id in operator.downstream_task_ids:
                _link(operator, self.end)

    def _unique_id(self, name: str) -> str:
        source = self._group.settings.source
        newest = source.newest()
        key = newest.graph, "node", name
        return cache.remember(
            key, lambda: find_node(source.graph(newest), name).unique_id.encode()
        ).decode()

    def _ends(self, name: str, *, first: bool) -> Sequence[str]:
        if (name, first) in self._looping:
            raise KubedbtError("Its edges would make a cycle with the project's own.")
        if self._layout is None:
            raise KubedbtError(self._no_plan)
        unique_id, plan, nodes = (
            self._unique_id(name),
            self._layout.plan(),
            self._layout.graph.nodes,
        )
        found = list(plan.ready_after.get(unique_id, ()))
        if first:
            own = (t for t in plan.tasks.values() if t.subject == unique_id or unique_id in t.nodes)
            found = [each.id for each in own][:1]
            if nodes[unique_id].resource_type == "source":

                def reads(reader: str) -> bool:
                    inlined = (
                        p for p in nodes[reader].parents if nodes[p].materialized == "ephemeral"
                    )
                    return unique_id in nodes[reader].parents or any(map(reads, inlined))

                found += [task.id for task in plan.tasks.values() if any(map(reads, task.nodes))]
        if not found:
            raise KubedbtError(
                f"{unique_id} has no task here. It is not selected, or is never built."
            )
        return found

    def _draw(self, name: str, upstream: bool, other: Any) -> None:
        ours = self.ends(name, first=upstream)
        theirs = list(other.leaves if upstream else other.roots)
        befores, afters = (theirs, ours) if upstream else (ours, theirs)
        edges = _Upstream(self._dag)
        if any(dags.leads_to(edges, b.task_id, a.task_id) for a in befores for b in afters):
            self._looping.add((name, upstream))
            ours = self.ends(name, first=upstream)
        for task in ours:
            task.set_upstream(theirs) if upstream else task.set_downstream(theirs)

    def _problem(self, name: str, message: str) -> BaseOperator:
        task_id = f"missing-{safe(name)}"
        if task_id not in self._own:
            with self._making():
                self._own[task_id] = self._factory.problem(task_id, message)
        return self._own[task_id]

    def _make_missing(self, task_id: str) -> None:
        """On a worker, which needs the whole plan to say what is wrong."""
        if self._edges:
            self._is_full = True
            self._make_all()
            for edge in self._edges:
                self._draw(*edge)
            if task_id not in self._own:
                message = "The project has changed since this task was made. Start a new run."
                self._own[task_id] = self._factory.problem(task_id, message)

    @contextmanager
    def _making(self) -> Iterator[None]:
        if self._tasks is None:
            yield
            return
        before, self._tasks.is_making = self._tasks.is_making, True
        try:
            yield
        finally:
            self._tasks.is_making = before


class _Upstream(dict[str, set[str]]):
    def __init__(self, dag: DAG) -> None:
        self._tasks = dag.task_dict

    def __missing__(self, task_id: str) -> set[str]:
        return self._tasks[task_id].upstream_task_ids


def _link(before: BaseOperator, after: BaseOperator) -> None:
    before.downstream_task_ids.add(after.task_id)
    after.upstream_task_ids.add(before.task_id)
