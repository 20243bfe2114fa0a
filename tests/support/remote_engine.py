"""An engine that is as good as another machine's, with docker/Dockerfile built on it.

It needs root, dockerd, mmdebstrap and the machine's package sources.
"""

import contextlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import APT_SOURCES, ROOT, SHMHARNESS, wait_until

# The second also stands in for the default base, and serves as the engine's sshd.
BASES = {
    "base": "python3,strace,binutils,libstdc++6",
    "build-base": "python3,strace,python3-venv,python3-dev,g++,openssh-server",
}
ADDRESS = "tcp://127.0.0.1:2375"  # in the engine's own network namespace
HIDE = """
    set -e
    ip link set lo up
    for directory in $HIDDEN; do [ ! -d "$directory" ] || mount -t tmpfs tmpfs "$directory"; done
    exec "$@"
"""


class Remote:
    """Runs a client's commands. They share only the engine's network namespace."""

    def __init__(self, pid, home):
        self.pid, self.home, self.checkout = pid, home, home / "checkout"
        self.environment = os.environ | {
            "DOCKER_HOST": ADDRESS,
            "DOCKER_SOCKET": str(home / "docker.sock"),
            "DOCKER_BUILDKIT": "0",
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }

    def command(self, *words):
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net", *map(str, words)]

    def run(self, *words, status=0, cwd=None, **variables):
        done = subprocess.run(
            self.command(*words),
            env=self.environment | variables,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done

    def docker(self, *words):
        return self.run("docker", *words).stdout.strip()

    def shmharness(self, *words, **options):
        return self.run(*SHMHARNESS, *words, **options)

    def cells(self, *words, **options):
        before = self.inventory()
        done = self.shmharness(*words, "--json", **options)
        assert self.inventory() == before
        return {cell["id"]: cell for cell in json.loads(done.stdout)["cells"]}

    def inventory(self):
        kinds = (["ps", "--all"], ["network", "ls"], ["volume", "ls"])
        return [sorted(self.docker(*kind, "--quiet").split()) for kind in kinds]

    @staticmethod
    def documented(words):
        """The lines of the one block in the guides to the image that has these words."""
        pages = (ROOT / f"docs/how-to/{name}.md" for name in ("remote-engine", "nightly"))
        text = "".join(page.read_text() for page in pages)
        blocks = re.findall("```(?:sh|yaml)\n(.*?)```", text, re.DOTALL)
        (block,) = [block for block in blocks if words in block]
        return block.replace("\\\n", "").splitlines()


@contextlib.contextmanager
def started():
    assert os.geteuid() == 0, "these tests start dockerd, which needs root"
    hidden = {"/tmp", "/dev/shm", str(ROOT), sys.prefix, sys.base_prefix} - {"/usr", "/usr/local"}
    # dockerd would use a containerd that it finds there, which is outside these namespaces.
    hidden.add("/run/containerd")
    with tempfile.TemporaryDirectory(prefix="shmd", dir="/var/tmp") as name:
        home = Path(name)
        (home / "daemon.json").write_text("{}")
        command = [
            *("setpriv", "--pdeathsig", "TERM", "unshare", "--net", "--mount", "--ipc"),
            *("--time", "--monotonic", "1000000", "sh", "-c", HIDE, "sh", "dockerd"),
            *("--host", ADDRESS, "--host", f"unix://{home}/docker.sock"),
            *("--config-file", home / "daemon.json", "--pidfile", home / "pid"),
            *("--data-root", home / "data", "--exec-root", home / "exec"),
            *("--bridge=none", "--iptables=false", "--ip6tables=false"),
            *("--ip-forward=false", "--ip-masq=false"),
        ]
        environment = {"PATH": os.environ["PATH"], "HIDDEN": " ".join(hidden)}
        with subprocess.Popen(command, env=environment, cwd=home) as daemon:
            try:
                # Until dockerd runs, its process may still be in this machine's network.
                wait_until((home / "docker.sock").exists)
                remote = Remote(daemon.pid, home)
                remote.docker("version")
                yield remote
            finally:
                daemon.terminate()


def build_image(remote):
    """Give the engine the `BASES`, and the image `shmharness`, built as the manual says."""
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]

    def make_base(name):
        archive = remote.home / f"{name}.tar"
        options = ["--quiet", "--variant=essential", f"--include={BASES[name]}"]
        subprocess.run(["mmdebstrap", *options, suite, archive, *APT_SOURCES], check=True)
        remote.docker("import", archive, name)
        archive.unlink()

    with ThreadPoolExecutor() as pool:  # they mostly wait for downloads
        list(pool.map(make_base, BASES))
    version = remote.docker("run", "--rm", "--network", "none", "base", "python3", "--version")
    variables = {"PYTHON_VERSION": version.split()[1], "BASE": "base", "BUILD_BASE": "build-base"}

    unwanted = shutil.ignore_patterns(".git", ".tox", ".venv*", ".*_cache", "wheels")
    checkout = shutil.copytree(ROOT, remote.checkout, ignore=unwanted)
    download, build = remote.documented("pip download")
    subprocess.run(
        ["sh", "-c", download], env=remote.environment | variables, cwd=checkout, check=True
    )
    remote.run("sh", "-c", build, cwd=checkout, **variables)
