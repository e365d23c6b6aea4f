"""Which files make up a Compose project, and whether Compose will read ours."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from gpu_share._compose.document import at, documents, items, scalar
from gpu_share._settings import env_file

_USUAL_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
# Compose reads the first of these that exists.
_OVERRIDES = (
    "compose.override.yml",
    "compose.override.yaml",
    "docker-compose.override.yml",
    "docker-compose.override.yaml",
)
_DEEPEST_INCLUDE = 20


def find() -> list[Path]:
    """The file that Compose would pick, in the current folder or else the nearest above it, if there is one."""
    try:
        above = Path.cwd().parents
    except OSError:  # the current folder has been removed
        return []
    return next(filter(None, (_first(folder, _USUAL_NAMES) for folder in (Path(), *above))), [])


def usual_override(folder: Path) -> list[Path]:
    """The override that Compose would add to it, if there is one."""
    return _first(folder, _OVERRIDES)


def _first(folder: Path, names: Sequence[str]) -> list[Path]:
    return [folder / name for name in names if os.path.isfile(folder / name)][:1]


def listed(values: Mapping[str, str]) -> list[Path]:
    """The files in COMPOSE_FILE, which Compose takes instead."""
    names = values.get("COMPOSE_FILE", "").split(values.get("COMPOSE_PATH_SEPARATOR") or os.pathsep)
    return [Path(name) for name in names if name]


def why_unread(output: Path, project: Sequence[Path], values: Mapping[str, str]) -> str | None:
    """Why `docker compose up` would not read an override that has one of the usual names, or another by it."""
    if output.name not in _OVERRIDES:
        return None
    if files := listed(values):
        if os.path.realpath(output) in map(os.path.realpath, files):
            return None
        return f"Compose will not read {output}, so no cap will hold, until you add it to COMPOSE_FILE"
    if project and os.path.realpath(project[0]) not in map(
        os.path.realpath, _first(output.parent, _USUAL_NAMES)
    ):
        return f"Compose will not add {output} to {project[0]} by itself, so no cap holds until you name both with -f"
    names = [name for name in _OVERRIDES if name == output.name or (output.parent / name).is_file()]
    if len(names) == 1:
        return None
    return (
        f"Compose reads only one override by itself, {names[0]}, and not {' or '.join(names[1:])}; "
        "name all the files with -f or in COMPOSE_FILE"
    )


def usual_env_files(given: Sequence[Path], environ: Mapping[str, str]) -> list[Path]:
    """The `.env` files that Compose reads: the current folder's unless given files, then the project's."""
    here = [] if given else _first(Path(), [".env"])
    project = given or listed(variables(here, environ)) or find()
    beside = _first(project[0].parent, [".env"]) if project else []
    return here + [file for file in beside if not any(map(file.samefile, here))]


def has_settings(file: Path) -> bool:
    """Whether a `.env` file is for us too, and not for Compose alone."""
    return any(env_file.read(str(file), os.environ))


def variables(env_files: Sequence[Path], environ: Mapping[str, str]) -> dict[str, str]:
    """What Compose puts in place of `${NAME}`; the first file outranks the next. Never written."""
    values = dict(environ)
    for file in env_files:
        values = env_file.variables(str(file), values) | values
    return values


def with_included(files: Sequence[Path], values: Mapping[str, str]) -> tuple[list[Path], list[str]]:
    """The files, each after those that it includes; and what is included that is no local file."""
    found, missing, seen = [], [], set()

    def visit(file: Path, depth: int) -> None:
        if os.path.realpath(file) in seen or depth > _DEEPEST_INCLUDE:
            return
        seen.add(os.path.realpath(file))
        for name in _includes(file, values):
            if os.path.isfile(file.parent / name):
                visit(file.parent / name, depth + 1)
            else:
                missing.append(f"a URL in {file}" if "@" in name else name)
        found.append(file)

    for file in files:
        visit(file, 0)
    return found, missing


def _includes(file: Path, values: Mapping[str, str]) -> Iterator[str]:
    if not file.is_file():  # a pipe can be read only once
        return
    for document in documents(file):
        for entry in items(at(document, "include")):
            path = at(entry, "path") or entry
            yield from filter(None, (scalar(each, values) for each in items(path) or [path]))
