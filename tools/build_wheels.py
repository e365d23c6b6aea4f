# /// script
# requires-python = ">=3.10"
# dependencies = ["auditwheel>=6.8", "build>=1", "setuptools>=70.1", "ziglang==0.17.1"]
# ///
"""Build the source distribution and, from it, manylinux wheels that hold the guard.

    uv run tools/build_wheels.py        or: pipx run tools/build_wheels.py

It needs Linux on either processor, and neither Docker nor a compiler.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from build import ProjectBuilder
from pyproject_hooks import quiet_subprocess_runner

ROOT = Path(__file__).resolve().parents[1]
PLATFORMS = ("manylinux_2_17_x86_64", "manylinux_2_17_aarch64")


def build(source: Path, kind: str, folder: Path, *options: str) -> Path:
    builder = ProjectBuilder(source, runner=quiet_subprocess_runner)
    try:
        return Path(builder.build(kind, folder, {"--build-option": options} if options else None))
    except Exception as error:
        output = getattr(getattr(error, "exception", None), "output", b"").decode(errors="replace")
        sys.exit(f"{output}The {kind} was not built: {error}")


def build_wheel(sdist: Path, platform: str, folder: Path) -> Path:
    """Each wheel has a fresh tree, so that none gets another processor's libraries. Only one that passes is kept."""
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["tar", "xf", sdist, "--strip-components=1", "-C", scratch], check=True)
        wheel = build(Path(scratch), "wheel", Path(scratch, "dist"), f"--plat-name={platform}")
        show = [sys.executable, "-m", "auditwheel", "show", "--json", str(wheel)]
        verdict = subprocess.run(show, stdout=subprocess.PIPE, text=True, check=True).stdout
        if json.loads(verdict)["overall_tag"] != platform:
            sys.exit(f"auditwheel does not take {wheel.name} for {platform}: {verdict}")
        return Path(shutil.move(wheel, folder / wheel.name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "dist", help="where they go (dist)")
    folder = parser.parse_args().folder
    print(sdist := build(ROOT, "sdist", folder))
    for platform in PLATFORMS:
        print(build_wheel(sdist, platform, folder))


if __name__ == "__main__":
    main()
