"""Run by dbt's Python in a project's folder: what dbt itself lists and orders for each selection.

Reads a JSON list of selections on stdin, and writes answers.json.
"""

import json
import sys
from pathlib import Path

import networkx
from dbt.cli.main import dbtRunner
from dbt.compilation import Linker
from dbt.task.list import ListTask

QUIET = ["--log-level", "none", "--log-level-file", "none"]


def invoke(words, manifest=None):
    answer = dbtRunner(manifest=manifest).invoke([*words, *QUIET])
    if answer.exception:
        raise answer.exception
    return answer.result


def listed(selections, manifest):
    """Starting dbt costs far more than a listing, so each start of `dbt ls` answers many."""
    found, run = {}, ListTask.run

    def run_each(task):
        task.compile_manifest()
        task.compile_manifest = lambda: None
        for at, selection in enumerate(selections):
            if selection["indirect_selection"] == task.args.indirect_selection:
                for key in ("select", "exclude", "selector"):
                    object.__setattr__(task.args, key, selection.get(key))
                found[at] = sorted(json.loads(line)["unique_id"] for line in run(task))
        return []

    ListTask.run = run_each
    ListTask.output_results = lambda _, lines: list(lines)
    words = ["ls", "--no-write-json", "--output", "json", "--output-keys", "unique_id"]
    for mode in {each["indirect_selection"] for each in selections}:
        invoke([*words, "--indirect-selection", mode], manifest)
    return [found[at] for at in range(len(selections))]


manifest = invoke(["parse"])
linker = Linker()
linker.link_graph(manifest)
manifest.build_parent_and_child_maps()
linker.add_test_edges(manifest)
answers = {
    "listed": listed(json.load(sys.stdin), manifest),
    "waits_for": {node: sorted(networkx.ancestors(linker.graph, node)) for node in linker.graph},
}
Path("answers.json").write_text(json.dumps(answers))
