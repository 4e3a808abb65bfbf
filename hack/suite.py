"""All the tests. Those on the cluster mostly wait, so the others run beside them."""

import os
import subprocess
import sys
import tempfile

from hack import cluster, postgres
from hack.system import ROOT


def main() -> None:
    postgres.programs()
    pytest = [sys.executable, "-m", "pytest", "-q", "--durations=10"]
    with tempfile.TemporaryFile("w+") as output:
        # At a lower priority, so that the cluster's own time limits hold.
        beside = subprocess.Popen(
            ["nice", *pytest, "--ignore=tests/cluster", "-p", "no:cacheprovider"],
            cwd=ROOT,
            stdout=output,
            stderr=output,
        )
        try:
            failed = subprocess.run([*pytest, "tests/cluster"], cwd=ROOT).returncode
            print("Waiting for the tests that need no cluster.", flush=True)
            failed |= beside.wait()
        finally:
            beside.terminate()
        output.seek(0)
        print(output.read())
    if reason := cluster.obstacle():
        print(f"!!! THE CLUSTER TESTS DID NOT RUN. {reason}. !!!", file=sys.stderr)
        failed |= bool(os.environ.get("CI"))
    sys.exit(bool(failed))
