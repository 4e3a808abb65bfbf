"""Following dbt's results as they come: events for Airflow, records for the store, a verdict."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from kubedbt_runner import invocation, output, shape
from kubedbt_runner.protocol import Failure, Result
from kubedbt_runner.records import GOOD, Record

# Airflow keeps a task's compiled SQL in its database.
_MAX_CODE = 100_000
# The result of run-operation has no node, and neither has that of a hook in dbt 1.8.
_NO_NODE = ""
# SQLSTATEs that blame the statement: syntax, columns, grouping, types and functions. A missing
# table or privilege is not among them, since either may arrive before the next try.
_BAD_SQL = ("42601", "42701", "42702", "42703", "42803", "42804", "42846", "42725", "42883")


class Report:
    """Makes dbt tell it of every result and error in this process. Make only one."""

    def __init__(self, *, lineage: bool) -> None:
        from dbt.task.base import BaseRunner
        from dbt.task.run_operation import RunOperationTask
        from dbt.task.runnable import GraphRunnableTask

        self.results: list[Any] = []
        self._lineage = lineage
        self._errors: dict[str, BaseException] = {}
        self._columns: dict[str, list[list[str]]] = {}
        handle_exception = BaseRunner.handle_exception
        call_runner = GraphRunnableTask.call_runner
        handle_result = GraphRunnableTask._handle_result
        run_operation = RunOperationTask._run_unsafe

        def on_exception(runner: Any, error: Exception, context: Any) -> Any:
            self._errors.setdefault(runner.node.unique_id, _unwrapped(runner.node, error))
            return handle_exception(runner, error, context)

        def on_call(task: Any, runner: Any) -> Any:
            result = call_runner(task, runner)
            if lineage and result.status == "success" and not hasattr(runner, "batch_idx"):
                self._read_columns(runner)
            return result

        def on_result(task: Any, result: Any) -> None:
            handle_result(task, result)
            if not result.node.is_ephemeral_model:
                self.results.append(result)
                output.emit({"result": self._event(task, result)})

        def on_operation(task: Any, *arguments: Any) -> Any:
            try:
                return run_operation(task, *arguments)
            except Exception as error:
                self._errors[_NO_NODE] = error
                raise

        RunOperationTask._run_unsafe = on_operation
        BaseRunner.handle_exception = on_exception
        self._follow_batches()
        GraphRunnableTask.call_runner = on_call
        GraphRunnableTask._handle_result = on_result

    def check(self, results: Iterable[Any], expected: Iterable[str] | None = None) -> None:
        """Raise unless all succeeded, and dbt ran exactly the expected nodes."""
        results = list(results)
        bad = [each for each in results if each.status not in GOOD and each.status != "skipped"]
        if bad:
            causes = [self._cause(each) for each in bad]
            lines = [causes[0], *(cause.partition("\n")[0] for cause in causes[1:])]
            raise Failure("\n".join(lines), retry=any(map(self._may_pass, bad)))
        done = {each.node.unique_id for each in self.results if each.status in GOOD}
        if expected is not None and (odd := done ^ set(expected)):
            raise Failure(f"dbt's results do not match this task's nodes: {shape.listed(odd)}.")

    def _follow_batches(self) -> None:
        """dbt logs a batch's error, and leaves it out of the model's result."""
        from dbt.task import run

        holder = getattr(run, "MicrobatchBatchRunner", run.ModelRunner)
        if not (failed := getattr(holder, "_build_failed_run_batch_result", None)):
            return

        def on_failed(runner: Any, *arguments: Any, **more: Any) -> Any:
            if error := sys.exc_info()[1]:
                self._errors.setdefault(runner.node.unique_id, error)
            return failed(runner, *arguments, **more)

        holder._build_failed_run_batch_result = on_failed

    def _may_pass(self, result: Any) -> bool:
        if result.status == "fail" or (hasattr(result, "age") and result.status == "error"):
            return False
        error = self._errors.get(result.node.unique_id if hasattr(result, "node") else _NO_NODE)
        return error is None or (invocation.is_worth_retrying(error) and not _is_bad_sql(error))

    def _cause(self, result: Any) -> str:
        if not hasattr(result, "node"):
            return invocation.one_line(str(self._errors.get(_NO_NODE) or result.message))
        node = result.node
        error = self._errors.get(node.unique_id)
        text = str(getattr(error, "msg", None) or error or result.message or result.status).strip()
        if hasattr(result, "age") and not error:
            text = f"its newest row is from {result.max_loaded_at:%Y-%m-%d %H:%M}, which is stale"
        elif not error:
            text = invocation.one_line(text)
        return f"{node.unique_id} ({node.original_file_path}): {text}"

    def _event(self, task: Any, result: Any) -> Result:
        node = result.node
        event: Result = {
            "unique_id": node.unique_id,
            "status": str(result.status),
            "message": result.message or "",
            "file": node.original_file_path,
            "seconds": round(result.execution_time, 3),
        }
        if isinstance(rows := (result.adapter_response or {}).get("rows_affected"), int):
            event["rows_affected"] = rows
        if result.failures is not None:
            event["failures"] = result.failures
        if code := getattr(node, "compiled_code", None):
            event["compiled_code"] = output.masked(code)[:_MAX_CODE]
        if self._lineage:
            event["columns"] = self._columns.get(node.unique_id, [])
            event["warehouse"] = invocation.warehouse(task.config)
            event["relations"] = _relations(task.manifest, node)
        return event

    def _read_columns(self, runner: Any) -> None:
        node, adapter = runner.node, runner.adapter
        if not node.is_relational or node.is_ephemeral_model:
            return
        try:
            with adapter.connection_named(node.unique_id):
                relation = adapter.Relation.create_from(runner.config, node)
                columns = adapter.get_columns_in_relation(relation)
            self._columns[node.unique_id] = [[each.name, each.data_type] for each in columns]
        except Exception as error:  # The node is built, whatever its lineage lacks.
            print(f"The columns of {node.unique_id} are left out of its lineage: {error}")


def records_of(results: Iterable[Any]) -> list[Record]:
    from dbt.artifacts.schemas.run import RunResult, process_run_result

    ran = (each for each in results if isinstance(each, RunResult))
    found = [process_run_result(each).to_dict(omit_none=False) for each in ran]
    # The pod that merges them may never read the profile, and so not know what is secret.
    for record in found:
        record.update({key: output.masked(record[key]) for key in ("message", "compiled_code")})
    return found


def kept_result(record: Record) -> Result:
    """For a node that an earlier try built, since Airflow forgets what that try reported."""
    result: Result = {
        "unique_id": record["unique_id"],
        "status": record["status"],
        "message": record["message"] or "",
        "seconds": round(record["execution_time"], 3),
        "kept": True,
    }
    if record["failures"] is not None:
        result["failures"] = record["failures"]
    return result


def results_of(records: Iterable[Record], task: Any) -> list[Any]:
    """As on-run-end would see them had this process built them."""
    from dbt.artifacts.schemas.run import RunResult, RunResultOutput
    from dbt.parser.unit_tests import UnitTestManifestLoader

    nodes, results = shape.members(task.manifest), []
    for record in records:
        stored, node = RunResultOutput.from_dict(record), nodes[record["unique_id"]]
        if stored.compiled and node.resource_type == "unit_test":  # dbt makes a node to run one.
            loader = UnitTestManifestLoader(task.manifest, task.config, {node.unique_id})
            node = loader.load().nodes[node.unique_id]
        if stored.compiled and hasattr(node, "compiled_code"):
            node.compiled, node.compiled_code = True, stored.compiled_code
        for step in stored.timing:  # dbt keeps these with no zone, and writes them with one.
            for name in ("started_at", "completed_at"):
                moment = getattr(step, name)
                setattr(step, name, moment and moment.replace(tzinfo=None))
        names = RunResult.__dataclass_fields__.keys() & vars(stored).keys()
        results.append(RunResult(node=node, **{name: getattr(stored, name) for name in names}))
    return results


def _unwrapped(node: Any, error: BaseException) -> BaseException:
    """dbt raises one plain error for whatever stops a unit test's query."""
    from dbt_common.exceptions import DbtRuntimeError

    inner = error.__context__
    is_wrapped = node.resource_type == "unit_test" and type(error) is DbtRuntimeError
    return inner if is_wrapped and isinstance(inner, DbtRuntimeError) else error


def _is_bad_sql(error: BaseException) -> bool:
    """By the code of the driver's error, which an adapter raises its own from."""
    codes = (getattr(error.__cause__, name, None) for name in ("pgcode", "sqlstate"))
    return any(code in _BAD_SQL for code in codes)


def _relations(manifest: Any, node: Any) -> dict[str, list[str]]:
    found, waiting = {}, [node]
    for each in waiting:
        if each is node or each.is_ephemeral_model:
            parents = (
                manifest.nodes.get(p) or manifest.sources.get(p) for p in each.depends_on_nodes
            )
            waiting += [parent for parent in parents if parent and parent.unique_id not in found]
        names = (getattr(each, name, "") or "" for name in ("database", "schema", "identifier"))
        found[each.unique_id] = list(names)
    return found
