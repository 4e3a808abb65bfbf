"""The few things that every tool here needs from the machine. Standard library only, because
this runs before any virtualenv exists.
"""

import fcntl
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("KUBEDBT_CACHE", "/var/tmp/kubedbt")).resolve()

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "DBT_SEND_ANONYMOUS_USAGE_STATS": "false",
    "SCARF_NO_ANALYTICS": "true",
    "AIRFLOW__COSMOS__ENABLE_TELEMETRY": "false",
}

# uv installs no bytecode, so without it every process would compile Airflow or dbt again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


class SetupError(Exception):
    """Something that the person at the keyboard can act on, so it is shown with no traceback."""


def run(*command: object, **options: Any) -> str:
    """Return the command's output, or raise with the end of what it printed."""
    words = [str(word) for word in command]
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    done = subprocess.run(words, capture_output=True, text=True, **options)
    if done.returncode:
        said = (done.stdout[-3000:] + done.stderr[-3000:]).strip()
        raise SetupError(f"{shlex.join(words)} exited with {done.returncode}:\n{said}")
    return str(done.stdout)


def require(program: str, how: str) -> str:
    if path := shutil.which(program):
        return path
    raise SetupError(f"{program} is missing: {how}")


def cache() -> Path:
    """Programs are run from this folder, as root too, so it must not be someone else's."""
    CACHE.mkdir(parents=True, exist_ok=True)
    if CACHE.stat().st_uid != os.geteuid():
        raise SetupError(f"{CACHE} belongs to another user: set KUBEDBT_CACHE to a folder of yours")
    return CACHE


@contextmanager
def lock(name: str) -> Iterator[None]:
    with (cache() / f"{name}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def apt_install(*packages: str) -> None:
    """Install the Debian packages that are missing."""
    hint = f"install what Debian calls {', '.join(packages)}"
    listing = run(require("dpkg-query", hint), "-Wf", "${db:Status-Status} ${Package}\n")
    missing = [name for name in packages if f"installed {name}" not in listing.splitlines()]
    if not missing:
        return
    if os.geteuid():
        raise SetupError(f"Packages are missing: sudo apt-get install {' '.join(missing)}")
    with lock("apt"):
        run("apt-get", "update", "-qq")
        environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        run("apt-get", "install", "-qq", "--no-install-recommends", *missing, env=environment)


def free_port(host: str = "127.0.0.1") -> int:
    with socket.create_server((host, 0)) as server:
        return int(server.getsockname()[1])


def wait_for(
    check: Callable[[], T | None],
    what: str | Callable[[], str],
    timeout: float = 180,
    interval: float = 0.5,
) -> T:
    """Return the first true value of `check`. `what` may be a function, called on time-out."""
    deadline = time.monotonic() + timeout
    while not (value := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout:g} s for {what() if callable(what) else what}")
        time.sleep(interval)
    return value
