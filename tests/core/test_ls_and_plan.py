"""`kubedbt ls` and `kubedbt plan`, through the installed command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def kubedbt(folder, dbt):
    def call(command, *words, project=folder / "target/manifest.json"):
        return subprocess.run(
            [Path(sys.executable).with_name("kubedbt"), command, project, *words],
            env={**os.environ, "PATH": f"{dbt.parent}:{os.environ['PATH']}"},
            capture_output=True,
            text=True,
        )

    return call


def test_ls_of_a_folder_prints_what_dbt_ls_does(kubedbt, folder, dbt):
    words = ["-s", "tag:fin*", "pkg.marts.*", "x people", "c,tag:c", "1+b+1", "@inlined", "odd+"]
    words += ["+metric:seen", "semantic_model:dat*", "saved_query:all_seen"]
    words += ["--exclude", "end", "--indirect-selection", "buildable"]
    form = ["-q", "--no-write-json", "--output", "json", "--output-keys", "unique_id"]
    theirs = subprocess.check_output([dbt, "ls", *words, *form], cwd=folder, text=True)
    expected = sorted(json.loads(line)["unique_id"] for line in theirs.splitlines())
    assert len(expected) > 15
    assert kubedbt("ls", *words, project=folder).stdout.splitlines() == expected


def test_plan_prints_json(kubedbt):
    done = kubedbt("plan", "-s", "+b", "--tests", "none", "-o", "json")
    assert json.loads(done.stdout) == [
        {"id": "a.run", "nodes": ["model.shop.a"], "upstream": []},
        {"id": "b.run", "nodes": ["model.shop.b"], "upstream": ["a.run"]},
    ]


def test_plan_prints_a_table(kubedbt):
    done = kubedbt("plan", "-s", "+after_b", "--tests", "none", "--pack", "tag:b")
    assert [line.split() for line in done.stdout.splitlines()] == [
        ["TASK", "NODES", "AFTER"],
        ["a.run", "1"],
        ["pack-b", "1", "a.run"],
        ["after_b.run", "1", "pack-b"],
    ]


def test_plan_prints_mermaid(kubedbt):
    done = kubedbt("plan", "--selector", "nightly", "-o", "mermaid")
    assert done.stdout.startswith('flowchart LR\n  t0["b.run"]\n')
    assert "t0 --> t1" in done.stdout


@pytest.mark.parametrize(
    ("command", "select", "message"),
    [("plan", "ordrs", 'Did you mean "orders"'), ("ls", "state:modified", '"state:" needs')],
)
def test_a_bad_selection_exits_with_one_line(kubedbt, command, select, message):
    done = kubedbt(command, "-s", select)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert message in line


def test_a_file_that_is_no_manifest_is_refused(kubedbt, folder):
    done = kubedbt("ls", project=folder / "dbt_project.yml")
    assert done.returncode == 1
    assert done.stderr.startswith("This is not the manifest.json")


def test_a_folder_shares_the_parse_cache_of_dbt_and_sees_an_edit(kubedbt, dbt, tmp_path):
    output = "{type: duckdb, path: ':memory:'}"
    (tmp_path / "profiles.yml").write_text(f"p: {{target: t, outputs: {{t: {output}}}}}")
    (tmp_path / "dbt_project.yml").write_text("name: p\nprofile: p\n")
    (tmp_path / "models").mkdir()
    (tmp_path / "models/a.sql").write_text("{{ config(tags=[invocation_id]) }} select 1")
    subprocess.run([dbt, "parse", "-q"], cwd=tmp_path, check=True)
    manifest = json.loads((tmp_path / "target/manifest.json").read_bytes())
    (tmp_path / "models/b.sql").write_text("select * from {{ ref('a') }}")
    done = kubedbt("ls", "-s", f"tag:{manifest['metadata']['invocation_id']}+", project=tmp_path)
    assert done.stdout.split() == ["model.p.a", "model.p.b"]
