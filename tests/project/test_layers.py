"""Imports point downwards only."""

import ast
from pathlib import Path

import gpu_share
import gpu_share_adapters

LAYERS = [
    {
        "_env",
        "_os",
        "_page",
        "_launchers",
        "_errors",
        "_process",
        "_sizes",
        "_text",
        "_log",
        "_import_hook",
        "_registry",
        "adapter",
    },
    {"gpu_share_adapters"},
    {"_settings", "_devices", "_host_memory"},
    {"_caps", "_ledger"},
    {"_runtime", "_job", "_api"},
    {"_batch", "_ray", "_compose", "_profiling", "_check"},
    {"_cli", "_pytest_plugin", "ray", "_startup", "__main__", "__init__"},
]
RANK = {name: rank for rank, layer in enumerate(LAYERS) for name in layer}


def imports(package):
    """(part of the project, imported module) for every import in a package."""
    root = Path(package.__file__).parent
    for path in root.rglob("*.py"):
        part = (
            path.relative_to(root).parts[0].removesuffix(".py") if package is gpu_share else package.__name__
        )
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((part, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from ((part, f"{node.module}.{alias.name}") for alias in node.names)


ALL = [*imports(gpu_share), *imports(gpu_share_adapters)]


def test_no_module_imports_from_a_higher_layer():
    pairs = {
        (part, name.removeprefix("gpu_share.").split(".")[0]) for part, name in ALL if "gpu_share" in name
    }
    assert ("_api", "_runtime") in pairs
    assert not [(part, other) for part, other in pairs if RANK.get(other, 0) > RANK[part]]


def test_pydantic_and_nvml_each_have_one_gateway():
    assert {part for part, name in ALL if name.startswith("pydantic")} == {"_settings"}
    assert {part for part, name in ALL if name.startswith("pynvml")} == {"_devices"}
