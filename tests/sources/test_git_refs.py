"""Branches, tags and commits, and what following them costs."""

import random
import shutil
import tarfile
import threading

import pytest

from hack.system import free_port
from kubedbt_controller.errors import Transient
from tests.sources.servers import PROJECT

NEW = {"models/new.sql": "select 2\n"}


def speak_version_0(request):
    del request.headers["Git-Protocol"]


@pytest.mark.parametrize("is_old_server", [False, True])
def test_each_kind_of_ref_gives_its_commit(repo, git_front, from_git, is_old_server):
    if is_old_server:
        git_front.rule = speak_version_0
        repo.git("config", "uploadpack.allowAnySHA1InWant", "false")
    first = repo.git("rev-parse", "HEAD")
    second = repo.push(NEW)
    repo.git("tag", "light")
    repo.git("tag", "--annotate", "--message=One", "v1")
    repo.git("branch", "feature/größe")
    third = repo.push({"models/orders.sql": None})
    repo.git("branch", "v1-next")
    trees = {
        first: PROJECT,
        second: PROJECT | NEW,
        third: {"dbt_project.yml": "name: shop\n"} | NEW,
    }
    for ref, name, commit in [
        ("", "main@", third),
        (" main\n", "main@", third),
        ("feature/größe", "feature/größe@", second),
        ("light", "light@", second),
        ("v1", "v1@", second),
        ("refs/tags/v1", "refs/tags/v1@", second),
        (first.upper(), "", first),
        (first[:7], "", first),
    ]:
        reader = from_git(f"{git_front.url}/shop.git", ref)
        assert reader.resolve().label == f"{name}sha1:{commit}"
        assert reader.files() == trees[commit]


def test_sha256_repository_is_read(git_server, from_git):
    repo = git_server.create("shop")
    shutil.rmtree(repo.path / ".git")
    repo.git("init", "--initial-branch=main", "--object-format=sha256")
    commit = repo.push(PROJECT)
    assert from_git(repo.url).resolve().label == f"main@sha256:{commit}"
    assert from_git(repo.url).files() == PROJECT


def test_force_push_is_followed(repo, from_git):
    reader = from_git(repo.url, "main")
    repo.push(NEW)
    assert reader.files() == PROJECT | NEW
    repo.git("reset", "--hard", "HEAD~")
    assert reader.files() == PROJECT
    repo.push({"models/other.sql": "3"})
    assert reader.files() == PROJECT | {"models/other.sql": "3"}


def test_fetch_gives_the_version_that_was_resolved(repo, from_git):
    reader = from_git(repo.url)
    version = reader.resolve()
    repo.push(NEW)
    assert reader.files(version) == PROJECT


def test_missing_ref_is_named_with_what_there_is(git_server, repo, from_git):
    repo.git("branch", "release")
    assert from_git(repo.url, "release").files() == PROJECT
    repo.git("branch", "--delete", "release")
    assert from_git(repo.url, "release").fails("RefNotFound") == (
        f'No branch or tag "release" in {repo.url}. It has "main".'
    )
    assert 'Did you mean "main"?' in from_git(repo.url, "mian").fails("RefNotFound")
    assert f"No commit {'1' * 40}" in from_git(repo.url, "1" * 40).fails("RefNotFound")
    assert "full hash" in from_git(repo.url, "1234567").fails("RefNotFound")
    assert "It is empty" in from_git(git_server.create("empty").url).fails("RefNotFound")


def test_poll_is_two_small_requests_however_many_refs_there_are(repo, git_front, from_git):
    commit = repo.git("rev-parse", "HEAD")
    pulls = "".join(f"{commit} refs/pull/{number}/head\n" for number in range(2000))
    (repo.path / ".git/packed-refs").write_text(pulls)
    reader = from_git(f"{git_front.url}/shop.git", "main")
    assert reader.resolve().id == commit
    assert len(git_front.requests) == 2
    assert sum(request.answered for request in git_front.requests) < 1000
    assert not reader.cache.exists()


def test_fetch_moves_neither_history_nor_what_it_already_has(repo, git_front, from_git):
    def moved():
        git_front.requests.clear()
        reader.files()
        return sum(request.answered for request in git_front.requests)

    noise = random.Random(0)
    repo.push({"seeds/big.csv": noise.randbytes(200_000).hex()})
    repo.push({"seeds/big.csv": noise.randbytes(200_000).hex()})
    reader = from_git(f"{git_front.url}/shop.git")
    assert 200_000 < moved() < 300_000
    repo.push(NEW)
    assert moved() < 5000
    assert moved() < 1000


def test_files_are_as_committed_and_pack_to_the_same_bytes(repo, from_git):
    files = {".gitattributes": "models export-ignore\n* eol=crlf\n", 'a "b"\tü.sql': "", "x.sh": ""}
    repo.push(files)
    (repo.path / "x.sh").chmod(0o755)
    repo.push({})
    reader = from_git(repo.url)
    assert reader.files() == PROJECT | files
    with tarfile.open(reader.archive) as tar:
        assert [each.name for each in tar if each.mode & 0o100] == ["x.sh"]
    first = reader.archive.read_bytes()
    shutil.rmtree(reader.cache)
    reader.files()
    assert reader.archive.read_bytes() == first


@pytest.mark.parametrize("length", [40, 7])
def test_damaged_cache_heals(repo, from_git, length):
    reader = from_git(repo.url, repo.git("rev-parse", "HEAD")[:length])
    reader.files()
    for head in reader.cache.glob("*/HEAD"):
        head.unlink()
    reader.fails("GitFailed", Transient)
    assert reader.files() == PROJECT


def test_server_that_is_down_is_tried_again(git_front, from_git):
    down = f"http://127.0.0.1:{free_port()}/shop.git"
    assert down in from_git(down).fails("SourceUnavailable", Transient)
    git_front.rule = lambda request: (503, {}, b"")
    assert "503" in from_git(f"{git_front.url}/shop.git").fails("SourceUnavailable", Transient)


@pytest.mark.parametrize("stalls_at", [b"ls-refs", b"command=fetch"])
def test_server_that_hangs_is_given_up(repo, git_front, from_git, stalls_at):
    over = threading.Event()
    git_front.rule = lambda request: stalls_at in request.body and over.wait() and None
    limit = {"poll_seconds" if stalls_at == b"ls-refs" else "seconds": 1}
    from_git(f"{git_front.url}/shop.git", **limit).fails("SourceTimedOut", Transient)
    over.set()
    assert from_git(f"{git_front.url}/shop.git").files() == PROJECT


def test_address_that_is_no_repository_is_named_and_not_quoted(git_front, from_git):
    assert "Check the URL" in from_git(f"{git_front.url}/nothing.git").fails("SourceNotFound")
    git_front.rule = lambda request: (200, {}, b"<html>internal page</html>")
    message = from_git(f"{git_front.url}/shop").fails("SourceNotFound")
    assert "git clone" in message
    assert "internal" not in message
