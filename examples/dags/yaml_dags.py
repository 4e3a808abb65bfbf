"""Makes an Airflow DAG of each *.dbt.yaml in this folder."""

from kubedbt import dags_from_yaml

dags_from_yaml()
