"""Whether a run's own parse still has the nodes and edges that its tasks were planned from."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from kubedbt_runner.protocol import Failure

TESTS = ("test", "unit_test")
_BUILT = ("model", "seed", "snapshot", "function")


def members(manifest: Any) -> dict[str, Any]:
    functions = getattr(manifest, "functions", {})
    return {**manifest.nodes, **manifest.sources, **manifest.unit_tests, **functions}


def edges(manifest: Any) -> dict[str, list[str]]:
    return {
        unique_id: sorted(set(node.depends_on_nodes))
        for unique_id, node in members(manifest).items()
        if getattr(node.config, "enabled", True)
    }


def is_executed(node: Any) -> bool:
    return node.resource_type in (*_BUILT, *TESTS) and not node.is_ephemeral_model


def check(
    manifest: Any, selected: set[str], planned: set[str], published: Mapping[str, list[str]]
) -> None:
    """`selected` is dbt's own selection, from this run's parse."""
    nodes, now = members(manifest), edges(manifest)
    wanted = {each for each in selected if each in nodes and is_executed(nodes[each])}
    tests = {each for each in wanted | planned if each.partition(".")[0] in TESTS}
    sources = {each for each in planned if each.startswith("source.")}
    # The DAG's `tests` and `sources` leave out nodes that dbt selects.
    added = (wanted - tests - planned) if planned - tests - sources else set()
    added |= (wanted & tests) - published.keys() if planned & tests else set()
    gone = (planned - wanted - sources) | (sources - now.keys())
    rewired, waiting = set(), list(planned - gone)
    seen = set(waiting)
    for each in waiting:
        if now[each] != published.get(each):
            rewired.add(each)
        new = [parent for parent in now[each] if parent in now and parent not in seen]
        seen.update(new)
        waiting += new
    changes = {"adds": added, "removes": gone, "changes the parents of": rewired - added}
    if found := [f"{verb} {listed(ids)}" for verb, ids in changes.items() if ids]:
        raise Failure(
            f"This run's parse {' and '.join(found)}, so the DAG's tasks do not fit it. "
            "A var, env value or target that shapes the graph belongs in the DbtProject."
        )


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return ", ".join(sorted(names)[:10]) + more
