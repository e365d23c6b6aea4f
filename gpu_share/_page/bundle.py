"""The copy of the in-process part that a page carries, so that any Python in the job gets the adapters.

The page's folder comes first on PYTHONPATH. Python runs its `sitecustomize`, which has `_carried/importer.py`
serve our modules from one file. No distribution's metadata is there, so `pip list` shows nothing of it.
"""

import functools
import importlib
import os

from gpu_share._page.folder import ROOT_MARK

# The name of each module's file, or how the names of several begin.
_CARRIED = {
    "gpu_share": (
        *("__init__", "_caps", "_env", "_errors", "_import_hook", "_launchers", "_log", "_masking"),
        *("_process", "_refusal", "_registry", "_sizes", "adapter"),
    ),
    "gpu_share/_carried": ("",),
    "gpu_share/_check": ("fillers", "probe"),
    "gpu_share/_devices": ("__init__", "allotment", "amd", "card", "cuda_driver", "nv", "visibility"),
    "gpu_share/_inprocess": ("",),
    "gpu_share/_os": ("__init__", "broken_pipe", "descriptors", "files", "proc"),
    "gpu_share/_page": ("",),
    "gpu_share/_profiling": ("__init__", "agent", "allocators", "reporter"),
    "gpu_share/_profiling/tensors": ("",),
    "gpu_share_adapters": ("",),
    "gpu_share_adapters/guard": ("__init__", "_driver", "_library", "_types"),
}


@functools.lru_cache(None)
def files() -> dict[str, bytes]:
    """What to put in the folder, by name. Nothing in a frozen program, which has no source."""
    import zlib

    try:
        sources = dict(source for package in _CARRIED for source in _sources(package))
        sitecustomize = sources.pop("gpu_share/_carried/sitecustomize.py")
        importer = sources.pop("gpu_share/_carried/importer.py")
    except (OSError, KeyError):
        return {}
    listed = b"\0".join(part for path, source in sorted(sources.items()) for part in (path.encode(), source))
    return {
        "sitecustomize.py": sitecustomize,
        "_job_gpu_share_importer.py": importer,
        "python_sources": b"%08x\0%s" % (zlib.crc32(listed), listed),
        # A file of this name keeps Python from making the folder, which the job's owner might not be able to remove.
        "__pycache__": b"",
    }


def python_path(folder: str, earlier: str) -> str:
    """PYTHONPATH with the page in `folder` first, and no other page."""
    return ":".join([folder, *(each for each in earlier.split(":") if earlier and ROOT_MARK not in each)])


def _sources(package: str) -> list[tuple[str, bytes]]:
    """A package whose `__init__` is not carried gets an empty one."""
    top, _, rest = package.partition("/")
    folder = os.path.join(importlib.import_module(top).__path__[0], rest)
    found = [(f"{package}/__init__.py", b"")]
    for name in os.listdir(folder):
        if name.endswith(".py") and name.startswith(_CARRIED[package]):
            with open(os.path.join(folder, name), "rb") as file:
                found.append((f"{package}/{name}", file.read()))
    return found
