"""What a DAG file comes to when its project, or the API server, is not there."""

import pytest
import yaml

from hack import envs
from hack.system import SetupError, free_port
from tests.support.cluster import AIRFLOW_ACCOUNT
from tests.support.laptop import Laptop


def test_a_dag_keeps_its_tasks_while_the_api_server_is_away(new_project, kube, tmp_path):
    shop = new_project().apply().wait_ready()
    kubeconfig = kube.kubeconfig_of(*AIRFLOW_ACCOUNT, tmp_path / "kubeconfig")
    source = f"a = DbtDag('a', project='{shop.ref}')\nb = DbtDag('b', project='analytics/absent')"
    connection = f"kubernetes://?kube_config_path={kubeconfig}"
    airflow = Laptop(
        tmp_path, envs.oldest_airflow(), {"AIRFLOW_CONN_KUBERNETES_DEFAULT": connection}
    )
    airflow.write({"dags/both.py": source, "dags/one.py": source.splitlines()[0]})
    found = airflow.dags("both.py")
    assert "orders.run" in found["a"]["tasks"]
    assert found["b"]["tasks"].keys() == {"start", "end", "done"}

    config = yaml.safe_load(kubeconfig.read_text())
    config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{free_port()}"
    kubeconfig.write_text(yaml.safe_dump(config))
    assert airflow.dags("one.py")["a"]["tasks"] == found["a"]["tasks"]
    # With no graph ever seen, an import error leaves Airflow with the DAG that it last stored.
    with pytest.raises(SetupError, match="Cannot reach the Kubernetes API"):
        airflow.dags("both.py")
