"""A real one-node Kubernetes cluster that needs no Docker and no registry. Linux, as root.

This machine reaches the node, its pods and its Services, and pods reach servers on this machine
that listen at HOST_IP. The user's own kubeconfig is neither read nor written.
"""

import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from hack.system import CACHE, SetupError, apt_install, cache, lock, require, run, wait_for

NODE_IP, HOST_IP = "10.213.0.1", "10.213.0.2"
_NETWORK = {
    "NODE_IP": NODE_IP,
    "HOST_IP": HOST_IP,
    "POD_NET": "10.213.0.0/24",
    "SERVICE_NET": "10.213.1.0/24",
    "API_IP": "10.213.1.1",
}

HOME = CACHE / "cluster"
BIN = HOME / "bin"
STATE = HOME / "state"
KUBECONFIG = STATE / "kubeconfig"

# conda-forge has all of Kubernetes for x86-64 only. Elsewhere the control plane is emulated,
# while containerd, etcd and the pods stay native.
EMULATED = platform.machine() != "x86_64"
DEBIAN_PACKAGES = (
    *("buildah", "catatonit", "conntrack", "containerd", "containernetworking-plugins", "curl"),
    *("etcd-server", "iproute2", "iptables", "mmdebstrap", "openssl", "procps", "runc"),
    *(("qemu-user", "libc6-amd64-cross") if EMULATED else ()),
)
_CONDA_PACKAGES = (
    *("kubernetes-server=1.34", "kubernetes-node=1.34", "kubernetes-client=1.34"),
    *("kubernetes-helm", "coredns"),
)
_PROGRAMS = (
    *("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy", "kubelet"),
    *("kubectl", "helm", "coredns"),
)


def obstacle() -> str | None:
    """Why the cluster cannot start on this machine, if it cannot."""
    if sys.platform != "linux":
        return "The embedded cluster needs Linux"
    if os.geteuid():
        return "The embedded cluster needs root"
    return None


def program(name: str) -> Path:
    """The path of `helm`, `kubectl` or a server, fetched on first use."""
    with lock("kubernetes"):
        if not BIN.exists():
            _fetch_programs()
    return BIN / name


def _fetch_programs() -> None:
    micromamba = require("micromamba", "get it from https://mamba.readthedocs.io")
    prefix, scripts = HOME / "kubernetes", HOME / "bin.partial"
    where = ("--prefix", prefix, "--platform=linux-64", "--override-channels", "-c", "conda-forge")
    environment = {**os.environ, "CONDA_OVERRIDE_GLIBC": "2.36"}
    run(micromamba, "create", "-qy", *where, *_CONDA_PACKAGES, env=environment)
    apt_install(*DEBIAN_PACKAGES)
    launcher = "qemu-x86_64 -L /usr/x86_64-linux-gnu" if EMULATED else ""
    scripts.mkdir(exist_ok=True)
    for name in _PROGRAMS:
        (scripts / name).write_text(f'#!/bin/sh\nexec {launcher} "{prefix}/bin/{name}" "$@"\n')
        (scripts / name).chmod(0o755)
    scripts.rename(BIN)


def _supervisor() -> psutil.Process | None:
    with suppress(OSError, psutil.Error):
        process = psutil.Process(int((STATE / "pid").read_text()))
        if process.cwd() == str(STATE):
            return process
    return None


def is_up() -> bool:
    return _supervisor() is not None and (STATE / "api-ready").exists()


def start() -> None:
    """Start from empty state, and return once the API server answers."""
    if reason := obstacle():
        raise SetupError(f"{reason}. To use a cluster of your own: make demo CONTEXT=name")
    apt_install(*DEBIAN_PACKAGES)
    program("kubelet")
    stop()
    STATE.mkdir(mode=0o700)
    (STATE / "log").mkdir()
    # Bash reads a script as it goes, so the node must not run the copy that people edit.
    script = shutil.copy(Path(__file__).with_name("node.sh"), STATE)
    log = STATE / "log/node"
    with log.open("w") as output:
        supervisor = subprocess.Popen(
            ["bash", script],
            cwd=STATE,
            env={**_NETWORK, "PATH": f"{BIN}:/usr/sbin:/usr/bin:/sbin:/bin"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    (STATE / "pid").write_text(str(supervisor.pid))
    what = f"the API server; see {log.parent}"
    wait_for(lambda: supervisor.poll() is not None or is_up(), what, 400)
    if not is_up():
        raise SetupError(f"The embedded cluster did not start:\n{log.read_text()}")


def stop() -> None:
    """Leave no process, mount, network interface or cgroup behind."""
    cache()
    if supervisor := _supervisor():
        processes = supervisor.children()
        with suppress(SetupError):  # The kernel would remove it too, but only some time later.
            run("ip", "link", "delete", "kubedbt0")
        for process in processes or [supervisor]:
            process.kill()
        psutil.wait_procs([*processes, supervisor], timeout=30)
    if (STATE / "cgroups").exists():
        for top in (STATE / "cgroups").read_text().splitlines():
            for folder, _, _ in os.walk(top, topdown=False):
                with suppress(OSError):
                    Path(folder).rmdir()
    if STATE.exists():
        shutil.rmtree(STATE)


def on_node(*command: object) -> str:
    """Run a command where the kubelet's mounts and network are."""
    supervisor = _supervisor()
    if not supervisor:
        raise SetupError("The embedded cluster is not running: python -m hack up")
    return run("nsenter", "--target", supervisor.children()[0].pid, "--net", "--mount", *command)


def ctr(*arguments: object) -> str:
    return run("ctr", "--address", STATE / "containerd.sock", "--namespace=k8s.io", *arguments)
