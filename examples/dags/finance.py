"""Part of a project among other tasks, run whenever another DAG has built and tested `orders`."""

from airflow.sdk import DAG, task

from kubedbt import DbtTaskGroup, dbt_asset

with DAG("finance", schedule=[dbt_asset("analytics/shop", "orders")]):

    @task
    def last_closed_day() -> str:
        return "2026-03-03"

    @task
    def report() -> None:
        print("The revenue is ready.")

    dbt = DbtTaskGroup(
        project="analytics/shop", select="daily_revenue", vars={"day": last_closed_day()}
    )
    dbt["daily_revenue"] >> report()
