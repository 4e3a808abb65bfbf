"""What the controller, the plugin and the command line share. No kopf, Airflow or dbt."""
