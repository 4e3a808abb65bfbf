apiVersion: v2
name: kubedbt
description: Keeps dbt projects in sync with Git or GCS, and publishes their graphs for Airflow.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
