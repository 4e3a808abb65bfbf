"""Every Airflow process loads every plugin, a worker once for each task."""

import json
import sys

from hack.system import run

LOAD = """
import json, sys
from importlib.metadata import entry_points
from airflow.providers.common.compat.sdk import AirflowPlugin

before = set(sys.modules)
(entry,) = entry_points(group="airflow.plugins", name="kubedbt")
assert issubclass(entry.load(), AirflowPlugin)
print(json.dumps(sorted(set(sys.modules) - before)))
"""


def test_loading_the_plugin_imports_nothing_else():
    assert json.loads(run(sys.executable, "-c", LOAD).splitlines()[-1]) == [
        "gc",
        "kubedbt",
        "kubedbt.ui",
    ]
