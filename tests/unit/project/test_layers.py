"""Imports point downwards only, and never in a circle. docs/architecture.md draws this order."""

import ast
import graphlib
import re
import sys
from pathlib import Path

import gpu_share
import gpu_share_adapters
from gpu_share_adapters import guard

LAYERS = [
    {"_env", "_errors", "_sizes", "_log", "_import_hook", "_registry", "_masking", "adapter"},
    {"_os", "_process", "_text", "_output", "_launchers", "_refusal"},
    {"_membership"},
    {"_page"},
    {"gpu_share_adapters"},
    {"_settings", "_devices"},
    {"_caps"},
    {"_ledger", "_host_memory", "_history"},
    {"_inprocess", "_mps"},
    {"_supervisor"},
    {"_job", "_blocking"},
    {"_api"},
    {"_batch", "_compose", "_control", "_profiling", "_check"},
    {"_ray"},
    {"_carried", "_cli", "_pytest_plugin", "_pyinstaller", "ray", "_startup", "__main__", "__init__"},
]
RANK = {name: rank for rank, layer in enumerate(LAYERS) for name in layer}
SOURCES = {
    ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for root in (Path(package.__file__).parent for package in (gpu_share, gpu_share_adapters))
    for path in root.rglob("*.py")
}


def imported(module):
    """The modules that a module imports, anywhere in it."""
    package = module if SOURCES[module].name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = ".".join(filter(None, [package if node.level else "", node.module]))
            yield from (name if (name := f"{base}.{each.name}") in SOURCES else base for each in node.names)


def part(module):
    top, _, rest = module.partition(".")
    return (rest.partition(".")[0] or "__init__") if top == "gpu_share" else top.replace("ray", "Ray")


IMPORTS = {module: set(imported(module)) for module in SOURCES}
PAIRS = {(part(module), part(name)) for module, names in IMPORTS.items() for name in names}


def test_a_part_imports_only_from_lower_layers():
    ours = {(one, other) for one, other in PAIRS if other in RANK and other not in (one, "__init__")}
    assert ("_api", "_job") in ours
    assert {(one, other) for one, other in ours if RANK[other] >= max(RANK[one], 1)} == {("__main__", "_cli")}


def test_no_modules_import_each_other_in_a_circle():
    """A package's own `__init__` is left out, as Python loads that before any of its modules."""
    graph = {
        module: {name for name in names if name in SOURCES and not f"{module}.".startswith(f"{name}.")}
        for module, names in IMPORTS.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_the_guards_files_include_downwards_and_never_in_a_circle():
    order, graph = ["platform", "core", "hooks", "preload", "view", "fallback"], {}
    for path in Path(guard.__file__).with_name("src").glob("*/*.[ch]"):
        unit = f"{path.parent.name}/{path.stem}"
        graph.setdefault(unit, set()).update(
            set(re.findall(r'#include "(.*)\.h"', path.read_text())) - {unit}
        )
    assert "core/caches" in graph["core/budget"]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)
    ranks = {unit: order.index(unit.partition("/")[0]) for unit in graph}
    assert not [(unit, other) for unit in graph for other in graph[unit] if ranks[other] > ranks[unit]]


def test_outside_libraries_have_their_gateways():
    assert {one for one, other in PAIRS if other.startswith("pydantic")} == {"_settings", "_profiling"}
    assert {other for one, other in PAIRS if one in ("_os", "_page")} <= {*sys.stdlib_module_names, *RANK}


def test_our_own_variables_are_named_in_one_place():
    naming = {module for module, path in SOURCES.items() if re.search(r"[\"']_GPU_SHARE_", path.read_text())}
    assert naming == {"gpu_share._env"}
