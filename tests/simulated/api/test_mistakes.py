"""A mistake stops CUDA from starting. It never removes the cap."""

import signal
import sys
import textwrap

import pytest

from rig import build

LIMIT = "GPU_SHARE_MEMORY_LIMIT"
FILL = "from rig import cuda; cuda.start(); print(cuda.fill())"
# Starts a C program with an emptied environment, then tries CUDA itself. Prints the two results.
CHILD_THEN_SELF = """
import os, subprocess, sys
path = {"LD_LIBRARY_PATH": os.environ["LD_LIBRARY_PATH"]}
rig = {name: value for name, value in os.environ.items() if "GPU_SHARE" not in name and name[:3] != "LD_"}
print(subprocess.run([sys.argv[1]], env=rig | path).returncode, os.system(sys.argv[1]) >> 8, flush=True)
from rig import cuda
try:
    cuda.start()
except cuda.CudaError:
    print("refused")
"""
NOTHING_STARTS = "3 3\nrefused\n"
NO_GUARD = "from gpu_share_adapters.guard import _files; _files.BUILT = '/nowhere'\n"
RUN = [sys.executable, "-m", "gpu_share", "run", "--no-reserve"]


def fill():
    return str(build.program("fill"))


def add_framework(gpu, source="limit = None"):
    """Installs `toy`, a framework whose adapter claims GPU 0 when it is imported."""
    (gpu.folder / "toy-1.dist-info").mkdir()
    (gpu.folder / "toy-1.dist-info/entry_points.txt").write_text(
        "[gpu_share.adapters]\ntoy = toy_adapter:Toy\n"
    )
    (gpu.folder / "toy.py").write_text(source)
    adapter = """
        from gpu_share.adapter import Adapter, Allocator
        class Toy(Adapter):
            def attach(self, module):
                self.budget.claim(0, Allocator())
    """
    (gpu.folder / "toy_adapter.py").write_text(textwrap.dedent(adapter))


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({LIMIT: "2048"}, "a bare number is ambiguous"),
        ({"GPU_SHARE_MEMORY_LIMT": "2GiB"}, f"did you mean {LIMIT}?"),
        ({"GPU_SHARE_MEMORY_FRACTION": "1.5", "GPU_SHARE_STRICT": "false"}, "more than the whole card"),
        ({LIMIT: "2GiB", "GPU_SHARE_LOG_LEVEL": "verbose"}, "write debug, info"),
        ({LIMIT: "20GiB", "GPU_SHARE_STRICT": "1"}, "more than the 8192 MiB of GPU 0"),
        ({"GPU_SHARE_ENV_FILE": "missing.env"}, "there is no file"),
    ],
)
def test_a_bad_setting_fails_cuda_in_the_process_and_its_children(simulate, variables, message):
    done = simulate().python(CHILD_THEN_SELF, fill(), env=variables)
    assert done.stdout == NOTHING_STARTS
    assert done.stderr.count(message) == 3  # once for each process


def test_cuda_does_not_start_when_gpu_share_cannot_be_imported(simulate):
    gpu = simulate()
    (gpu.folder / "pydantic.py").touch()
    done = gpu.python(CHILD_THEN_SELF, fill(), env={LIMIT: "2GiB"})
    assert done.stdout == NOTHING_STARTS
    assert "gpu-share cannot start: ImportError" in done.stderr


def test_a_bad_setting_hides_the_gpus_where_there_is_no_guard(simulate):
    assert simulate().python(NO_GUARD + CHILD_THEN_SELF, fill(), env={LIMIT: "2048"}).stdout == NOTHING_STARTS


def test_strict_in_the_env_file_raises_a_bad_setting(simulate):
    gpu = simulate()
    (gpu.folder / "caps.env").write_text(f"export GPU_SHARE_STRICT='true'\n{LIMIT}=2048\n")
    done = gpu.python(FILL, env={"GPU_SHARE_ENV_FILE": "caps.env"}, check=False)
    assert f"SettingsError: {LIMIT}=2048" in done.stderr


@pytest.mark.parametrize(
    "variables",
    [
        {"GPU_SHARE_HOST_MEMORY_LIMIT": "100"},
        {"GPU_SHARE_HOST_MEMORY_LIMT": "1GiB"},
        {"GPU_SHARE_HOST_MEMORY_LIMIT": "1GiB", "GPU_SHARE_LOG_LEVEL": "verbose"},
    ],
)
def test_a_ram_limit_that_a_mistake_would_remove_fails_the_programs_start(simulate, variables):
    done = simulate().python("print('ran')", env=variables, check=False)
    assert (done.returncode, done.stdout, done.stderr.count("GPU_SHARE_") > 0) == (1, "", True)


def test_another_programs_ram_limit_does_not_fail_this_programs_start(simulate):
    variables = {"GPU_SHARE_HOST_MEMORY_LIMIT__OTHER": "1GiB", LIMIT: "2048"}
    assert simulate().python("print('ran')", env=variables).stdout == "ran\n"


CAUGHT = """
import gpu_share
try:
    gpu_share.apply(memory_limit={!r})
except gpu_share.SettingsError:
    pass
"""


@pytest.mark.parametrize("value", ["2048", "9GiB"])
def test_a_program_that_catches_the_error_of_apply_gets_no_gpu(simulate, value):
    assert simulate().python(CAUGHT.format(value) + CHILD_THEN_SELF, fill()).stdout == NOTHING_STARTS


@pytest.mark.parametrize("then", ["import toy", "gpu_share.limit()"])
def test_a_refused_argument_is_raised_again_rather_than_forgotten(simulate, then):
    add_framework(gpu := simulate())
    assert "a bare number" in gpu.python(CAUGHT.format("2048") + then, check=False).stderr


@pytest.mark.parametrize(
    ("argument", "held"), [("memory_limit='2GiB'", "1728\n"), ("label='none'", "7872\n")]
)
def test_corrected_arguments_let_cuda_start(simulate, argument, held):
    assert simulate().python(f"{CAUGHT.format('2048')}gpu_share.apply({argument}); {FILL}").stdout == held


@pytest.mark.parametrize(
    "override", ["MEMORY_LIMIT=2048", "MEMORY_FRACTION=1.5", "OVERHEAD=much", "LOG_LEVEL=verbose"]
)
def test_a_bad_override_fails_cuda_only_in_the_step_that_meets_it(simulate, override):
    setting, value = override.split("=")
    gpu = simulate()
    (gpu.folder / "other").symlink_to(fill())
    script = f"{fill()}; echo $?; ./other"
    done = gpu.run([*RUN, "sh", "-c", script], env={f"GPU_SHARE_{setting}__FILL": value})
    assert done.stdout == "3\n4096\n"
    assert f"GPU_SHARE_{override.replace('=', '__FILL=', 1)} (from the environment)" in done.stderr


@pytest.mark.parametrize(("strict", "status"), [("", 3), ("false", 0)])
def test_a_page_of_another_version_fails_cuda_unless_strict_is_false(simulate, strict, status):
    script = f'sed -i "1s/\\t1\\t/\\t99\\t/" "$_GPU_SHARE_JOB/limits"; {fill()}'
    variables = {LIMIT: "6GiB", "GPU_SHARE_STRICT": strict}
    done = simulate().run([*RUN, "sh", "-c", script], env=variables, check=False)
    assert (done.returncode, "another version" in done.stderr) == (status, True)


def test_without_the_guard_a_program_without_an_adapter_gets_no_gpu(simulate):
    done = simulate().python(NO_GUARD + CHILD_THEN_SELF, fill(), env={LIMIT: "2GiB"}, check=False)
    assert done.stdout == "3 3\n"
    assert "NotEnforcedError: the cap is not enforced: this program uses a GPU without" in done.stderr


def test_without_the_guard_a_child_with_an_adapter_gets_its_gpu(simulate):
    add_framework(gpu := simulate())
    child = f"{NO_GUARD}import toy; from rig import cuda; cuda.start(); print('started')"
    code = f"{NO_GUARD}import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]])"
    assert gpu.python(code, child, env={LIMIT: "2GiB"}).stdout == "started\n"


def test_strict_false_lets_a_program_run_without_the_guard(simulate):
    variables = {LIMIT: "2GiB", "GPU_SHARE_STRICT": "false"}
    done = simulate().python(NO_GUARD + FILL, env=variables)
    assert (done.stdout, done.stderr.count("the cap is not enforced")) == ("7872\n", 1)


def test_apply_refuses_a_gpu_that_is_already_in_use_without_an_adapter(simulate):
    code = "from rig import cuda; cuda.start(); import gpu_share; gpu_share.apply(memory_limit='2GiB')"
    assert "NotEnforcedError: the cap is not enforced" in simulate().python(code, check=False).stderr


def test_a_process_that_only_an_adapter_holds_is_stopped_past_its_cap(simulate):
    add_framework(gpu := simulate())
    code = "import time, toy; from rig import cuda; cuda.start(); cuda.allocate(4096); time.sleep(100)"
    done = gpu.python(code, env={LIMIT: "2GiB", "GPU_SHARE_GUARD": "off"}, check=False)
    assert (done.returncode, "past its cap" in done.stderr) == (-signal.SIGTERM, True)


def test_apply_says_where_it_looked_for_a_cap(simulate):
    gpu = simulate()
    lines = gpu.python("import gpu_share; gpu_share.apply(); gpu_share.apply()").stderr.splitlines()
    assert [f"{gpu.folder}/.env (there is no such file)" in line for line in lines] == [True]


def test_corrected_arguments_let_cuda_start_where_the_guard_came_too_late(simulate):
    early = "import ctypes; ctypes.CDLL('libcuda.so.1')"
    code = f"{early}{CAUGHT.format('2048')}gpu_share.apply(label='none'); {FILL}"
    assert simulate().python(code).stdout == "7872\n"
