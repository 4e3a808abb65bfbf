"""A backfill of a microbatch model: two runs at once on an empty database, and a batch that fails."""

from datetime import datetime

import pytest

from hack.system import wait_for
from tests.support.cluster import TINY
from tests.support.dags import dag_file

EVENTS = "select generate_series(timestamp '2026-02-25', '2026-03-09', '1 day') as at"
DAILY = """
{{ config(materialized='incremental', incremental_strategy='microbatch', unique_key='at',
    event_time='at', batch_size='day', begin='2026-01-01') }}
select at, clock_timestamp() as built_at,
    1 / case when at = '2026-03-04' then nextval('public.tries') - 1 else 1 end as fails_once
from {{ ref('events') }}
"""
FILES = {
    **TINY,
    "models/events.sql": "{{ config(materialized='ephemeral', event_time='at') }}" + EVENTS,
    "models/daily.sql": DAILY,
}
IMPORT = "from airflow.timetables.interval import CronDataIntervalTimetable\n"
OPTIONS = """
    select="daily", operator_args={"retries": 1, "retry_delay": timedelta(seconds=1)},
    schedule=CronDataIntervalTimetable("0 0 */2 * *", "UTC"),
    start_date=datetime(2026, 3, 1), end_date=datetime(2026, 3, 9),
"""


@pytest.fixture(scope="module")
def shop(new_project):
    project = new_project(FILES)
    project.database.query("create sequence public.tries")
    return project.apply().wait_ready()


@pytest.fixture(scope="module")
def tries(shop, airflow):
    """The start and end of every try, by task and in order."""
    airflow.add_dag("backfill", IMPORT + dag_file("backfill", shop.ref, OPTIONS))
    dates = {"from_date": "2026-03-01T00:00:00Z", "to_date": "2026-03-03T00:00:00Z"}
    airflow.call("POST", "backfills", {"dag_id": "backfill", "max_active_runs": 2, **dates})
    wait_for(lambda: len(airflow.runs("backfill")) == 2, "the backfill's runs")
    found = {"start": [], "daily.run": [], "end": []}
    for run in airflow.runs("backfill"):
        run.expect_success()
        for task_id, times in found.items():
            listed = airflow.call("GET", f"{run.path}/taskInstances/{task_id}/tries")
            times += sorted(
                [datetime.fromisoformat(each[key]) for key in ("start_date", "end_date")]
                for each in listed["task_instances"]
            )
    return found


def test_each_run_builds_its_interval_and_a_retry_only_the_failed_batch(shop, tries):
    built = {at.day: built_at for at, built_at, _ in shop.database.tables()["daily"]}
    assert sorted(built) == [1, 2, 3, 4]
    _, (failed_from, failed_at), (retried_at, _) = tries["daily.run"]
    assert failed_from < built[3] < failed_at < retried_at < built[4]


def test_the_later_run_waits_for_its_turn_and_uses_no_try_for_that(airflow, tries):
    first, second = airflow.runs("backfill")
    (_, first_ended), (_, second_begun) = tries["end"][0], *tries["start"][1:]
    assert first_ended < second_begun
    assert 1 <= second.log("start").count(f"Waiting for run {first.run_id}") <= 5


def test_a_backfill_with_no_intervals_fails_where_it_would_build_other_dates(shop, airflow, tries):
    before = shop.database.tables()["daily"]
    options = OPTIONS.replace('CronDataIntervalTimetable("0 0 */2 * *", "UTC")', '"@daily"')
    airflow.add_dag("undated", dag_file("undated", shop.ref, options))
    day = "2026-03-06T00:00:00Z"
    airflow.call("POST", "backfills", {"dag_id": "undated", "from_date": day, "to_date": day})
    run = wait_for(lambda: airflow.runs("undated"), "the backfill's run")[0].wait()
    assert (run.state, run.states["daily.run"]) == ("failed", "failed")
    assert "gives the microbatch model no data interval" in run.log("daily.run")
    assert shop.database.tables()["daily"] == before
