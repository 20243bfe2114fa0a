"""From an example to the shell commands that try it, by its language and by claims.toml."""

import dataclasses
import re
import shlex
import tomllib
from pathlib import Path

import yaml

from docs.examples import EXAMPLES, OUTPUT
from support import ROOT

_CLAIMS = tomllib.loads(Path(__file__).with_name("claims.toml").read_text())
_NEEDS_RANKS = re.compile(r"init_process_group|init_rpc")
_NEEDS_CLUSTER = re.compile(r"\b(kubectl|helm) |--engine[ =]kubernetes|--pod\b")


class UnclaimedError(Exception):
    pass


@dataclasses.dataclass
class Step:
    """A command. claims.toml describes the fields."""

    command: str
    status: int = 0
    prints: str = ""
    set_up: str = ""
    docker: bool = False
    long: bool = False
    run_by: str = ""


@dataclasses.dataclass
class Plan:
    steps: list[Step]
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    shown: str = ""  # a part of the steps' output
    whole_output: str | None = None

    @property
    def tier(self):
        """Which tests run it. No claim decides on the cluster, lest one reach the user's own."""
        if any(_NEEDS_CLUSTER.search(step.command) for step in self.steps if not step.run_by):
            return "cluster"
        return "long" if any(step.long for step in self.steps) else "quick"


def plan_for(example):
    if _is_run_by_the_image_tier(example):
        return Plan([])
    if example.language not in _BY_LANGUAGE:
        raise UnclaimedError(f"nothing runs the language {example.language!r}")
    plan = _BY_LANGUAGE[example.language](example)
    if not plan.steps:
        raise UnclaimedError("there is nothing to run in it")
    return plan


def examples_to_run(tier):
    """One that is unclaimed is among the quick ones, to fail there."""

    def tier_of(example):
        try:
            return plan_for(example).tier
        except UnclaimedError:
            return "quick"

    return [example for example in EXAMPLES if tier_of(example) == tier]


def _is_run_by_the_image_tier(example):
    """That tier takes a block from its page with `documented("words in it")`, and runs it."""
    files = [*ROOT.glob("tests/image/*.py"), ROOT / "tests/support/remote_engine.py"]
    sources = "".join(file.read_text() for file in files)
    asked = re.findall(r'\.documented\("(.+?)"\)', sources)
    is_its_page = example.page in ("docs/how-to/remote-engine.md", "docs/how-to/nightly.md")
    return is_its_page and any(words in example.text for words in asked)


def _claim(kind, text):
    for claim in _CLAIMS[kind]:
        if re.search(claim["match"], text):
            return {key: value for key, value in claim.items() if key != "match"}
    return None


def _step(line):
    command = re.sub(r"\s+# .*", "", line).strip()
    if (claim := _claim("command", command)) is None:
        raise UnclaimedError(f"no [[command]] in tests/docs/claims.toml matches {command!r}")
    if flags := claim.pop("append", ""):
        end = "'" if "sh -c '" in command else ""
        command = f"{command.removesuffix(end)} {flags}{end}"
    if change := claim.pop("replace", None):
        command = command.replace(*change)
    return Step(command, **claim)


def _lines(text):
    lines = text.replace("\\\n", " ").splitlines()
    return [line for line in lines if line.strip() and not line.lstrip().startswith("#")]


def _shell(example):
    return Plan([_step(line) for line in _lines(example.text)], shown=example.shown)


def _console(example):
    lines = example.text.replace("\\\n", " ").splitlines()
    steps = [_step(line[2:]) for line in lines if line.startswith("$ ")]
    shown = "\n".join("..." if line.startswith("$ ") else line for line in lines)
    return Plan(steps, shown=shown + example.shown)


def _dockerfile(example):
    steps = [_step(line.removeprefix("RUN ")) for line in _lines(example.text)]
    return Plan(steps, shown=example.shown)


def _python(example):
    claim = _claim("python", example.text) or {}
    # Not on torchrun's usual port, which an example may want for itself.
    launcher = "torchrun --master-port 29400 --nproc-per-node 2"
    command = f"{launcher if _NEEDS_RANKS.search(example.text) else 'python'} example.py"
    # In a network of its own, where every address is free.
    alone = shlex.quote(f"ip link set lo up && {command}")
    source = claim.get("above", "") + example.text + claim.get("below", "")
    return Plan(
        [Step(f"unshare -rn sh -c {alone}")],
        files={"example.py": source},
        whole_output=example.shown or claim.get("prints", ""),
    )


def _toml(example):
    tables = tomllib.loads(example.text)
    files = {"example.toml": example.text}
    if "group" in tables:
        step = Step("shmharness matrix example.toml", docker=True, long=True)
        return Plan([step], files, example.shown)
    # Signatures. In a copy of the harness that has them, each explains its examples.
    steps = []
    for signature in tables.values():
        if not isinstance(signature, dict) or "examples" not in signature:
            raise UnclaimedError("it is neither a matrix nor signatures")
        steps += [
            Step(
                f"echo {shlex.quote(line)} | python -m shmharness explain",
                status=1,
                prints=f"{signature['causes'][0]} ({signature.get('confidence', 'possible')})",
                set_up='cp -r "$HARNESS" . && '
                "cp example.toml shmharness/diagnose/explain/signatures",
            )
            for line in signature["examples"]
        ]
    return Plan(steps, files, example.shown)


def _yaml(example):
    document = next(yaml.safe_load_all(example.text))
    if isinstance(document, list):  # the steps of a GitHub job
        lines = [line for step in document for line in _lines(step.get("run", ""))]
        return Plan([_step(line) for line in lines], shown=example.shown)
    if not document.keys() & {"services", "kind"}:
        raise UnclaimedError("it is neither a job's steps, nor a Compose file, nor a manifest")
    name = "compose.yaml" if "services" in document else "manifest.yaml"
    step = Step(f"shmharness lint {name}", status=int(bool(example.shown)))
    return Plan([step], {name: example.text}, example.shown)


def _output(example):
    if (claim := _claim("output", example.text)) is None:
        raise UnclaimedError("no block above it, and no [[output]] in claims.toml, prints it")
    return Plan([Step(**claim)], shown=example.shown)


_BY_LANGUAGE = {
    "sh": _shell,
    "console": _console,
    "dockerfile": _dockerfile,
    "python": _python,
    "toml": _toml,
    "yaml": _yaml,
    OUTPUT: _output,
}
