"""One .tar.gz or .zip object as a source."""

import gzip
import io
import stat
import tarfile
import zipfile

import pytest

from kubedbt_controller.errors import Transient
from tests.sources.servers import PROJECT


def tar(files):
    """Text is a file, "-> target" a link, and a dict the fields of a member with no content."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, dict):
                for field, value in content.items():
                    setattr(member, field, value)
            elif content.startswith("-> "):
                member.type, member.linkname = tarfile.SYMTYPE, content[3:]
            else:
                member.size = len(content)
            archive.addfile(member, io.BytesIO(content.encode()) if member.size else None)
    return buffer.getvalue()


def tar_gz(files):
    return gzip.compress(tar(files), 1)


def zipped(files, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            member = zipfile.ZipInfo(name)
            if content.startswith("-> "):
                member.external_attr = stat.S_IFLNK << 16
            archive.writestr(member, content.removeprefix("-> "), method)
    return buffer.getvalue()


both_kinds = pytest.mark.parametrize("pack", [tar_gz, zipped])


@pytest.fixture
def uploaded(bucket, from_gcs):
    def reader(data, name="", **limits):
        name = name or ("shop.zip" if data.startswith(b"PK") else "shop.tar.gz")
        bucket.upload({name: data})
        return from_gcs(f"{bucket.url}/{name}", **limits)

    return reader


@both_kinds
def test_archive_gives_its_files_and_links(uploaded, pack):
    files = PROJECT | {"macros": "-> models", f"models/{'ü' * 100}.sql": ""}
    assert uploaded(pack(files)).files() == files


def test_archives_are_taken_as_usual_tools_make_them(uploaded):
    dotted = {f"./{name}": text for name, text in PROJECT.items()}
    from_a_mac = {".": {"type": tarfile.DIRTYPE}, "./models/._orders.sql": "junk", **dotted}
    assert uploaded(tar_gz(from_a_mac), "Shop.TGZ").files() == PROJECT
    from_windows = {name.replace("/", "\\"): text for name, text in PROJECT.items()}
    assert uploaded(zipped({"models/": "", **from_windows})).files() == PROJECT
    copy = {"copy.sql": {"type": tarfile.LNKTYPE, "linkname": "models/orders.sql"}}
    assert uploaded(tar_gz(PROJECT | copy)).files() == PROJECT | {"copy.sql": "select 1\n"}
    in_a_folder = zipped({f"shop-main/{name}": text for name, text in PROJECT.items()})
    assert 'path to "shop-main"' in uploaded(in_a_folder).fails("ProjectNotFound")


def test_new_generation_is_a_new_version(bucket, uploaded):
    reader = uploaded(tar_gz(PROJECT))
    first = reader.resolve()
    assert reader.resolve() == first
    uploaded(tar_gz(PROJECT | {"new.sql": ""}))
    reader.fails("SourceChanging", Transient, first)
    assert "new.sql" in reader.files()
    bucket.upload({"shop.tar.gz": None})
    reader.fails("SourceChanging", Transient, first)


@both_kinds
@pytest.mark.parametrize(
    "members",
    [
        {"../outside": "x"},
        {"models/../../outside": "x"},
        {"{tmp}/outside": "x"},
        {"link": "-> {tmp}"},
        {"link": "-> ..", "link/outside": "x"},
        {"models/up": "-> ..", "link": "-> models/up/.."},
        {"a": "-> b", "b": "-> a"},
        {"models": "x"},
        {"x" * 256: ""},
    ],
    ids=lambda members: str(members)[:60],
)
def test_member_that_leads_out_or_cannot_be_a_file_is_refused(uploaded, tmp_path, pack, members):
    members = {k.format(tmp=tmp_path): v.format(tmp=tmp_path) for k, v in members.items()}
    uploaded(pack(PROJECT | members)).fails("UnsafeSource")
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]
    assert not list(tmp_path.rglob("outside"))


def test_hard_link_to_a_file_outside_is_refused(uploaded, tmp_path):
    (tmp_path / "outside").write_text("private")
    for target in (str(tmp_path / "outside"), "../outside", "outside"):
        link = {"copy": {"type": tarfile.LNKTYPE, "linkname": target}}
        uploaded(tar_gz(PROJECT | link)).fails("UnsafeSource")


@both_kinds
def test_archive_that_expands_too_far_is_refused(uploaded, pack):
    bomb = pack(PROJECT | {"zeros": "0" * (2 << 20)})
    assert "more than 1 MiB" in uploaded(bomb, bytes=1 << 20).fails("SourceTooLarge")
    assert "more than 1 files" in uploaded(pack(PROJECT), files=1).fails("SourceTooLarge")


def test_size_is_refused_from_its_header_alone(uploaded):
    member = tarfile.TarInfo("huge")
    member.size = 1 << 40
    uploaded(gzip.compress(member.tobuf())).fails("SourceTooLarge")


def test_folders_do_not_count_as_files(uploaded):
    assert uploaded(tar_gz({"models": {"type": tarfile.DIRTYPE}} | PROJECT), files=2).files()
    assert uploaded(zipped({"models/": ""} | PROJECT), files=2).files()


@pytest.mark.parametrize(
    "members",
    [
        {"zeros": "0" * 500_000}
        | {f"{n}": {"type": tarfile.LNKTYPE, "linkname": "zeros"} for n in range(3)},
        {f"{n}": {"type": tarfile.DIRTYPE} for n in range(2000)},
        {f"{n}": {"pax_headers": {"comment": "x" * 60_000}} for n in range(50)},
        {f"{n}": "-> " + "a/" * 2000 for n in range(50)},
    ],
    ids=["copies", "folders", "headers", "deep links"],
)
def test_tar_that_is_costly_without_large_files_is_refused(uploaded, members):
    uploaded(tar_gz(PROJECT | members), files=100, bytes=1 << 20).fails("SourceTooLarge")


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("text.tar.gz", b"no archive"),
        ("empty.tar.gz", b""),
        ("text.zip", b"no archive"),
        ("cut.zip", zipped(PROJECT)[:-30]),
        ("headless.zip", zipped(PROJECT)[30:]),
        ("bzip2.zip", zipped(PROJECT, zipfile.ZIP_BZIP2)),
        ("cut-between-files.tar.gz", gzip.compress(tar(PROJECT)[:1024])[:-8]),
        ("bad-header.tar.gz", gzip.compress(flipped(tar(PROJECT), 1024))),
        ("bad-content.tar.gz", flipped(gzip.compress(tar(PROJECT), 0), 530)),
        ("long-header.tar.gz", tar_gz({"a": {"pax_headers": {"comment": "x" * 100_000}}})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_archive_is_refused_and_never_taken_in_part(uploaded, name, data):
    assert name in uploaded(data, name).fails("InvalidArchive")
