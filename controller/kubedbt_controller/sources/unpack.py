"""Reading archives that a tenant made, within the limits on a source."""

import gzip
import stat
import tarfile
import zipfile
import zlib
from pathlib import Path
from typing import IO

from kubedbt_controller.errors import Permanent
from kubedbt_controller.sources.base import Limits
from kubedbt_controller.sources.tree import MAX_PATH, Tree

SUFFIXES = (".tar.gz", ".tgz", ".zip")
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError)
# A tar's long names and extended headers are read into memory whole.
_MAX_HEADER = 1 << 20


def into(tree: Tree, name: str, file: IO[bytes]) -> None:
    try:
        (_zip if name.lower().endswith(".zip") else _tar)(tree, file)
    except (*_DAMAGE, RuntimeError) as error:  # RuntimeError: a zip with a password
        raise Permanent("InvalidArchive", f"{name} cannot be unpacked: {error}.") from None


def gunzip(path: Path, limits: Limits, budget: list[int]) -> None:
    """In place. `budget` holds the bytes that all such files together may still take."""
    plain = path.with_suffix(".plain")
    try:
        with gzip.open(path) as source, plain.open("wb") as target:
            while chunk := source.read(1 << 20):
                budget[0] -= target.write(chunk)
                if budget[0] < 0:
                    raise limits.too_many_bytes()
    except _DAMAGE as error:
        raise Permanent(
            "InvalidArchive", f"An object is marked gzip and is not: {error}."
        ) from None
    plain.replace(path)


class _Member(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> "_Member":
        member = super().frombuf(buf, encoding, errors)
        if not member.isreg() and member.size > _MAX_HEADER:
            raise tarfile.ReadError("it has a header of over 1 MiB")
        return member


def _tar(tree: Tree, file: IO[bytes]) -> None:
    with tarfile.open(fileobj=file, mode="r|gz", tarinfo=_Member) as tar:
        for member in tar:
            tree.reserve(member.size)
            if member.issym():
                tree.add_link(member.name, member.linkname)
            elif member.islnk():
                tree.add_copy(member.name, member.linkname)
            elif member.isreg() and (content := tar.extractfile(member)):
                tree.add(member.name, content, member.size, executable=bool(member.mode & 0o100))


def _zip(tree: Tree, file: IO[bytes]) -> None:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            tree.reserve(member.file_size)
        for member in archive.infolist():
            # Windows' own tools write backslashes.
            name, mode = member.filename.replace("\\", "/"), member.external_attr >> 16
            if name.endswith("/"):
                continue
            with archive.open(member) as content:
                if stat.S_ISLNK(mode):
                    tree.add_link(name, content.read(MAX_PATH + 1).decode(errors="surrogateescape"))
                else:
                    tree.add(name, content, member.file_size, executable=bool(mode & 0o100))
