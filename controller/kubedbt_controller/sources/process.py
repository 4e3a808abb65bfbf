"""Child processes that cannot hang, ask questions, fill the volume or see our environment."""

import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO

from kubedbt_controller.errors import Transient

_INHERITED = ("PATH", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_ULIMIT_BLOCK = 512


class CommandError(Exception):
    """Its text is the end of what the command printed to stderr."""


@contextmanager
def output_of(
    command: Sequence[str],
    *,
    what: str,
    seconds: float,
    env: Mapping[str, str] | None = None,
    stdin: bytes = b"",
    file_size: int = 0,
) -> Iterator[IO[bytes]]:
    """A command's output as it comes. `what` starts the sentence that reports a timeout."""
    if file_size:
        blocks = file_size // _ULIMIT_BLOCK + 1
        command = ["sh", "-c", f'ulimit -c 0; ulimit -f {blocks}; exec "$@"', "sh", *command]
    inherited = {name: value for name, value in os.environ.items() if name.upper() in _INHERITED}
    expired = threading.Event()
    with tempfile.TemporaryFile() as question, tempfile.TemporaryFile() as complaints:
        question.write(stdin)
        question.seek(0)
        with subprocess.Popen(
            command,
            stdin=question,
            stdout=subprocess.PIPE,
            stderr=complaints,
            env={**inherited, "LC_ALL": "C", **(env or {})},
            start_new_session=True,
        ) as process:
            assert process.stdout

            def kill() -> None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

            def expire() -> None:
                expired.set()
                kill()

            timer = threading.Timer(seconds, expire)
            timer.daemon = True
            timer.start()
            try:
                yield process.stdout
                process.wait()
            except EOFError:
                if process.wait() == 0:
                    raise
            finally:
                timer.cancel()
                if process.returncode is None:
                    kill()
        if process.returncode == 0:
            return
        if expired.is_set():
            raise timed_out(what, seconds)
        complaints.seek(max(0, os.fstat(complaints.fileno()).st_size - 2000))
        text = " ".join(complaints.read().decode(errors="replace").split())
        raise CommandError(text or f"exit status {process.returncode}")


def timed_out(what: str, seconds: float) -> Transient:
    return Transient("SourceTimedOut", f"{what} did not finish in {seconds:g} s.")
