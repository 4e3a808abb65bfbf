"""Runs in the demo's pod: a Git server with the example project, and Postgres."""

import os
import subprocess
from pathlib import Path

from hack.gitserver import GitServer, read_files
from hack.system import ROOT, run

GIT_PORT = 8000


def main() -> None:
    with GitServer(Path("/tmp/git"), "0.0.0.0", GIT_PORT) as server:
        server.create("shop").push(read_files(ROOT / "examples/shop"), "Add the shop")
        Path("/tmp/password").write_text(os.environ["PGPASSWORD"])
        run("initdb", "/tmp/data", "--username=postgres", "--pwfile=/tmp/password", "--no-sync")
        Path("/tmp/data/pg_hba.conf").write_text("host all all all scram-sha-256\n")
        subprocess.run(["postgres", "-D/tmp/data", "-h*", "-k/tmp"], check=True)


if __name__ == "__main__":
    main()
