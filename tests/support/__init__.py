import contextlib
import os
import shutil
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import shmtransport

ROOT = Path(__file__).parents[2]
_APT_FILES = ["sources.list", "sources.list.d/debian.sources", "sources.list.d/ubuntu.sources"]
APT_SOURCES = [path for name in _APT_FILES if (path := Path("/etc/apt", name)).exists()]
KEY = b"a key for tests"
# The sanitize tier sets TEST_SLOWDOWN, because ASan makes everything several times slower.
CALL_TIMEOUT = 20 * int(os.environ.get("TEST_SLOWDOWN", "1"))
# More than any ring or socket holds.
CLOG = bytes(32 << 20)


def new_address(transport=None):
    return "tcp://127.0.0.1:0" if transport == "tcp" else f"unix://@test-{os.urandom(8).hex()}"


def listen(transport, **options):
    return shmtransport.listen(
        new_address(transport), transports=[transport], authkey=KEY, **options
    )


@contextlib.contextmanager
def connected(transport, **options):
    with (
        listen(transport, **options) as listener,
        shmtransport.connect(listener.address, authkey=KEY) as near,
        listener.accept(CALL_TIMEOUT) as far,
    ):
        assert near.transport == far.transport == transport
        yield near, far


@contextlib.contextmanager
def in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(function, *arguments)


def wait_until(condition):
    deadline = time.monotonic() + CALL_TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def script(source):
    prelude = "import os, signal, socket, sys, time\nimport shmtransport\n" + f"KEY = {KEY!r}\n"
    return [sys.executable, "-u", "-c", prelude + textwrap.dedent(source)]


@contextlib.contextmanager
def running(source, *arguments, **options):
    command = [*script(source), *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def run(source, *arguments, before=()):
    """Run a script to its end, and return what it printed."""
    command = [*before, *script(source), *map(str, arguments)]
    timeout = 5 * CALL_TIMEOUT
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def in_namespaces(set_up):
    """A `before` for `run`: new mount and network namespaces, prepared by a shell command."""
    shell = f'ip link set lo up && {set_up} && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "--net", "sh", "-c", shell, "sh"]


def with_shm(options):
    return in_namespaces(f"mount -t tmpfs -o {options} tmpfs /dev/shm")


SHMHARNESS = [sys.executable, "-m", "shmharness"]


def shmharness(*arguments, **options):
    command = [*SHMHARNESS, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def copy_checkout(directory):
    """Make a git repository of the checkout's files as they are now, with nothing that is built."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
    for name in names:
        if (ROOT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy the checkout"]):
        subprocess.run([*git, *step], cwd=directory, check=True)
    return directory


def conda_install(prefix, *packages):
    """Install packages from conda-forge in a new directory, and return that."""
    assert shutil.which("micromamba"), "these tests need micromamba on the PATH"
    # It would list each environment in the home directory, and keep its downloads there.
    own = dict.fromkeys(("HOME", "MAMBA_ROOT_PREFIX"), str(prefix.parent / "mamba"))
    options = ["--yes", "--quiet", "--override-channels", "--channel=conda-forge"]
    command = ["micromamba", "create", *options, "--prefix", prefix, *packages]
    subprocess.run(command, env=os.environ | own, check=True)
    return prefix
