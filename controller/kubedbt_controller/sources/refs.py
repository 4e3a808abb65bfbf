"""A server's branches and tags, over HTTP, without starting git.

git spends most of a poll on starting its HTTP helper and loading certificates. The exchange itself
is two small requests: see gitprotocol-http(5) and gitprotocol-v2(5).
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kubedbt_controller.errors import Permanent
from kubedbt_controller.sources.remote import Remote
from kubedbt_controller.sources.web import Web

_DISCOVERY = "/info/refs?service=git-upload-pack"
_VERSION_2 = {"Git-Protocol": "version=2"}
_FLUSH, _DELIMITER = b"0000", b"0001"
# An annotated tag is followed by its commit: on the next line with ^{}, or after "peeled:".
_ID = "[0-9a-f]{40}(?:[0-9a-f]{24})?"
_REF = re.compile(
    rf"(?P<id>{_ID})\s(?P<name>[^ ^]+)(\^{{}})?( symref-target:\S+)?( peeled:(?P<peeled>{_ID}))?"
)
# As version 2, version 0 and `git ls-remote` name the default branch.
_DEFAULT = re.compile(
    rf"(?:^{_ID} HEAD symref-target:|[\0 ]symref=HEAD:|^ref: (?=\S+\tHEAD$))refs/heads/(\S+)"
)


class Refs(NamedTuple):
    commits: dict[str, str]  # by a ref's full name, or HEAD
    default_branch: str


def discover(web: Web, remote: Remote) -> tuple[Remote, list[str]]:
    """Where the repository is after redirects, and the first thing that its server says."""
    answer = web.ask(f"{remote}{_DISCOVERY}", str(remote), _VERSION_2)
    if not answer.url.endswith(_DISCOVERY):
        raise _not_git(remote)
    moved = Remote.parse(answer.url.removesuffix(_DISCOVERY), f"The address of {remote}")
    return moved, [line for line in _lines(answer.body, remote) if not line.startswith("#")]


def list_refs(web: Web, remote: Remote, prefixes: Sequence[str]) -> Refs:
    """At least the refs whose names start with one of the prefixes."""
    moved, greeting = discover(web, remote)
    if greeting[:1] != ["version 2"]:
        return parse(greeting)
    formats = [line for line in greeting if line.startswith("object-format=")]
    arguments = ["peel", "symrefs", *(f"ref-prefix {prefix}" for prefix in prefixes)]
    answer = web.ask(
        f"{moved}/git-upload-pack",
        str(remote),
        {**_VERSION_2, "Content-Type": "application/x-git-upload-pack-request"},
        _packets(["command=ls-refs", *formats]) + _DELIMITER + _packets(arguments) + _FLUSH,
    )
    return parse(_lines(answer.body, remote))


def parse(lines: Iterable[str]) -> Refs:
    """Reads either protocol's list, and the output of `git ls-remote`."""
    commits, default_branch = {}, ""
    for line in lines:
        if found := _REF.fullmatch(line.partition("\0")[0]):
            commits[found["name"]] = found["peeled"] or found["id"]
        if "HEAD" in line and (found := _DEFAULT.search(line)):
            default_branch = found[1]
    return Refs(commits, default_branch)


def _packets(lines: Iterable[str]) -> bytes:
    return b"".join(b"%04x%s\n" % (len(line) + 5, line) for line in map(str.encode, lines))


def _lines(data: bytes, remote: Remote) -> Iterator[str]:
    if not data.endswith(_FLUSH):
        raise _not_git(remote)
    at = 0
    while at < len(data):
        if not re.fullmatch(b"[0-9a-fA-F]{4}", data[at : at + 4]):
            raise _not_git(remote)
        end = at + max(4, int(data[at : at + 4], 16))
        if line := data[at + 4 : end].decode(errors="replace").rstrip("\n"):
            yield line
        at = end


def _not_git(remote: Remote) -> Permanent:
    return Permanent(
        "SourceNotFound",
        f"{remote} does not answer as a Git server does. Use the URL that `git clone` takes.",
    )
