"""Expands a matrix file into cells, and selects among them.

A file is a list of groups. A group has fixed keys and axes, and gives one cell for each combination
of its axes' values that it does not exclude. For bad input, every function here raises
CannotRunError.
"""

import collections
import dataclasses
import difflib
import fnmatch
import io
import itertools
import json
import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shmharness.container.faults.registry import FAULTS
from shmharness.host.engines.docker.flags import merge_options
from shmharness.host.matrix.constraints import find_conflict
from shmharness.host.matrix.schema import (
    FORMAT,
    Group,
    MatrixFile,
    Settings,
    check,
    check_transports,
    parse_pages,
)
from shmharness.model import adapters
from shmharness.model.cell import Cell, Conditions
from shmharness.util import limits
from shmharness.util.errors import CannotRunError
from shmharness.util.sizes import amount, format_size
from shmharness.util.text import as_text, pasting_mistake

MAX_CELLS = 10_000
_MAX_BYTES, _MAX_EXPANDED_BYTES = 2 << 20, 32 << 20
# The parser's time and memory grow with the square of a dotted key's length.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?:\.{_KEY_PART}){{{limits.MAX_LEVELS}}}")
_BUNDLED = Path(__file__).with_name("bundled")


def load(name_or_file: str, added: dict[str, Any] | None = None) -> list[Cell]:
    """Return the cells of a bundled matrix or a file.

    `added` has keys for every group, which override the group's own.
    """
    bundled = {path.stem: path for path in sorted(_BUNDLED.glob("*.toml"))}
    path = bundled.get(name_or_file, Path(name_or_file))
    try:
        text = io.TextIOWrapper(io.BytesIO(limits.read_bytes(path, _MAX_BYTES)), "utf-8-sig").read()
    except (FileNotFoundError, IsADirectoryError):
        names = ", ".join(bundled)
        raise CannotRunError(f"{path} is neither a file nor a bundled matrix ({names})") from None
    except UnicodeDecodeError as error:
        raise CannotRunError(f"{path} is not UTF-8, as TOML has to be: {error}") from None
    return parse(text, path.name, added)


def parse(text: str, source: str, added: dict[str, Any] | None = None) -> list[Cell]:
    """Like `load`, for the text of a file. `source` names it in error messages."""
    if _DEEP_KEY.search(text):
        raise limits.too_deep(source)
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise limits.too_deep(source) from None
    except ValueError as error:  # also for a number with thousands of digits
        why = _describe_syntax(text, error)
        raise CannotRunError(f"{source} is not valid TOML: {why}") from None
    limits.check_nesting(document, source)
    if document.get("format") != FORMAT:
        found = f"format = {document['format']!r}" if "format" in document else "no such line"
        raise CannotRunError(
            f"{source}: this release reads files with format = {FORMAT}; this has {found}"
        )
    return expand_groups(
        check(MatrixFile, document, source).group, source, added or {}, in_file=True
    )


def _describe_syntax(text: str, error: ValueError) -> str:
    if not (position := re.search(r"at line (\d+)", str(error))):
        return str(error)
    line = text.split("\n")[int(position[1]) - 1].rstrip("\r")[:200]
    if mistake := pasting_mistake(line):
        return f"on line {position[1]}, {mistake}"
    is_bare = re.search(r"""=[\s\[]*[\d.]*[A-Za-z][^"']*$""", line)
    hint = '\nWords and sizes go in quotes, as in "64m".' if is_bare else ""
    if "environment" in text:  # the line may hold a variable's value
        return f"{error}{hint}"
    return f"{error}\n  {as_text(line.strip())}{hint}"


def expand_groups(
    tables: list[dict[str, Any]], source: str, added: dict[str, Any], *, in_file: bool = False
) -> list[Cell]:
    """Return the cells of these groups. With `in_file`, error messages also name the group."""
    cells: list[Cell] = []
    cells_left, size = MAX_CELLS, 0
    for number, table in enumerate((merge_options(each, added) for each in tables), start=1):
        where = f"{source}, group {table.get('name', number)!r}" if in_file else source
        group = check(Group, table, where)
        if (cells_left := cells_left - group.cell_count) < 0:
            raise CannotRunError(f"{where}: a matrix may have at most {MAX_CELLS} cells")
        for cell in _expand(group, table, where):
            if (size := size + len(repr(cell))) > _MAX_EXPANDED_BYTES:
                limit = amount(_MAX_EXPANDED_BYTES)
                raise CannotRunError(f"{where}: a matrix's cells may take at most {limit} in all")
            cells.append(cell)
    for name, count in collections.Counter(cell.id for cell in cells).items():
        if count > 1:
            raise CannotRunError(f"{source}: {count} cells are called {name!r}")
    expects_error = any(cell.expect_error for cell in cells)
    if expects_error and not any(cell.fault == "kill-worker" for cell in cells):
        raise CannotRunError(f"{source}: an expected error needs the fault kill-worker")
    return cells


def _expand(group: Group, table: dict[str, Any], where: str) -> Iterator[Cell]:
    fixed = {key: value for key, value in table.items() if key in Settings.model_fields}
    for key in fixed.keys() & group.axes.keys():
        raise CannotRunError(f"{where}: {key} is both fixed and an axis")
    exclusions = [
        check(Settings, exclusion, f"{where}, exclude").model_dump(exclude_unset=True)
        for exclusion in group.exclude
    ]
    unused, kept = list(exclusions), 0
    for choice in itertools.product(*map(enumerate, group.axes.values())):
        chosen = {key: value for key, (_, value) in zip(group.axes, choice, strict=True)}
        settings = check(Settings, fixed | chosen, where)
        values = settings.model_dump().items()
        matching = [rule for rule in exclusions if rule.items() <= values]
        unused = [rule for rule in unused if rule not in matching]
        if not matching:
            labels = (_label(key, *pick) for key, pick in zip(group.axes, choice, strict=True))
            kept += 1
            yield _make_cell("-".join([group.name, *labels]), settings, where)
    if unused:
        shown = {key: "..." if key == "docker" else value for key, value in unused[0].items()}
        raise CannotRunError(f"{where}: the exclusion {shown} matches no cell")
    if not kept:
        raise CannotRunError(f"{where}: every cell is excluded")


def _label(key: str, index: int, value: object) -> str:
    if isinstance(value, bool):
        return key if value else f"no_{key}"
    if isinstance(value, dict | list):
        return f"{key}{index + 1}"
    if key == "adapter":
        value = os.path.basename(str(value)).removesuffix(".py")
    if size := parse_pages(value):
        return format_size(size)
    return re.sub(r"[^A-Za-z0-9.+-]+", "_", str(value)).strip("_")


def _make_cell(name: str, settings: Settings, where: str) -> Cell:
    check_transports(settings, where)
    values = settings.model_dump()
    for key, value in values.items():
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise CannotRunError(f"{where}: Docker takes only UTF-8, and {key} is not") from None
    values["share"] = None if settings.share == "none" else settings.share
    conditions = Conditions(**{f.name: values[f.name] for f in dataclasses.fields(Conditions)})
    if conditions.shares_ipc and "ipc" not in settings.model_fields_set:
        conditions = dataclasses.replace(conditions, ipc="shareable")
    expect = settings.expect or (None if settings.transport == "auto" else settings.transport)
    if settings.command or settings.peer or settings.image:
        expect = "none"
    elif settings.adapter != adapters.OURS:
        expect = expect or adapters.ANY_TRANSPORT
    if not expect:
        raise CannotRunError(
            f'{where}: cell {name!r} has to name its transport, as in expect = "shm-memfd"'
        )
    is_group = settings.workload != "pipe"
    needs_tcp = settings.transport == "tcp" or is_group
    over_tcp = conditions.share != "folder" if conditions.share else needs_tcp
    if settings.adapter != adapters.OURS and not needs_tcp:
        over_tcp = False  # all of a cell's containers see its directory
    fault = None if settings.fault == "none" else settings.fault
    values |= {
        "id": name,
        "conditions": conditions,
        "expect": expect,
        "address": settings.address or ("tcp" if over_tcp else "unix"),
        "fault": fault,
        "rounds": settings.rounds or _default_rounds(fault, is_group=is_group),
    }
    cell = Cell(**{field.name: values[field.name] for field in dataclasses.fields(Cell)})
    if conflict := find_conflict(cell):
        raise CannotRunError(f"{where}: cell {name!r}: {conflict}")
    return cell


def _default_rounds(fault: str | None, *, is_group: bool) -> int:
    if is_group:  # enough for each ring size, message size and rank to kill
        return min(FAULTS[fault].rounds, 6) if fault else 6
    return FAULTS[fault].rounds if fault else 1


def revalidate(cell: Cell, name: str, where: str) -> Cell:
    """Validate a cell from a results file, which is untrusted, by the rules of a matrix file."""
    fields = dataclasses.asdict(cell)
    fields |= fields.pop("conditions")
    table = {key: value for key, value in fields.items() if value is not None and key != "id"}
    return _make_cell(name, check(Settings, table, where), where)


def select(cells: list[Cell], patterns: tuple[str, ...], shard: tuple[int, int]) -> list[Cell]:
    """Return the cells that match any pattern, or all if there is none, for shard I of N.

    A shard takes every Nth cell, starting with the Ith. Each pattern has to match a cell.
    """
    ids = [cell.id for cell in cells]
    wanted = set(ids).intersection(patterns or ids)
    for pattern in [pattern for pattern in patterns if pattern not in wanted]:
        is_glob = re.search(r"[*?[]", pattern)
        if not (matches := fnmatch.filter(ids, pattern if is_glob else f"*{pattern}*")):
            raise no_such_cell(pattern, ids)
        wanted.update(matches)
    index, count = shard
    return [cell for cell in cells if cell.id in wanted][index - 1 :: count]


def override_suites(cells: list[Cell], tests: str | None, examples: int | None) -> list[Cell]:
    """Apply `-k` and `--examples`, where given. With `tests`, cells with no suite are left out."""
    if (tests or examples) and not any(cell.runs_suite for cell in cells):
        raise CannotRunError("-k and --examples are for suites, and no chosen cell runs one")

    def override(cell: Cell) -> Cell:
        count = examples or cell.examples
        timeout = cell.timeout * max(1, count / cell.examples)  # more examples take longer
        return dataclasses.replace(cell, tests=tests or cell.tests, examples=count, timeout=timeout)

    return [
        override(cell) if cell.runs_suite else cell
        for cell in cells
        if cell.runs_suite or not tests
    ]


def no_such_cell(given: str, ids: list[str]) -> CannotRunError:
    """Return the error for an unknown cell, which suggests the most similar id."""
    nearest = difflib.get_close_matches(given, ids, n=1, cutoff=0)
    hint = f"; the nearest is {nearest[0]!r}" if nearest else ""
    return CannotRunError(f"no cell matches {given!r}{hint}")
