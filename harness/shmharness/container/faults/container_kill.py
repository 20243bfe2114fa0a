"""The fault `container-kill`."""

import signal

from shmharness.container.control.round import Round
from shmharness.container.faults.base import Fault, Requirement
from shmharness.model.engine_requests import Request, submit

_PAIR = Requirement("two containers: set share", lambda cell: cell.conditions.share)


def kill(round_: Round) -> None:
    """Kill the connector's container, and start it again at the end of the round."""
    context = round_.context
    agent = context.connecting
    victims = [name for name, process in round_.processes.items() if process.agent is agent]
    reply = submit(context.directory, Request("kill", agent.role))
    detail = f"a kill of the {victims[0]}'s container"
    round_.record_fault(detail, fired=reply.done, at=reply.at, kills=victims if reply.done else [])
    if not reply.done:
        return
    for name in victims:
        round_.processes[name].mark_exited(-signal.SIGKILL)

    def restart() -> None:
        submit(context.directory, Request("start", agent.role))
        agent.await_start()

    round_.cleanup.callback(restart)


FAULTS = [Fault("container-kill", rounds=2, inject=kill, requires=_PAIR, uses_engine=True)]
