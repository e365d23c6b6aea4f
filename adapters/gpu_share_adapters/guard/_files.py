"""What a control page's folder needs for the loader to take the guard for the driver.

libcuda.so.1, libcuda.so    the guard
libgpu_share_behind.so      the real driver, under the name that the guard needs
libgpu_share_preload.so     the preloaded library
libnvidia-ml.so.1           the view of NVML, and libgpu_share_nvml_behind.so the real one, if it is beside the driver
libgpu_share_fallback.so    a link into the installed package, for machines that lack the page: src/preload/page.c
"""

import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

from gpu_share._os.files import Link
from gpu_share._page.folder import DRIVER, GUARD, PRELOAD, ROOT_MARK
from gpu_share._page.loader import FALLBACK

from . import _driver
from ._types import Unavailable

BUILT = os.path.dirname(os.path.abspath(__file__))  # setup.py leaves the libraries here, or a reason


class Files(NamedTuple):
    """Links, and the paths of the libraries, by their names in the folder."""

    links: dict[str, Link]
    libraries: dict[str, str]


def files(environ: Mapping[str, str]) -> Files:
    """The files for the driver that a process with `environ` would load. Raises Unavailable."""
    if sys.platform != "linux":
        raise Unavailable("the guard needs Linux and an NVIDIA driver", no_driver=sys.platform == "darwin")
    libraries = {GUARD: os.path.join(BUILT, "libgpu_share_guard.so"), PRELOAD: os.path.join(BUILT, PRELOAD)}
    built = all(map(os.path.exists, libraries.values()))
    search = environ.get("LD_LIBRARY_PATH", "").replace(";", ":").split(":")
    folders = [folder for folder in search if folder and ROOT_MARK not in folder]
    inherited = (os.path.join(folder, DRIVER) for folder in search if ROOT_MARK in folder)
    driver = _driver.find(folders, like=libraries[GUARD] if built else "/proc/self/exe") or next(
        map(os.readlink, filter(os.path.exists, inherited)), None
    )
    if driver is None:
        raise Unavailable(f"no NVIDIA driver ({_driver.NAME}) was found", no_driver=True)
    if not built:
        raise Unavailable(_not_built())
    links = {DRIVER: Link(driver), "libcuda.so": Link(GUARD)}
    fallback = f"{BUILT}{ROOT_MARK}fallback/{PRELOAD}"
    # These signs have a meaning in the loader's variables.
    if os.path.exists(fallback) and set(fallback).isdisjoint(":;$ \t\n"):
        links[FALLBACK] = Link(fallback)
    if os.path.exists(nvml := os.path.join(os.path.dirname(driver), _driver.NVML)):
        links["libgpu_share_nvml_behind.so"] = Link(os.path.realpath(nvml))
        libraries[_driver.NVML] = os.path.join(BUILT, "libgpu_share_view.so")
    return Files(links, libraries)


def _not_built() -> str:
    is_frozen = getattr(sys, "frozen", False)
    try:
        with open(os.path.join(BUILT, "not_built.txt"), encoding="utf-8") as file:
            reason = file.read().strip()
    except OSError:
        reason = f"its libraries are missing from {BUILT}"
        if is_frozen:
            return (
                f"this program was frozen without the guard; bundle gpu-share's libgpu_share_*.so in {BUILT}"
            )
    return (
        f"the guard was not built when gpu-share was installed ({reason}); "
        "install a C compiler, then run `pip install --no-cache-dir --force-reinstall .` in gpu-share's checkout"
        + (", and freeze this program again" if is_frozen else "")
    )
