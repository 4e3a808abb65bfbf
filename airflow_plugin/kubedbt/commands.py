"""Operators that run one plain dbt command on a project, with dbt's own selection and hooks."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from airflow.sdk import Context, XComArg

from kubedbt.runner_operator import RunnerOperator, Work
from kubedbt.settings import Settings
from kubedbt_core.errors import KubedbtError
from kubedbt_runner.protocol import Outcome, Request

_TAKE_FULL_REFRESH = ("build", "run", "seed", "clone", "compile")
_TAKE_WINDOW = ("build", "run")
_SELECTION = ("select", "exclude", "selector", "indirect_selection")


class DbtOperator(RunnerOperator):
    """Takes a DbtDag's keywords for running and selecting, and more of dbt's arguments in `args`."""

    command: ClassVar[tuple[str, ...]] = ()

    def __init__(self, *, project: str, args: Sequence[str] = (), **arguments: Any) -> None:
        self.selection = {key: arguments.pop(key, None) for key in _SELECTION}
        arguments["project"] = project
        super().__init__(settings=(settings := Settings.taken_from(arguments)), **arguments)
        if isinstance(args, str):
            raise KubedbtError(f"args is a list of words, as in {args.split()}.")
        self.args = list(args)
        if self.has_dag():
            XComArg.apply_upstream_relationship(self, [settings.vars, settings.env, self.args])

    def work(self, context: Context) -> Work:
        if not self.command:
            raise KubedbtError("DbtOperator needs a command: subclass it, and set `command`.")
        request: Request = {"action": "command", "args": list(self.command)}
        if self.command[0] not in _TAKE_FULL_REFRESH:
            request["full_refresh"] = False
        if self.command[0] in _TAKE_WINDOW:
            request |= self.window(context)
        return Work(self.named_publication(context) or self.publication_at_start(context), request)

    def private_arguments(self, context: Context) -> list[str]:
        selection = self.render_template(self.selection, context)
        words = [
            f"--{key.replace('_', '-')}={value if isinstance(value, str) else ' '.join(value)}"
            for key, value in selection.items()
            if value
        ]
        return [*words, *map(str, self.render_template(self.args, context))]

    def after(self, context: Context, work: Work, outcome: Outcome) -> None:
        if outcome["ok"] or self.has_results:
            self.deliver_artifacts(context, work)


class DbtBuildOperator(DbtOperator):
    command = ("build",)


class DbtRunOperator(DbtOperator):
    command = ("run",)


class DbtTestOperator(DbtOperator):
    command = ("test",)


class DbtSeedOperator(DbtOperator):
    command = ("seed",)


class DbtSnapshotOperator(DbtOperator):
    command = ("snapshot",)


class DbtSourceFreshnessOperator(DbtOperator):
    command = ("source", "freshness")


class DbtCompileOperator(DbtOperator):
    command = ("compile",)


class DbtLsOperator(DbtOperator):
    """Its XCom has dbt's lines in `listed`."""

    command = ("ls",)


class DbtDocsOperator(DbtOperator):
    """Generates the site that the dbt page in Airflow's UI serves."""

    command = ("docs", "generate", "--static")


class DbtCloneOperator(DbtOperator):
    """Clones the relations of the DbtProject's own target into this task's `target` or `conn_id`."""

    command = ("clone",)


class DbtRunOperationOperator(DbtOperator):
    command = ("run-operation",)

    def __init__(
        self, *, macro: str, macro_args: Mapping[str, Any] | None = None, **arguments: Any
    ) -> None:
        super().__init__(**arguments)
        self.macro, self.macro_args = macro, dict(macro_args or {})

    def private_arguments(self, context: Context) -> list[str]:
        values = json.dumps(
            self.render_template(self.macro_args, context), default=str, ensure_ascii=False
        )
        return [*super().private_arguments(context), "--args", values, "--", self.macro]
