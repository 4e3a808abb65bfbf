"""What the planner takes and gives."""

from typing import Literal

import msgspec

Kind = Literal["run", "test", "unit_test", "freshness", "pack"]


class Options(msgspec.Struct, frozen=True):
    select: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    selector: str | None = None
    indirect_selection: Literal["eager", "cautious", "buildable", "empty"] | None = None
    tests: Literal["after_each", "build", "after_all", "none", "only"] = "after_each"
    sources: Literal["tests", "freshness", "none"] = "tests"
    pack: Literal["auto", "all"] | tuple[str, ...] = ()
    # Unique ids of nodes that stay out of every pack, because a task outside the plan has an
    # edge to or from them.
    unpacked: tuple[str, ...] = ()


class Task(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One pod."""

    # Within the DbtTaskGroup: the path of groups and the task's name, joined by dots.
    id: str
    kind: Kind
    nodes: tuple[str, ...]
    # The node that the task is named after and takes its settings from; none for a pack.
    subject: str = ""
    upstream: tuple[str, ...] = ()
    # For each of `nodes` that has any, the others of `nodes` that must succeed before it.
    order: dict[str, tuple[str, ...]] = {}
    # The number of tasks on the longest path that starts here.
    priority: int = 1


class Plan(msgspec.Struct, frozen=True):
    # By id; every task comes after its upstream tasks.
    tasks: dict[str, Task]
    # For each node that is built or tested: the fewest tasks whose success means that it is built
    # and that its own tests have passed.
    ready_after: dict[str, tuple[str, ...]]
