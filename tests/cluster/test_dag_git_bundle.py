"""In a Git bundle a run keeps its tasks, while its workers read the newest graph."""

from hack.system import wait_for
from tests.support.cluster import TINY
from tests.support.dags import Gate, dag_file, gated

CHILD = "select * from {{ ref('orders') }}"


def test_a_model_that_is_renamed_before_its_turn_is_built_as_the_run_began(
    new_project, airflow, bundle
):
    shop = new_project(
        {**TINY, "models/orders.sql": gated("select 1 as id"), "models/old.sql": CHILD}
    )
    gate = Gate(shop.database)
    shop.apply().wait_ready()
    bundle.push({"bundled.py": dag_file("bundled", shop.ref)})
    airflow.wait_for_dag("bundled")
    run = airflow.trigger("bundled")
    wait_for(gate.is_waited_at, run.report)
    shop.push({"models/old.sql": None, "models/new.sql": CHILD})
    airflow.parse_again("bundled")
    wait_for(lambda: "new.run" in airflow.task_ids("bundled"), "the new task", interval=1)
    gate.open()
    run.expect_success()
    assert shop.database.tables().keys() == {"orders", "old"}
    assert run.states.keys() == {"start", "orders.run", "old.run", "end", "done"}
