"""A program frozen by the real PyInstaller, with no option that names gpu-share."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest

from gpu_share_adapters.guard import _build
from rig import build

PROGRAM = Path(__file__).with_name("frozen_program.py")
OUTSIDE = [folder for folder in sys.path if "site-packages" in folder or "/lib/python" in folder]
# One file is the harder form: its libraries are unpacked at the start, and gone at the end.
SPEC = """
a = Analysis([{program!r}], pathex=[{tests!r}], excludes=["pytest", "setuptools", "mypy", "numpy", "rich", "IPython"])
pyz = PYZ(a.pure)
EXE(pyz, a.scripts, a.binaries, a.datas, name="one-file")
COLLECT(EXE(pyz, a.scripts, exclude_binaries=True, name="ocr"), a.binaries, a.datas, name="folder")
"""


@pytest.fixture(scope="session")
def frozen(wheels):
    def freeze(folder):
        venv.create(folder / "venv", symlinks=True)
        python, [packages] = folder / "venv/bin/python", (folder / "venv/lib").glob("*/site-packages")
        (packages / "dependencies.pth").write_text("\n".join(OUTSIDE))
        install = ["install", "--quiet", "--no-deps", "--ignore-installed", wheels["x86_64"]]
        subprocess.run([python, "-m", "pip", *install], check=True, cwd=folder)
        (folder / "app.spec").write_text(SPEC.format(program=str(PROGRAM), tests=str(PROGRAM.parents[1])))
        subprocess.run([python, "-m", "PyInstaller", "--log-level=WARN", "app.spec"], check=True, cwd=folder)

    return build.cached("frozen", [wheels["x86_64"], PROGRAM, Path(__file__)], freeze) / "dist"


@pytest.fixture(params=["folder/ocr", "one-file"])
def app(frozen, request):
    return frozen / request.param


def test_the_bundle_has_the_guard_and_no_framework(frozen):
    bundled = {path.name for path in frozen.rglob("*")}
    assert {_build.LIBRARY, _build.PRELOAD, _build.VIEW} <= bundled
    assert not bundled & {"torch", "tensorflow", "jaxlib", "cupy", "ray", "matplotlib", "libcuda.so"}


@pytest.mark.parametrize("action", ["fill", "worker"])
def test_apply_caps_the_program_and_its_workers(simulate, app, action):
    gpu = simulate()
    gpu.run([app, action], env={"GPU_SHARE_STRICT": "true"})
    assert 1900 < gpu.peak() <= 2048


def test_overrides_go_by_the_programs_name_and_not_by_its_argument(simulate, frozen):
    gpu = simulate()
    overrides = {"GPU_SHARE_MEMORY_LIMIT__OCR": "1GiB", "GPU_SHARE_MEMORY_LIMIT__FILL": "3GiB"}
    gpu.run([frozen / "folder/ocr", "fill"], env=overrides)
    assert 900 < gpu.peak() <= 1024


def test_the_adapter_comes_from_the_bundle_and_caps_pytorch(simulate, frozen):
    done = simulate().run(
        [frozen / "folder/ocr", "pytorch", json.dumps(OUTSIDE)], framework="torch", check=False
    )
    assert done.stdout == "True\n", done.stderr
    assert "is capped at 2,048 MiB" in done.stderr
    assert "the guard is off" not in done.stderr
    assert "your cap of 2,048 MiB" in done.stderr


def test_the_program_is_its_own_ram_watcher(simulate, app):
    done = simulate().run([app, "take_ram"], env={"GPU_SHARE_HOST_MEMORY_LIMIT": "300MiB"}, check=False)
    assert (done.stdout, done.returncode != 0) == ("", True)
    assert "GPU_SHARE_HOST_MEMORY_LIMIT" in done.stderr


def test_the_program_is_its_own_supervisor_which_ends_with_it(simulate, app, tmp_path):
    gpu = simulate()
    files = {"GPU_SHARE_STATE_DIR": tmp_path / "ledger", "GPU_SHARE_HISTORY": tmp_path / "history"}
    process = gpu.start([app, "wait"], env={"GPU_SHARE_RESERVE": "true", **files})
    assert process.stdout.readline()
    [supervisor] = [
        each
        for each in psutil.process_iter(["name", "environ"])
        if each.info["name"] == "gpu-share-job"
        and (each.info["environ"] or {}).get("SIMULATED_GPU") == str(gpu.folder)
    ]
    assert supervisor.exe() == str(app)
    assert "Traceback" not in process.communicate("", 60)[1]
    supervisor.wait(60)
    assert not list(tmp_path.glob("ledger/*.job"))
    history = gpu.run([sys.executable, "-m", "gpu_share", "history", "--json"], env=files).stdout
    [job] = json.loads(history)["jobs"]
    assert job["program"] == app.name
    assert job["outcome"] != "lost"


def test_the_program_is_its_own_supervisor_and_so_gives_its_room_back(simulate, app, tmp_path):
    gpu = simulate([3072])
    ledger = {"GPU_SHARE_STATE_DIR": tmp_path}
    idle = {"GPU_SHARE_RESERVE": "true", "GPU_SHARE_IDLE": "trim", "GPU_SHARE_IDLE_AFTER": "0.1s"}
    assert gpu.start([app, "wait"], env=ledger | idle).stdout.readline()
    run = [sys.executable, "-m", "gpu_share", "run", "--memory", "2GiB", "--timeout", "60"]
    gpu.run([*run, "--", build.program("fill")], env=ledger)
    assert 2200 < gpu.peak() <= 2048 + 300
