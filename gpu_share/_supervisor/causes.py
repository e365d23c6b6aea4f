"""Why a process has escaped its cap, and the cure, in words for the job's stderr."""

import contextlib
import os
import stat
from collections.abc import Sequence

from gpu_share import _membership, _process
from gpu_share._masking import mask
from gpu_share._os import proc
from gpu_share._page import folder
from gpu_share._page.members import Member
from gpu_share._supervisor.description import JobDescription


def name(pid: int) -> str:
    """A process as a message calls it."""
    command = proc.command(pid)
    program = mask(_process.program_name(command) or os.path.basename(command[0] if command else ""))
    return f"process {pid} ({program if program.isprintable() else ascii(program)})"


def of_escape(pid: int, job: JobDescription, slot: Member | None, excess: int) -> str:
    """Only a process with the guard has a `slot`. `excess` is the bytes by which it is past its cap."""
    if slot and 0 < excess <= slot.excused:
        return (
            "kernels that it loaded took more than expected, or the cap was lowered after the memory "
            "was taken. It gets no more until it is within the cap"
        )
    if slot:
        return (
            "it took memory by a way that the guard cannot refuse, such as Vulkan. Raise the cap, or have the "
            "program leave room"
        )
    if not job.expects_guard:
        return "the job has no guard; `gpu-share check` says why, and how to get one"
    if _has_other_files(pid):
        return (
            "it runs in a container that the guard did not reach. Install gpu-share in the image and put "
            "`gpu-share run` inside, or pass on LD_PRELOAD and bind its folder"
        )
    if folder.PRELOAD in proc.variable(pid, "LD_PRELOAD"):
        how = (
            "it is a setuid program" if _is_privileged(pid) else "it opened the driver by dlmopen or the like"
        )
        return (
            f"{how}, which the preloaded library cannot reach. Put `gpu-share run` directly before the program, "
            "and let it open the driver as libcuda.so.1"
        )
    if _membership.has_entered(pid, job.membership.page):
        return (
            "it has capped itself, and a library in it opened the driver by its full path. Start it with "
            "`gpu-share run`, which holds that too"
        )
    return (
        "LD_PRELOAD was dropped on the way to it, as sudo and statically linked launchers do. Have the "
        "launcher keep it, or put `gpu-share run` behind the launcher"
    )


def of_missing_override(program: str, overridden: Sequence[str]) -> str:
    """For a job whose only caps are overrides, given the keys of the programs that have one."""
    import difflib

    key = _process.override_key(program) or "PYTHON"
    closest = difflib.get_close_matches(key[:200], overridden, n=1, cutoff=0)[0]
    return (
        f"only overrides are set, and none is for {key}; the closest is for {closest}. Correct that name, or set "
        "GPU_SHARE_MEMORY_LIMIT for all other programs"
    )


def _has_other_files(pid: int) -> bool:
    try:
        return os.readlink(f"/proc/{pid}/ns/mnt") != os.readlink("/proc/self/ns/mnt")
    except OSError:
        return False


def _is_privileged(pid: int) -> bool:
    """The loader ignores LD_PRELOAD for a program that is setuid or setgid, or that has capabilities."""
    path = f"/proc/{pid}/exe"
    with contextlib.suppress(OSError):
        return bool(
            os.stat(path).st_mode & (stat.S_ISUID | stat.S_ISGID) or os.getxattr(path, "security.capability")
        )
    return False
