"""A Google Cloud Storage prefix, or one archive in a bucket, as a source."""

import hashlib
import json
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from google.api_core import exceptions
from google.auth import exceptions as auth_exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
from google.cloud.storage.exceptions import DataCorruption
from google.oauth2 import service_account

from kubedbt_controller.errors import Permanent, Transient
from kubedbt_controller.sources import unpack
from kubedbt_controller.sources.base import Limits, Version, keep_only, locked
from kubedbt_controller.sources.process import timed_out
from kubedbt_controller.sources.tree import clean_name, new_tree

_KEY = "serviceaccount"
_DOWNLOADS = 8


class _Object(NamedTuple):
    name: str
    generation: int
    size: int


def connect(secret: Mapping[str, bytes], *, ambient_identity: bool, endpoint: str) -> Any:
    if secret and _KEY not in secret:
        raise Permanent(
            "InvalidSecret",
            f'The source\'s Secret needs a JSON key in "{_KEY}", and has {", ".join(secret)}.',
        )
    with _translated("The controller's own Google identity"):
        return _client(secret.get(_KEY), ambient_identity, endpoint.rstrip("/"))


@lru_cache(maxsize=256)
def _client(key: bytes | None, ambient_identity: bool, endpoint: str) -> Any:
    """Kept, so that polls share a token and a connection."""
    credentials: Any = None if ambient_identity else AnonymousCredentials()  # type: ignore[no-untyped-call]
    if key:
        try:
            # Google's other kinds of key file can read files and run programs here.
            credentials = service_account.Credentials.from_service_account_info(json.loads(key))  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, AttributeError):
            message = f"\"{_KEY}\" in the source's Secret is not a service account's JSON key."
            raise Permanent("InvalidSecret", message) from None
    options = {"api_endpoint": endpoint} if endpoint else None
    return storage.Client(project=None, credentials=credentials, client_options=options)


class GcsSource:
    def __init__(self, client: Any, url: str, path: str, cache_dir: Path, limits: Limits) -> None:
        bucket, _, name = url.removeprefix("gs://").partition("/")
        self._url, self._path, self._cache, self._limits = url, path, cache_dir, limits
        self._bucket = client.bucket(bucket)
        self._is_archive = name.lower().endswith(unpack.SUFFIXES)
        # With its slash, so that "shop" does not take in "shop2".
        self._name = name if self._is_archive or not name.strip("/") else name.rstrip("/") + "/"
        self._name = self._name.lstrip("/")

    def resolve(self) -> Version:
        with locked(self._cache), _translated(self._url):
            objects = self._list()
            digest = self._digest(objects)
            settled = self._cache / f"listing-{digest}"
            if not settled.exists():
                if not self._is_archive:
                    time.sleep(self._limits.quiet_seconds)
                    if self._list() != objects:
                        message = f"{self._url} is still changing, as during an upload."
                        raise Transient("SourceChanging", message)
                for old in self._cache.glob("listing-*"):
                    old.unlink()
                settled.touch()
        generation = f"#{objects[0].generation}" if self._is_archive else ""
        return Version(digest + generation, f"sha256:{digest}")

    def fetch(self, version: Version, out: Path) -> None:
        digest, _, generation = version.id.partition("#")
        with locked(self._cache), _translated(self._url):
            objects = self._list(int(generation) if generation else None)
            if self._digest(objects) != digest:
                raise Transient("SourceChanging", f"{self._url} has changed since it was listed.")
            files = self._download(objects)
            with new_tree(self._cache, self._limits) as tree:
                for each, path in files.items():
                    with path.open("rb") as file:
                        if self._is_archive:
                            unpack.into(tree, each.name, file)
                        else:
                            tree.reserve(size := path.stat().st_size)
                            tree.add(each.name.removeprefix(self._name), file, size)
                tree.write(out, self._path)

    def _digest(self, objects: list[_Object]) -> str:
        return hashlib.sha256(
            json.dumps([self._bucket.name, self._name, objects]).encode()
        ).hexdigest()

    def _list(self, generation: int | None = None) -> list[_Object]:
        patience = {"timeout": self._limits.poll_seconds, "retry": None}
        if self._is_archive:
            blob = self._bucket.blob(self._name, generation=generation)
            blob.reload(**patience)
            blobs = [blob]
        else:
            fields = "items(name,generation,size),nextPageToken"
            blobs = self._bucket.list_blobs(prefix=self._name, fields=fields, **patience)
        objects, size = [], 0
        for blob in blobs:
            name = blob.name if self._is_archive else blob.name.removeprefix(self._name)
            # The console and Hadoop make empty objects that stand for folders.
            if not blob.name.endswith(("/", "_$folder$")) and clean_name(name):
                objects.append(_Object(blob.name, blob.generation, blob.size))
                self._limits.check(files=len(objects), size=(size := size + blob.size))
        if not objects:
            raise Permanent("SourceNotFound", f"There are no objects under {self._url}.")
        return sorted(objects)

    def _download(self, objects: list[_Object]) -> dict[_Object, Path]:
        """Only those that the cache lacks."""
        folder = self._cache / "objects"
        folder.mkdir(exist_ok=True)
        files = {
            each: folder / hashlib.sha256(repr((self._bucket.name, each)).encode()).hexdigest()
            for each in objects
        }
        keep_only(folder, set(files.values()))
        deadline = time.monotonic() + self._limits.seconds

        def download(each: _Object) -> None:
            if time.monotonic() > deadline:
                raise timed_out(f"Downloading {self._url}", self._limits.seconds)
            blob = self._bucket.blob(each.name, generation=each.generation)
            partial = files[each].with_suffix(".partial")
            try:
                # Raw, so that an object stored gzipped cannot outgrow the size that was listed.
                blob.download_to_filename(
                    partial, raw_download=True, timeout=self._limits.poll_seconds, retry=None
                )
            except exceptions.NotFound:
                raise Transient(
                    "SourceChanging", f"{each.name} changed while it was read."
                ) from None
            if blob.content_encoding == "gzip" and not self._is_archive:
                unpack.gunzip(partial, self._limits, budget)
            partial.replace(files[each])

        budget = [self._limits.bytes]
        with ThreadPoolExecutor(_DOWNLOADS) as pool:
            list(pool.map(download, [each for each in objects if not files[each].exists()]))
        return files


@contextmanager
def _translated(what: str) -> Iterator[None]:
    try:
        yield
    except exceptions.NotFound:
        raise Permanent("SourceNotFound", f"{what} does not exist.") from None
    except (exceptions.Forbidden, exceptions.Unauthorized, auth_exceptions.RefreshError) as error:
        raise Permanent(
            "AuthenticationFailed",
            f"{what} cannot be read: {getattr(error, 'message', error)} Give spec.source.gcs."
            "secretRef a key that may list and read it, or have the namespace added to the "
            "chart's gcs.workloadIdentityNamespaces.",
        ) from None
    except (exceptions.GoogleAPIError, auth_exceptions.GoogleAuthError, DataCorruption) as error:
        raise Transient("SourceUnavailable", f"{what} cannot be read: {error}") from None
    except OSError as error:
        if error.errno:  # the volume's; those of the HTTP library have none
            raise
        raise Transient("SourceUnavailable", f"{what} cannot be reached: {error}") from None
