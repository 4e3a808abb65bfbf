"""What every kind of source is, and the limits that all of them keep."""

import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from kubedbt_controller.errors import Permanent


class Version(NamedTuple):
    id: str  # changes whenever the files do, and is all that `fetch` needs
    label: str  # as Flux writes it: main@sha1:..., or sha256:... for GCS
    browse_url: str = ""  # the project's folder, where its host has such pages


class Source(Protocol):
    def resolve(self) -> Version:
        """The version that the source names now. Cheap enough to call at every poll."""

    def fetch(self, version: Version, out: Path) -> None:
        """Write all files of that version as a tar.gz. The same version gives the same bytes."""


@dataclass(frozen=True)
class Limits:
    bytes: int = 1 << 30  # of all files together, unpacked
    files: int = 100_000
    seconds: float = 300  # for one download
    poll_seconds: float = 30  # for one question to a server, and for silence in a download
    quiet_seconds: float = 5  # that a GCS prefix must stay unchanged

    def check(self, *, files: int = 0, size: int = 0) -> None:
        if files > self.files:
            raise too_large(f"{self.files:,} files")
        if size > self.bytes:
            raise self.too_many_bytes()

    def too_many_bytes(self) -> Permanent:
        return too_large(f"{self.bytes / (1 << 20):,g} MiB")


def too_large(limit: str) -> Permanent:
    return Permanent(
        "SourceTooLarge",
        f"The source has more than {limit}, which is the limit. "
        "Remove what dbt does not need, or move the project to a source of its own.",
    )


def keep_only(folder: Path, wanted: Collection[Path]) -> None:
    """Drop from a folder of the cache what the last fetch had no use for."""
    for path in folder.glob("*"):
        if path in wanted:
            continue
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
