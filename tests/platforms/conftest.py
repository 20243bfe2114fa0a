"""Real platforms, from Debian and conda-forge. docs/reference/platforms.md lists what runs."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from platforms.machines import USER, Shell, booted
from support import ROOT, conda_install, copy_checkout

PACKAGES = {
    "cc": "build-essential",
    "git": "git",
    "ip": "iproute2",
    "newuidmap": "uidmap",
    "rootlesskit": "rootlesskit",
    "runsc": "runsc",
    "/usr/lib/podman/netavark": "netavark",
}


@pytest.fixture(scope="session")
def scratch():
    """Every user may enter it, and its path is short enough to hold sockets."""
    assert os.geteuid() == 0, "these tests act as root and as another user, so run them as root"
    missing = [package for program, package in PACKAGES.items() if not shutil.which(program)]
    subprocess.run([ROOT / "ci/install-docker"], check=True)
    subprocess.run([ROOT / "ci/apt-install", *missing], check=True)
    with tempfile.TemporaryDirectory(prefix="shmp", dir="/var/tmp") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture(scope="session")
def conda_forge(scratch):
    """Installs packages in a new directory, and returns that."""
    return lambda name, *packages: conda_install(scratch / name, *packages)


@pytest.fixture(scope="session")
def new_home(scratch):
    def make(user):
        home = Path(tempfile.mkdtemp(prefix="", dir=scratch))
        os.chown(home, user, user)
        return home

    return make


@pytest.fixture(scope="session")
def newcomer(conda_forge, new_home):
    """An ordinary user, at home in a clone, with conda's Python and what tox has installed."""
    python = conda_forge("python", "python=3.14", "python-gil")
    clone = copy_checkout(new_home(0))
    subprocess.run(["chown", "-R", f"{USER}:{USER}", clone], check=True)
    shell = Shell(clone, USER, (python / "bin",))
    shell.run("ci/tox", "-e", "docker-shm", "--notest")  # the one step that needs a network
    return shell


@pytest.fixture(scope="session")
def installed(newcomer):
    """The directory with `shmharness`, and the `python` that it runs on."""
    return newcomer.home / ".tox/docker-shm/bin"


@pytest.fixture(scope="module")
def gvisor(installed, new_home):
    """Root, with a Docker that has the runtime `runsc` beside its default."""
    home = new_home(0)
    runtimes = '{"runsc": {"path": "runsc", "runtimeArgs": ["--network=none"]}}'
    (home / "daemon.json").write_text(f'{{"runtimes": {runtimes}}}')
    with booted(home) as machine:
        yield Shell(home, 0, (installed,), machine).with_engine(home / "s", *dockerd(home))


@pytest.fixture(scope="module", params=["docker", "podman"])
def rootless(request, installed, new_home, conda_forge):
    """An ordinary user, with an engine of their own. No systemd is there to give it cgroups."""
    home = new_home(USER)
    with booted(home) as machine:
        shell = Shell(home, USER, (installed,), machine, {"XDG_RUNTIME_DIR": f"/run/user/{USER}"})
        if request.param == "docker":
            (home / "daemon.json").write_text("{}")
            # The second network namespace is one in which the user is root.
            kit = ["rootlesskit", "--copy-up=/run", "--propagation=rslave", "unshare", "--net"]
            command = [*kit, *dockerd(home), "--rootless"]
        else:
            command = podman(home, conda_forge("podman", "podman=5", "runc"))
        yield shell.with_engine(home / "s", *command)


def dockerd(home):
    return [
        *("dockerd", f"--config-file={home}/daemon.json", f"--host=unix://{home}/s"),
        *(f"--data-root={home}/data", f"--exec-root={home}/exec", f"--pidfile={home}/pid"),
        *("--bridge=none", "--iptables=false", "--ip6tables=false"),
        *("--ip-forward=false", "--ip-masq=false"),
    ]


def podman(home, prefix):
    settings = home / "containers.conf"
    policy = home / ".config/containers/policy.json"  # Debian's package has one, conda's has none
    policy.parent.mkdir(parents=True)
    policy.write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    subprocess.run(["chown", "-R", f"{USER}:{USER}", home / ".config"], check=True)
    settings.write_text(f'[engine]\nhelper_binaries_dir = ["/usr/lib/podman", "{prefix}/bin"]\n')
    return [
        *("env", f"CONTAINERS_CONF={settings}", prefix / "bin/podman", "--cgroup-manager=cgroupfs"),
        *(f"--runtime={prefix}/bin/runc", f"--conmon={prefix}/bin/conmon", "--events-backend=file"),
        *("system", "service", "--time=0", f"unix://{home}/s"),
    ]
