"""python -m hack up|down|demo|test. `up` leaves a cluster that the tests then reuse."""

import sys

from hack import cluster, demo, kube, suite
from hack.system import SetupError


def up() -> None:
    kube.start_embedded()
    print(f"export KUBECONFIG={cluster.KUBECONFIG} PATH={cluster.BIN}:$PATH")


def main() -> None:
    commands = {"up": up, "down": cluster.stop, "demo": demo.main, "test": suite.main}
    if len(sys.argv) != 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    try:
        commands[sys.argv[1]]()
    except (SetupError, TimeoutError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


main()
