"""Run in Airflow's environment: the seconds to build and to serialize one DAG file's DAG.

    python parse.py FILE [TASK_ID]

With a task's id, it parses as a worker does. Imports are paid first, and are not counted.
"""

import json
import os
import resource
import runpy
import sys
import time
from pathlib import Path

from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
from airflow.sdk import Asset
from airflow.serialization.serialized_objects import DagSerialization

path, *task = sys.argv[1:]
if task:
    os.environ["_AIRFLOW_PARSING_CONTEXT_DAG_ID"] = Path(path).stem
    os.environ["_AIRFLOW_PARSING_CONTEXT_TASK_ID"] = task[0]
source = Path(path).read_text()
exec("\n".join(line for line in source.splitlines() if line.startswith("from ")))
if "cosmos" in source:
    import cosmos.operators.kubernetes  # noqa: F401
else:
    import kubedbt.dag  # noqa: F401
# These import Airflow's providers on first use.
Asset("postgres://host:5432/database/schema/table")
KubernetesHook.get_connection("cluster")

began = time.perf_counter()
dag = runpy.run_path(path)["dag"]
if not task:
    DagSerialization.to_dict(dag)
memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(json.dumps({"seconds": time.perf_counter() - began, "tasks": len(dag.tasks), "mib": memory}))
