"""YAML as Compose reads it, which is not quite as PyYAML does."""

import re
from typing import Any, ClassVar

import yaml

from gpu_share._errors import SettingsError

_MOST_KEYS = 10_000
_MERGE, _NULL, _STRING = (f"tag:yaml.org,2002:{name}" for name in ("merge", "null", "str"))


class _Loader(yaml.SafeLoader):
    """Every scalar but null stays text: a service may be called `no` or `010`."""

    yaml_implicit_resolvers: ClassVar[dict[str, list[Any]]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in (_MERGE, _NULL)]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > _MOST_KEYS:  # merges of merges grow exponentially
            problem = f"a mapping has more than {_MOST_KEYS:,} keys"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _untagged(loader: yaml.SafeLoader, node: Any) -> object:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    if isinstance(node, yaml.SequenceNode):
        return loader.construct_sequence(node, deep=True)
    return node.value


_Loader.add_constructor("!override", _untagged)
_Loader.add_constructor("!reset", lambda loader, node: None)
for _kind in ("int", "float", "bool", "timestamp", "binary"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _untagged)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)


def _text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    """Go's readers take some words for numbers that PyYAML does not, and Kubernetes takes `y` and `n` for booleans."""
    plain = re.fullmatch(r"(?![yYnN]$)[A-Za-z/][\w/=.-]*", text, re.ASCII)
    return dumper.represent_scalar(_STRING, text, style=None if plain else '"')


class _ComposeDumper(_Dumper):
    """Compose puts variables in place of `$NAME`."""


_Dumper.add_representer(str, _text)
_ComposeDumper.add_representer(str, lambda dumper, text: _text(dumper, text.replace("$", "$$")))


def load(text: str, name: str) -> list[object]:
    """A file's documents. Errors never quote the file, which may hold secrets."""
    try:
        return list(yaml.load_all(text, _Loader))
    except yaml.MarkedYAMLError as error:
        where = f"{name}, line {error.problem_mark.line + 1}" if error.problem_mark else name
        fault = f"{where}: {error.problem}"
    except (yaml.YAMLError, ValueError, OverflowError):
        fault = f"{name} holds characters that YAML does not allow"
    except RecursionError:
        fault = f"{name} is nested too deeply"
    raise SettingsError(f"{fault}; correct the Compose file (`docker compose config` checks it)")


def dump(document: object, *, for_compose: bool = True) -> str:
    """Text from which Compose, or else Kubernetes, reads exactly these values."""
    dumper = _ComposeDumper if for_compose else _Dumper
    return yaml.dump(document, Dumper=dumper, sort_keys=False, allow_unicode=True, width=1 << 20)
