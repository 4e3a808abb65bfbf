"""Run dbt on Airflow, one node a pod."""
