"""The simulated NVML of older drivers."""

import os
import subprocess

from rig import build


def variables(machine, release: str) -> dict[str, str]:
    """Variables under which a process on `machine` finds the NVML of a release such as "535.54"."""
    library = build.libraries() / f"nvml-{release}" / "libnvidia-ml.so.1"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        parts, flag = build.LIBRARIES[build.NVML]
        sources = [path for part in parts for path in sorted((build.HERE / part).glob("*.c"))]
        major, minor = map(int, release.split("."))
        draft = library.with_name(f"draft-{os.getpid()}")  # another test run may be building it too
        options = [*build.FLAGS, flag, f"-DMAJOR={major}", f"-DMINOR={minor}"]
        subprocess.run(["cc", *options, "-o", draft, *sources, "-ldl"], check=True)
        draft.replace(library)
    return {"LD_LIBRARY_PATH": f"{library.parent}{os.pathsep}{machine.env()['LD_LIBRARY_PATH']}"}
