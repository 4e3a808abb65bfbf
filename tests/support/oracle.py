"""Run by dbt's Python in a project's folder: what dbt itself lists and orders for each selection.

Reads a JSON list of selections on stdin, and writes answers.json.
"""

import json
import sys
from pathlib import Path

import networkx
from dbt.cli.main import dbtRunner
from dbt.compilation import Linker

QUIET = ["--log-level", "none", "--log-level-file", "none"]


def invoke(words, manifest=None):
    answer = dbtRunner(manifest=manifest).invoke([*words, *QUIET])
    if answer.exception:
        raise answer.exception
    return answer.result


def listed(selection, manifest):
    words = ["ls", "--no-write-json", "--output", "json", "--output-keys", "unique_id"]
    for key, value in selection.items():
        words += [
            f"--{key.replace('_', '-')}",
            " ".join(value) if isinstance(value, list) else value,
        ]
    return sorted(json.loads(line)["unique_id"] for line in invoke(words, manifest))


manifest = invoke(["parse"])
linker = Linker()
linker.link_graph(manifest)
manifest.build_parent_and_child_maps()
linker.add_test_edges(manifest)
answers = {
    "listed": [listed(selection, manifest) for selection in json.load(sys.stdin)],
    "waits_for": {node: sorted(networkx.ancestors(linker.graph, node)) for node in linker.graph},
}
Path("answers.json").write_text(json.dumps(answers))
