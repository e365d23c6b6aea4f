"""The services of existing Compose files, as far as they bear on sharing a GPU."""

import difflib
import functools
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dotenv.parser import parse_stream

from gpu_share._compose import yaml_text
from gpu_share._errors import SettingsError
from gpu_share._sizes import MIB
from gpu_share._text import read_text

LARGEST_FILE = MIB
_USUAL_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
# Compose reads the first of these that exists.
_OVERRIDES = (
    "compose.override.yml",
    "compose.override.yaml",
    "docker-compose.override.yml",
    "docker-compose.override.yaml",
)
_SERVICE_NAME = re.compile(r"[A-Za-z0-9._-]{1,255}")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?(?:-([^}]*)|\?[^}]*))?\})")
_LONGEST_EXTENDS = 20

_Services = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Service:
    """`gpus` are the indices or UUIDs that its own reservation names; None stands for all."""

    name: str
    replicas: str = "1"
    reserves_gpus: bool = False
    gpus: tuple[str, ...] | None = None


def find(folder: Path) -> list[Path]:
    """The file that Compose would pick in a folder, if there is one."""
    return [folder / name for name in _USUAL_NAMES if (folder / name).is_file()][:1]


def listed(values: Mapping[str, str]) -> list[Path]:
    """The files in COMPOSE_FILE, which Compose takes instead."""
    names = values.get("COMPOSE_FILE", "").split(values.get("COMPOSE_PATH_SEPARATOR") or os.pathsep)
    return [Path(name) for name in names if name]


def why_unread(output: Path, values: Mapping[str, str]) -> str | None:
    """Why `docker compose up` would not read an override that has one of the usual names, or another by it."""
    if output.name not in _OVERRIDES:
        return None
    if files := listed(values):
        if os.path.realpath(output) in map(os.path.realpath, files):
            return None
        return f"Compose will not read {output}, so no cap will hold, until you add it to COMPOSE_FILE"
    names = [name for name in _OVERRIDES if name == output.name or (output.parent / name).is_file()]
    if len(names) == 1:
        return None
    return (
        f"Compose reads only one override by itself, {names[0]}, and not {' or '.join(names[1:])}; "
        "name all the files with -f or in COMPOSE_FILE"
    )


def variables(env_file: Path | None, environ: Mapping[str, str]) -> dict[str, str]:
    """What Compose puts in place of `${NAME}`. Used to count replicas and GPUs, and never written."""
    text = read_text(env_file, limit=MIB, what="the settings file") if env_file else ""
    bindings = parse_stream(io.StringIO(text))
    return {each.key: each.value for each in bindings if each.key and each.value} | dict(environ)


def with_included(files: Sequence[Path], values: Mapping[str, str]) -> tuple[list[Path], list[str]]:
    """The files, each after those that it includes; and what is included that is no local file."""
    found, missing, seen = [], [], set()

    def visit(file: Path, depth: int) -> None:
        if os.path.realpath(file) in seen or depth > _LONGEST_EXTENDS:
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
    for document in _documents(file):
        for entry in _items(_at(document, "include")):
            path = _at(entry, "path") or entry
            yield from filter(None, (_text(each, values) for each in _items(path) or [path]))


def services(files: Sequence[Path], names: Sequence[str], values: Mapping[str, str]) -> list[Service]:
    """The named services, or else all, of `files`. Without files, names are taken on trust."""
    read = functools.cache(_read)
    found: dict[str, Service] = {}
    for file in files:
        for name in read(file):
            for body in _with_ancestors(file, name, read, values):
                found[name] = _amended(found.get(name, Service(name)), body, values)
    for name in names:
        _check_name(name, "the command line")
        if files and name not in found:
            raise SettingsError(_unknown(name, files, list(found)))
    if not (names or found):
        where = f"{files[0]} has no services" if files else "there is no Compose file in this folder"
        raise SettingsError(f"{where}; give one with --file, or name the services")
    return [found.get(name, Service(name)) for name in dict.fromkeys(names or found)]


def _documents(file: Path) -> list[object]:
    return yaml_text.load(read_text(file, limit=LARGEST_FILE, what="the Compose file"), str(file))


def _read(file: Path) -> _Services:
    found: _Services = {}
    for document in filter(None, _documents(file)):
        section = (document.get("services") or {}) if isinstance(document, dict) else None
        if not isinstance(section, dict) or not all(isinstance(b or {}, dict) for b in section.values()):
            raise SettingsError(f"{file} is not a Compose file; it needs `services:` with a mapping for each")
        for name, body in section.items():
            _check_name(name, str(file))
            found[name] = found.get(name, {}) | (body or {})
    return found


def _with_ancestors(
    file: Path, name: str, read: Callable[[Path], _Services], values: Mapping[str, str]
) -> list[dict[str, Any]]:
    """A service's body, after those that it `extends`."""
    bodies = [read(file)[name]]
    while extends := bodies[0].get("extends"):
        if other := _text(_at(extends, "file"), values):
            file = file.parent / other
        parent = _text(_at(extends, "service") or extends, values)
        if parent not in read(file) or len(bodies) > _LONGEST_EXTENDS:
            raise SettingsError(
                f"{name} extends {parent[:80]!r}, which is not in {file} or leads in a circle; correct `extends`"
            )
        bodies.insert(0, read(file)[parent])
    return bodies


def _amended(service: Service, body: dict[str, Any], values: Mapping[str, str]) -> Service:
    if replicas := _text(_at(body, "deploy", "replicas") or body.get("scale"), values):
        service = replace(service, replicas=replicas)
    if requests := list(_gpu_requests(body)):
        chosen = [_chosen_gpus(request, values) for request in requests]
        if service.reserves_gpus:  # Compose appends one file's requests to another's
            chosen.insert(0, service.gpus)
        gpus = None if None in chosen else tuple(dict.fromkeys(gpu for some in chosen for gpu in some or ()))
        service = replace(service, reserves_gpus=True, gpus=gpus)
    return service


def _gpu_requests(body: dict[str, Any]) -> Iterator[object]:
    for request in _items(_at(body, "deploy", "resources", "reservations", "devices")):
        if _at(request, "driver") == "nvidia" or "gpu" in _items(_at(request, "capabilities")):
            yield request
    yield from [{}] if body.get("gpus") == "all" else _items(body.get("gpus"))
    if body.get("runtime") == "nvidia":
        yield {"device_ids": _visible_devices(body.get("environment"))}


def _visible_devices(environment: object) -> list[str]:
    """The GPUs that the older `runtime: nvidia` is told to pass in."""
    pairs = (item.partition("=") for item in _items(environment) if isinstance(item, str))
    name = "NVIDIA_VISIBLE_DEVICES"
    value = _at(environment, name) or {key: value for key, _, value in pairs}.get(name)
    return [value] if isinstance(value, str) else []


def _chosen_gpus(request: object, values: Mapping[str, str]) -> tuple[str, ...] | None:
    texts = (_text(each, values) for each in _items(_at(request, "device_ids")))
    named = tuple(gpu.strip() for text in texts for gpu in text.split(",") if gpu.strip())
    if named:
        return None if "all" in named else named
    count = _text(_at(request, "count"), values)
    return tuple(map(str, range(int(count)))) if re.fullmatch("[0-9]{1,2}", count) else None


def _at(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def _text(value: object, values: Mapping[str, str]) -> str:
    """A short scalar with its variables put in. One that is unset and has no default stays as written."""
    if not isinstance(value, str) or "\0" in value:
        return ""
    return _VARIABLE.sub(lambda m: values.get(m[1] or m[2]) or m[3] or m[0], value[:4096])


def _check_name(name: object, source: str) -> None:
    if not isinstance(name, str) or not _SERVICE_NAME.fullmatch(name):
        raise SettingsError(
            f"{str(name)[:80]!r} in {source} is not a service's name; use letters, digits, '.', '_' and '-'"
        )


def _unknown(name: str, files: Sequence[Path], known: list[str]) -> str:
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)
    cure = f"did you mean {nearest[0]}?" if nearest else "add it there"
    return f"there is no service {name} in {', '.join(map(str, files))}; {cure}"
