"""`shmharness doctor`."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from shmharness.cli.common import options
from shmharness.util.sizes import parse_size

if TYPE_CHECKING:
    from shmharness.diagnose.findings import Confidence

_ENGINE_TIMEOUT_SECONDS = 10
_POD = re.compile(r"([a-z0-9-]+/)?[a-z0-9][a-z0-9.-]*")


@click.command()
@click.option(
    "--container",
    "names",
    metavar="NAME",
    multiple=True,
    help="Inspect this container from the host, even if it has exited. May be given twice. "
    "With --pod, it is a container of that pod.",
)
@click.option(
    "--pod",
    metavar="[NAMESPACE/]NAME",
    help="Inspect this pod through the Kubernetes API, even if it has crashed.",
)
@options.context
@click.argument("other", metavar="[OTHER]", required=False)
@click.option(
    "--need",
    metavar="SIZE",
    type=parse_size,
    help="Check that this much shared memory is available, as in 2g.",
)
@click.option(
    "--script",
    is_flag=True,
    help="Print doctor as a Python 3.8+ script, to pipe into `docker exec -i NAME python3 -`.",
)
@options.platform
@options.fail_on("likely")
@options.as_json
def doctor(
    *,
    names: tuple[str, ...],
    other: str | None,
    pod: str | None,
    context: str | None,
    need: int | None,
    script: bool,
    platform: str | None,
    fail_on: Confidence,
    as_json: bool,
) -> int:
    """Diagnose shared memory here, in a container or in a pod.

    With two containers, as in --container NAME OTHER, it says whether they can share memory.
    """
    if other is not None and not names:
        raise click.UsageError(f"to look at a container, write --container {other}")
    names += () if other is None else (other,)
    if len(names) > 2 or "" in names:
        raise click.UsageError("--container takes the name of one container, or of two")
    if pod is not None and (names[1:] or not _POD.fullmatch(pod)):
        raise click.UsageError("--pod takes NAME or NAMESPACE/NAME, and at most one --container")
    if context and not pod:
        raise click.UsageError("--context needs --pod")
    if script:
        from shmharness.diagnose.doctor.standalone import build_script

        source = click.get_current_context().get_parameter_source("fail_on")
        if (
            names
            or pod
            or need is not None
            or platform
            or as_json
            or source is not ParameterSource.DEFAULT
        ):
            raise click.UsageError(
                "give --need, --platform, --fail-on and --json to the script, after `python3 -`"
            )
        click.echo(build_script(), nl=False)
        return 0
    if pod:
        from shmharness.diagnose.cluster import Cluster
        from shmharness.diagnose.doctor.from_pod import PodInspection

        namespace, _, name = pod.rpartition("/")
        inspection = PodInspection(Cluster(context, namespace), name, names[0] if names else None)
        return inspection.diagnose(need, platform).report(fail_on, as_json=as_json)
    if not names:
        from shmharness.diagnose.doctor.local import diagnose_local

        return diagnose_local(need, platform).report(fail_on, as_json=as_json)

    from shmharness.diagnose.doctor import from_host, pairs
    from shmharness.host.engines.docker import daemon

    with daemon.connect_to_existing(_ENGINE_TIMEOUT_SECONDS) as client:
        containers = [from_host.inspect_container(client, name, need, platform) for name in names]
    if len(containers) == 2:
        diagnosis = pairs.diagnose_pair(*containers)
    else:
        diagnosis = containers[0].diagnosis()
    return diagnosis.report(fail_on, as_json=as_json)
