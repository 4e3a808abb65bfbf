"""Calling dbt in this process, as one part of a run that many pods share."""

from __future__ import annotations

import gc
import multiprocessing
from datetime import datetime, timezone
from typing import Any

from kubedbt_runner import deferred, parsing, shortcuts
from kubedbt_runner.protocol import TESTED, Failure, Run
from kubedbt_runner.workspace import Workspace, dbt_version


def load_dbt() -> None:
    """Import dbt, which is most of what a small task costs."""
    version = dbt_version()
    if release() < (1, 8):
        raise Failure(f"The image has dbt-core {version}, and kubedbt needs 1.8 or later.")
    import dbt.mp_context

    # dbt takes only locks from it, and those of "spawn" start a second Python to watch over them.
    dbt.mp_context._MP_CONTEXT = multiprocessing.get_context("fork")
    if release() in TESTED:
        deferred.defer_serializers()
        with deferred.deferred_dataclass_methods():
            import dbt.cli.main
            import dbt.task.build
        shortcuts.name_callers_quickly()
    import dbt.cli.main


def release() -> tuple[int, ...]:
    return tuple(int(part) for part in dbt_version().split(".")[:2])


def collect_garbage() -> None:
    """For work that is long enough to leave any."""
    gc.freeze()
    gc.set_threshold(200_000, 20, 100)
    gc.enable()


def invoke(space: Workspace, words: list[str], manifest: Any = None, last: Any = ()) -> Any:
    """Returns dbt's answer, whether or not its nodes succeeded. `last` overrides our arguments."""
    from dbt.cli.main import dbtRunner
    from dbt.parser.manifest import ManifestLoader

    if manifest is None:
        collect_garbage()
        if release() in TESTED:
            parsing.remember_repeats()
    target = []
    if not space.project.get("cached") and words[0] not in ("deps", "debug"):
        # No later parse reads it, and it holds the values of environment variables.
        ManifestLoader.write_manifest_for_partial_parse = lambda _: None
        target = ["--target-path", str(space.target_dir), "--no-partial-parse"]
    if "run" in space.request:
        _pin(space.request["run"])
    if space.request.get("backfill") and release() >= (1, 9):
        _refuse_latest_batches()
    has_own_window = any(word.startswith("--event-time") for word in space.private.get("args", ()))
    if "event_time_start" in space.request and not has_own_window and release() >= (1, 9):
        _refresh_from_begin()
    answer = dbtRunner(manifest=manifest).invoke([*words, *space.arguments(), *target, *last])
    error = answer.exception
    if isinstance(error, (Failure, KeyboardInterrupt)):
        raise error
    if error:
        raise Failure(one_line(str(error) or repr(error)), retry=is_worth_retrying(error))
    return answer


def is_worth_retrying(error: BaseException) -> bool:
    from dbt_common.exceptions import DbtDatabaseError, DbtRuntimeError

    if isinstance(error, DbtDatabaseError):
        return True
    # Adapters raise the plain class for what their driver raises. Subclasses blame the project.
    return type(error) is DbtRuntimeError or not type(error).__module__.startswith("dbt")


def one_line(message: str) -> str:
    """dbt gives an error's kind and file on one line, and its cause on the next."""
    lines = [line.strip() for line in message.strip().splitlines() if line.strip()]
    first = ": ".join([*(line.rstrip(":") for line in lines[:1]), *lines[1:2]])
    return "\n".join([first, *lines[2:]])


def warehouse(config: Any) -> dict[str, str]:
    """Where the profile points, with nothing that logs in."""
    keys = ("host", "port", "account", "path", "database", "schema")
    found = {key: getattr(config.credentials, key, None) for key in keys}
    return {key: str(value).partition("?")[0] for key, value in found.items() if value}


def _pin(run: Run) -> None:
    """Give dbt the run's id and start time, in place of those that it makes for each call."""
    from dbt import tracking
    from dbt.cli import requires
    from dbt_common import invocation

    started_at = datetime.fromisoformat(run["started_at"]).astimezone(timezone.utc)

    def set_id() -> None:
        invocation._INVOCATION_ID = run["invocation_id"]
        zone = getattr(invocation, "_INVOCATION_STARTED_AT", started_at).tzinfo
        invocation._INVOCATION_STARTED_AT = started_at.replace(tzinfo=zone)

    def set_start(*arguments: Any) -> None:
        tracking.initialize_from_flags(*arguments)
        tracking.active_user.run_started_at = started_at

    requires.reset_invocation_id = set_id
    requires.initialize_from_flags = set_start


def _refresh_from_begin() -> None:
    """Or a full refresh would replace a microbatch model's history by the run's interval.

    The model's own config can ask for one, and so can DBT_FULL_REFRESH.
    """
    from dbt.flags import get_flags
    from dbt.materializations.incremental.microbatch import MicrobatchBuilder

    initialize = MicrobatchBuilder.__init__

    def without_interval(builder: Any, model: Any, **settings: Any) -> None:
        own = model.config.full_refresh
        if getattr(get_flags(), "FULL_REFRESH", False) if own is None else own:
            settings.update(event_time_start=None, event_time_end=None)
        initialize(builder, model, **settings)

    MicrobatchBuilder.__init__ = without_interval


def _refuse_latest_batches() -> None:
    """They would leave a backfill green with its dates unbuilt."""
    from dbt.materializations.incremental.microbatch import MicrobatchBuilder
    from dbt_common.exceptions import CompilationError

    start_time = MicrobatchBuilder.build_start_time

    def checked(builder: Any, checkpoint: Any) -> Any:
        if builder.is_incremental and not builder.event_time_start:
            raise CompilationError(
                "This backfill gives the microbatch model no data interval to build. Use no "
                'full_refresh, and a schedule such as CronDataIntervalTimetable("@daily", "UTC").'
            )
        return start_time(builder, checkpoint)

    MicrobatchBuilder.build_start_time = checked
