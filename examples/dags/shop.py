"""A whole dbt project as one Airflow DAG."""

from kubedbt import DbtDag

shop = DbtDag("shop", project="analytics/shop", schedule=None)
