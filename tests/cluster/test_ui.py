"""The dbt page in Airflow's UI, in a real browser."""

import pytest
from playwright.sync_api import expect, sync_playwright

from hack.airflow import USER
from hack.system import apt_install, require
from tests.support.cluster import TINY

PATIENCE = 120_000
MARKUP = "<img src=x id=injected>"
DESCRIPTION = "Ends in </script> and goes on."
DAG = """
from airflow.sdk import DAG
from kubedbt import DbtDocsOperator

with DAG("ui_docs"):
    DbtDocsOperator(task_id="docs", project="{project}")
"""
# All that a page of Airflow's own can do with its visitor's login.
ACT_AS_USER = """async ([url, key]) => {
  const attempt = async (what) => { try { await what(); return true } catch { return false } };
  const headers = {"Content-Type": "application/json"};
  return {
    cookies: await attempt(() => document.cookie),
    storage: await attempt(() => {
      if (localStorage.token) headers.Authorization = `Bearer ${localStorage.token}`;
    }),
    request: await attempt(() => fetch(`${url}/api/v2/variables`, {
      method: "POST", credentials: "include", headers, body: JSON.stringify({key, value: "set"}),
    })),
  };
}"""

expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def projects(new_project):
    schema = f"models: [{{name: orders, description: '{DESCRIPTION}'}}]"
    return new_project(TINY | {"models/schema.yml": schema}).apply(), new_project().apply()


@pytest.fixture(scope="module")
def documented(projects, airflow):
    airflow.add_dag("ui_docs", DAG.format(project=projects[0].wait_ready().ref))
    airflow.trigger("ui_docs").expect_success()
    return projects[0]


@pytest.fixture(scope="module")
def broken(projects):
    """It has a revision, and then a commit whose error quotes markup."""
    return projects[1].wait_ready().push({"models/bad.sql": f"{{{{ ref('{MARKUP}') }}}}"})


@pytest.fixture(scope="module")
def browser(kube):
    apt_install("chromium", "fonts-liberation")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require("chromium", "install it"))


def new_page(browser, airflow):
    page = browser.new_page(base_url=airflow.url)
    page.set_default_timeout(PATIENCE)
    return page


@pytest.fixture(scope="module")
def page(projects, browser, airflow):
    """Logged in through Airflow's own form."""
    page = new_page(browser, airflow)
    page.goto("/")
    page.locator("[name=username]").fill(USER)
    page.locator("[name=password]").fill(airflow.password)
    page.locator("[type=submit]").click()
    expect(page.get_by_role("link", name="dbt", exact=True)).to_be_visible()
    return page


def open_row(page, project):
    page.goto("/")
    page.get_by_role("link", name="dbt", exact=True).click()
    return page.frame_locator("iframe").locator(f'[id="{project.ref}"]')


def test_the_page_shows_a_failure_as_text_beside_the_revision_that_still_runs(page, broken):
    row = open_row(page, broken)
    expect(row.locator(".state")).to_have_text("Failed")
    expect(row.locator("tr").first).to_contain_text(broken.status["revision"])
    expect(row.locator(".error")).to_contain_text(MARKUP)
    assert row.locator("#injected").count() == 0
    row.get_by_text("Recent revisions (1)").click()
    commit = broken.status["publications"][0]["source"].rpartition(":")[2]
    expect(row.locator("details").get_by_text(f"@{commit[:8]}")).to_be_visible()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (None, "Run a task DbtDocsOperator"),
        ("analytics/nothing", "There is no DbtProject analytics/nothing"),
        ("default/shop", "the namespaces that Airflow may read"),
        (f"analytics/{MARKUP}", f'{MARKUP}" does not name a DbtProject'),
    ],
)
def test_missing_docs_are_explained(page, broken, name, message):
    page.goto(f"/kubedbt/docs/{name or broken.ref}/")
    expect(page.frame_locator("iframe").locator("main")).to_contain_text(message)


def test_generated_docs_can_be_browsed_and_searched(page, documented):
    row = open_row(page, documented)
    expect(row.locator(".state")).to_have_text("Ready")
    row.get_by_role("link", name="Docs").click()
    docs = page.frame_locator("iframe").frame_locator("iframe")
    docs.get_by_placeholder("Search for models").fill("orders")
    docs.locator(".result").first.click()
    expect(docs.get_by_role("paragraph").filter(has_text=DESCRIPTION)).to_be_visible()
    expect(docs.get_by_role("code")).to_contain_text("select 1 as id")


def test_a_script_in_the_docs_cannot_act_as_the_user(page, documented, airflow):
    page.goto("/")
    assert all(page.evaluate(ACT_AS_USER, [airflow.url, "ui_from_airflow"]).values())
    assert airflow.call("GET", "variables/ui_from_airflow")["value"] == "set"

    # With no frame around it, only the answer's own headers hold it.
    page.goto(f"/kubedbt/docs/{documented.ref}/index.html")
    expect(page.get_by_placeholder("Search for models")).to_be_visible()
    done = page.evaluate(ACT_AS_USER, [airflow.url, "ui_from_docs"])
    assert done == {"cookies": False, "storage": False, "request": False}
    assert page.evaluate("origin") == "null"
    assert airflow.call("GET", "variables/ui_from_docs") is None


@pytest.mark.parametrize("token", [None, "not.a.token"])
def test_a_visitor_who_is_not_logged_in_sees_no_project(browser, airflow, documented, token):
    stranger = new_page(browser, airflow)
    if token:
        stranger.set_extra_http_headers({"Authorization": f"Bearer {token}"})
    for path in ("", f"docs/{documented.ref}/", f"docs/{documented.ref}/index.html"):
        assert stranger.goto(f"/kubedbt/{path}").status == (403 if token else 401)
        expect(stranger.get_by_role("link", name="Log in to Airflow")).to_be_visible()
        assert documented.ref.name not in stranger.content()
    stranger.close()
