"""A Google Cloud Storage emulator, as a process of its own."""

import itertools
import socket
import subprocess
import sys
from contextlib import contextmanager

from google.auth.credentials import AnonymousCredentials
from google.cloud import storage

from hack.system import free_port, wait_for

# Its server's own queue holds five connections, and a sixth would wait a second for its turn.
_MAIN = (
    "import socketserver; socketserver.TCPServer.request_queue_size = 128;"
    "from gcp_storage_emulator.__main__ import main; main()"
)


class Bucket:
    def __init__(self, bucket):
        self.url = f"gs://{bucket.name}"
        self._bucket = bucket

    def upload(self, files, prefix="", content_encoding=None):
        """`files` maps names to text or bytes. None deletes an object."""
        for name, content in files.items():
            blob = self._bucket.blob(prefix + name)
            if content is None:
                blob.delete()
            else:
                blob.content_encoding = content_encoding
                blob.upload_from_string(content, "application/octet-stream", retry=None)


class Emulator:
    def __init__(self, endpoint):
        self.endpoint = endpoint
        # With no credentials given, Google's client would ask the machine's metadata server.
        self._client = storage.Client(
            "test", AnonymousCredentials(), client_options={"api_endpoint": endpoint}
        )
        self._numbers = itertools.count()

    def create_bucket(self, name=None):
        return Bucket(self._client.create_bucket(name or f"bucket-{next(self._numbers)}"))


@contextmanager
def serve(host="127.0.0.1"):
    port = free_port(host)
    options = ["--host", host, "--port", str(port), "--in-memory", "--quiet"]

    def is_listening():
        assert process.poll() is None, "The GCS emulator has exited."
        with socket.socket() as probe:
            return probe.connect_ex((host, port)) == 0

    with subprocess.Popen([sys.executable, "-c", _MAIN, "start", *options]) as process:
        try:
            wait_for(is_listening, "the GCS emulator", interval=0.05)
            yield Emulator(f"http://{host}:{port}")
        finally:
            process.kill()
