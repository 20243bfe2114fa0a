"""Remote calls into a container's agent, and into the worker processes that it forks.

One agent runs in each container, and listens on a unix socket in the cell's directory. `Agent` and
`Process` are the client's side. Each connection starts with one request:

- A pickled `(function, arguments, keywords)` runs in the agent itself. That is how a worker is
  signalled or inspected from its own pid namespace.
- None makes the agent fork a worker, which keeps the connection and runs the calls sent over it.

Each response is `(result, error)`. Functions are pickled by name, so they have to be defined at the
top level of a module.
"""

import contextlib
import multiprocessing.connection
import os
import pickle
import reprlib
import signal
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, ParamSpec, Self, TypeVar

from shmharness.container.control import stacks
from shmharness.util.polling import HANG_SECONDS, wait_until

P = ParamSpec("P")
T = TypeVar("T")

# The timeout for calls on the library. It expires first, so that the library's error is reported.
CALL_TIMEOUT = HANG_SECONDS / 2
# After a wait this long, the workers' stacks are recorded, while their calls are still blocked.
STALL_SECONDS = CALL_TIMEOUT * 2 / 3


class HangError(Exception):
    """A process did not respond, or an expected event did not happen, in time."""


class ProcessExitedError(Exception):
    """A worker exited before it could respond to a call."""


def socket_path(directory: Path, role: str) -> str:
    """Return the address of the agent in the container with that role."""
    return str(directory / f"{role}.sock")


def serve(directory: Path, role: str) -> NoReturn:
    """Be this container's agent, until the container stops."""
    # Renaming it replaces the socket that this container left, if it has restarted.
    starting = socket_path(directory, f"{role}-starting")
    listener = multiprocessing.connection.Listener(starting, backlog=64)
    os.rename(starting, socket_path(directory, role))
    while True:
        with listener.accept() as connection, contextlib.suppress(EOFError, ConnectionError):
            request = connection.recv()
            if request is not None:
                _execute(connection, request)
            elif os.fork() == 0:
                _worker_loop(connection)


def _execute(connection: Connection, request: tuple[Any, ...]) -> None:
    function, arguments, keywords = request
    reply: tuple[object, Exception | None]
    try:
        reply = (function(*arguments, **keywords), None)
    except Exception as error:
        portable = _portable(error)
        portable.add_note(f"In process {os.getpid()}:\n{traceback.format_exc()}")
        reply = (None, portable)
    connection.send(reply)


def _portable(error: Exception) -> Exception:
    """Return the error, or a stand-in if it cannot be unpickled, as another library's may not."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        kind = TimeoutError if isinstance(error, TimeoutError) else RuntimeError
        return kind(f"{type(error).__name__}: {error}")
    return error


def _worker_loop(connection: Connection) -> NoReturn:
    try:
        connection.send((os.getpid(), None))
        while True:
            _execute(connection, connection.recv())
    except (EOFError, ConnectionError):
        os._exit(0)
    finally:
        traceback.print_exc()
        os._exit(1)


def _brief(value: object) -> str:
    if isinstance(value, bytes | bytearray) and len(value) > 16:
        return f"<{len(value)} bytes>"
    return reprlib.repr(value)


def _receive_result(connection: Connection, seconds: float) -> Any:
    if not connection.poll(seconds):
        raise HangError(f"no response in at least {seconds:g} s")
    try:
        result, error = connection.recv()
    except (EOFError, ConnectionError):
        raise ProcessExitedError("the process exited before it responded") from None
    if error:
        raise error
    return result


class Agent:
    """A client of one container's agent. Creating it waits for the agent to start."""

    def __init__(self, directory: Path, role: str) -> None:
        self.role = role
        self.address = socket_path(directory, role)
        self.await_start()

    def await_start(self) -> None:
        """Wait until the agent is listening. Raise HangError if it does not start."""
        if not wait_until(self._is_listening, 2 * HANG_SECONDS):
            raise HangError(f"the {self.role} container did not come up")

    def _is_listening(self) -> bool:
        """Try to connect, since the socket of a container that was killed still exists."""
        with contextlib.suppress(OSError), multiprocessing.connection.Client(self.address):
            return True
        return False

    def call(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """Run a short function in the agent itself, and return or raise what it does."""
        with multiprocessing.connection.Client(self.address) as connection:
            connection.send((function, arguments, keywords))
            result: T = _receive_result(connection, HANG_SECONDS)
            return result

    def spawn(self) -> "Process":
        """Fork a new worker in the agent's container."""
        connection = multiprocessing.connection.Client(self.address)
        connection.send(None)
        return Process(self, connection)


class Process:
    """A worker process that runs the functions sent to it, one at a time.

    Leaving a `with` block kills it.

    Attributes:
        exit_code: Negative for a signal, and None until the worker has been reaped.
        stacks: Once it has been reaped, its stacks when it crashed or when they were requested.
        on_call: Called with the text of each call that is sent to it.
        on_stall: Called when a response has taken STALL_SECONDS.
    """

    def __init__(self, agent: Agent, connection: Connection) -> None:
        self.agent = agent
        self._connection = connection
        self.exit_code: int | None = None
        self.stacks = ""
        self.on_call: Callable[[str], None] = lambda _: None
        self.on_stall: Callable[[], None] = lambda: None
        self.pid: int = self.result()

    def start(
        self, function: Callable[P, object], *arguments: P.args, **keywords: P.kwargs
    ) -> None:
        """Start a call without waiting for it. Collect the response with `result`."""
        shown = [*map(_brief, arguments)]
        shown += [f"{name}={_brief(value)}" for name, value in keywords.items()]
        self.on_call(f"{getattr(function, '__name__', function)}({', '.join(shown)})")
        try:
            self._connection.send((function, arguments, keywords))
        except ConnectionError:
            raise ProcessExitedError("the process has exited") from None

    def is_done(self) -> bool:
        """Return whether the call has finished or the worker has exited."""
        return self._connection.poll()

    def result(self, seconds: float = HANG_SECONDS) -> Any:
        """Wait for the call that was started, and return or raise what it did.

        Raises:
            HangError: There was no response within `seconds`.
            ProcessExitedError: The worker exited first.
        """
        if seconds > STALL_SECONDS and not self._connection.poll(STALL_SECONDS):
            self.on_stall()
        return _receive_result(self._connection, seconds)

    def unread_error(self) -> Exception | None:
        """Return the error of a call that has failed, and whose result nobody has collected."""
        try:
            if self.exit_code is None and self.is_done():
                self.result()
        except Exception as error:
            return None if isinstance(error, ProcessExitedError) else error
        return None

    def call(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """Run a function in the worker, and wait for it as `result` does."""
        self.start(function, *arguments, **keywords)
        result: T = self.result()
        return result

    def signal(self, number: int) -> float:
        """Send the worker a signal. Return the monotonic time just before it was sent."""
        return self.agent.call(_signal, self.pid, number)

    def mark_exited(self, exit_code: int) -> None:
        """Note that the worker died with its container, so that no agent is left to reap it."""
        self._connection.close()
        self.exit_code = exit_code

    def end(self) -> int:
        """Let the worker exit, or kill it after 10 s. Return its code, negative for a signal."""
        if self.exit_code is None:
            self._connection.close()
            self.exit_code, self.stacks = self.agent.call(_reap, self.pid)
        return self.exit_code

    def kill(self) -> int:
        """Kill the worker unless it has been reaped, and return its exit code."""
        if self.exit_code is None:
            self.signal(signal.SIGKILL)
        return self.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


def _signal(pid: int, number: int) -> float:
    before = time.monotonic()
    os.kill(pid, number)
    return before


def _reap(pid: int) -> tuple[int, str]:
    if not wait_until(lambda: os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT), 10):
        os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), stacks.take(pid)
