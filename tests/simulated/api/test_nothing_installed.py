"""A job gives any Python the adapters, with nothing installed in that Python's environment."""

import ast
import json
import os
import re
import sys
import textwrap

import pytest

from gpu_share._page import bundle
from rig import pythons

RUN = [sys.executable, "-m", "gpu_share", "run", "--no-reserve", "--memory", "2GiB", "--"]
HAS_ADAPTERS = "import sys; print('_job_gpu_share._carried.start' in sys.modules)"
# Enough of CuPy for its adapter, over the simulated driver. Unlike the real one it needs no particular Python.
SMALL_CUPY = """
    import ctypes, types
    __version__ = "14.0"
    driver = ctypes.CDLL("libcuda.so.1")
    context = ctypes.c_void_p()

    def start(_):
        driver.cuInit(0), driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), driver.cuCtxSetCurrent(context)

    class MemoryPool:
        limit = 0
        get_limit = lambda self: self.limit
        total_bytes = used_bytes = free_bytes = free_all_blocks = lambda self: 0
        def set_limit(self, size):
            self.limit = size
        def malloc(self, size):
            raise MemoryError("Out of memory")

    def set_allocator(allocator):
        cuda.malloc = allocator

    pool, Space = MemoryPool(), types.SimpleNamespace
    cuda = Space(
        MemoryPool=MemoryPool, set_allocator=set_allocator, using_allocator=set_allocator,
        get_allocator=lambda: pool.malloc, memory=Space(set_allocator=set_allocator),
        driver=Space(ctxGetCurrent=lambda: context.value, ctxSetCurrent=lambda _: None),
        runtime=Space(free=start, getDevice=lambda: 0, is_hip=False),
    )
"""
ALLOCATE = """
import cupy
try:
    cupy.cuda.malloc(4 << 30)
except MemoryError as error:
    print(cupy.pool.limit >> 20, "your cap of 2,048 MiB" in str(error))
"""


@pytest.fixture
def gpu(simulate):
    gpu = simulate()
    (gpu.folder / "cupy.py").write_text(textwrap.dedent(SMALL_CUPY))
    return gpu


def carried_sources():
    _, *parts = bundle.files()["python_sources"].decode().split("\0")
    return dict(zip(parts[::2], parts[1::2], strict=True))


@pytest.mark.parametrize(("guard", "limit"), [("auto", 2048), ("off", 1232)])
def test_python_3_8_gets_the_adapters(gpu, guard, limit):
    done = gpu.run([*RUN, pythons.find("3.8"), "-c", ALLOCATE], env={"GPU_SHARE_GUARD": guard})
    assert done.stdout == f"{limit} True\n"


def test_every_carried_module_imports_on_python_3_8(gpu):
    names = [f"_job_{path[:-3].removesuffix('/__init__').replace('/', '.')}" for path in carried_sources()]
    code = "import sys; print(len([__import__(name) for name in sys.argv[1:]]))"
    assert gpu.run([*RUN, pythons.find("3.8"), "-c", code, *names]).stdout == f"{len(names)}\n"


def test_the_carried_modules_call_nothing_that_python_3_8_lacks():
    newer = re.compile(
        r"\.remove(pre|suf)fix\(|zip\(.*strict=|functools\.cache\b|pairwise|\} \|=? |\|=? \{.*:"
    )
    assert [path for path, source in carried_sources().items() if newer.search(source)] == []


@pytest.mark.parametrize("guard", ["auto", "off"])
def test_the_adapters_reach_a_python_behind_a_filtered_environment(gpu, bare_python, guard):
    launcher = """
        import os, subprocess, sys
        kept = {name: os.environ[name] for name in ("SIMULATED_GPU", "LD_LIBRARY_PATH")}
        subprocess.run([sys.executable, "-c", sys.argv[1]], env={**kept, "PYTHONPATH": "/elsewhere"})
    """
    argv = [*RUN, bare_python, "-c", textwrap.dedent(launcher), ALLOCATE]
    assert gpu.run(argv, env={"GPU_SHARE_GUARD": guard}).stdout.endswith(" True\n")


def test_a_script_that_sets_its_own_python_path_keeps_it_and_gets_the_adapters(gpu, bare_python):
    code = f"{HAS_ADAPTERS}; print(sys.path[1])"
    done = gpu.run([*RUN, "env", "PYTHONPATH=/elsewhere", bare_python, "-c", code])
    assert done.stdout == "True\n/elsewhere\n"


def test_the_programs_own_sitecustomize_runs_and_keeps_its_name(gpu, bare_python):
    (gpu.folder / "sitecustomize.py").write_text("mark = 7")
    code = f"{HAS_ADAPTERS}; import sitecustomize; print(sitecustomize.mark)"
    done = gpu.run([*RUN, bare_python, "-c", code], env={"PYTHONPATH": gpu.folder})
    assert done.stdout == "True\n7\n"


def test_the_program_sees_the_path_and_the_packages_that_it_has_outside_a_job(gpu, bare_python):
    code = """
        import importlib.metadata, importlib.util, sys
        print(sys.path, len(list(importlib.metadata.distributions())), importlib.util.find_spec("gpu_share"))
    """
    argv = [bare_python, "-c", textwrap.dedent(code)]
    assert gpu.run([*RUN, *argv]).stdout == gpu.run(argv).stdout


def test_a_python_older_than_3_8_is_left_alone(gpu, tmp_path):
    python = pythons.without_gpu_share(tmp_path)
    (site,) = tmp_path.glob("lib/python*/site-packages")
    (site / "older.pth").write_text("import sys; sys.version_info = (3, 7, 0)")
    done = gpu.run([*RUN, python, "-c", HAS_ADAPTERS])
    assert (done.stdout, done.stderr) == ("False\n", "")


def test_the_sitecustomize_has_no_syntax_that_python_2_lacks():
    tree = ast.parse(bundle.files()["sitecustomize.py"], feature_version=(3, 4))
    assert not [node for node in ast.walk(tree) if isinstance(node, ast.JoinedStr | ast.FunctionDef)]


def test_a_later_job_compiles_nothing_again(gpu, bare_python):
    count = (
        "import sys; seen = []; sys.addaudithook(lambda event, a: event == 'compile' and seen.append(a[1]))"
    )
    code = f"{count}; import cupy; print(sum('gpu-share-job' in str(name) for name in seen))"
    runs = [gpu.run([*RUN, bare_python, "-B", "-c", code]) for _ in range(2)]
    assert runs[1].stdout == "0\n"


def test_a_bad_override_is_raised_by_a_frameworks_import(gpu, bare_python):
    (gpu.folder / "step.py").write_text("import cupy")
    done = gpu.run(
        [*RUN, "env", bare_python, "step.py"], env={"GPU_SHARE_OVERHEAD__STEP": "much"}, check=False
    )
    assert "SettingsError: GPU_SHARE_OVERHEAD__STEP=much" in done.stderr


def test_a_program_that_has_gpu_share_follows_the_job_without_reading_the_settings(gpu):
    modules = (
        "import json, sys; print(json.dumps([m for m in sys.modules if m.startswith(('pydantic', '_job'))]))"
    )
    answer, imported = gpu.run([*RUN, sys.executable, "-c", ALLOCATE + modules]).stdout.splitlines()
    assert (answer, json.loads(imported)) == ("2048 True", [])


@pytest.mark.parametrize("source", ["variable", "file"])
def test_a_program_that_has_gpu_share_reads_settings_that_differ_from_the_jobs(gpu, source):
    setting = "GPU_SHARE_OVERHEAD=1GiB"
    change = f"export {setting}" if source == "variable" else f"echo {setting} > .env"
    done = gpu.run([*RUN, "sh", "-c", f'{change}; "$0" -c "$1"', sys.executable, ALLOCATE])
    assert done.stdout == "1024 True\n"


def test_tensorflow_is_told_not_to_withhold_its_reserve_even_behind_an_emptied_environment(gpu):
    done = gpu.run([*RUN, "env", "-i", f"PATH={os.environ['PATH']}", "env"])
    assert "TF_DEVICE_MIN_SYS_MEMORY_IN_MB=192" in done.stdout.splitlines()


@pytest.mark.parametrize("python", ["/nowhere/python", "true"])
def test_check_names_a_python_that_it_cannot_use(gpu, python):
    done = gpu.run([*RUN[:3], "check", "--memory", "2GiB", "--python", python], check=False)
    assert f"--python {python} cannot be used" in done.stderr


def test_a_copy_of_the_first_release_keeps_its_adapters_and_is_lent_the_jobs_guard(gpu, tmp_path):
    """Of that release this has only the hook's name, and the function that says which libraries a page gets."""
    python = pythons.without_gpu_share(tmp_path)
    (site,) = tmp_path.glob("lib/python*/site-packages")
    files = "import types; files = lambda _: types.SimpleNamespace(libraries={'libcuda.so.1': 'its own'})"
    sources = {"gpu_share/_startup.py": "", "gpu_share_adapters/guard/_files.py": files}
    for path, source in {**sources, "hook.pth": "import gpu_share._startup"}.items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_text(source)
    code = """
        import os, cupy
        from gpu_share_adapters.guard import _files
        guard = _files.files({}).libraries["libcuda.so.1"]
        print(guard.startswith(os.environ["_GPU_SHARE_JOB"]), vars(cupy.cuda).get("malloc"))
    """
    assert gpu.run([*RUN, python, "-c", textwrap.dedent(code)]).stdout == "True None\n"
