"""The C client and the guard, both built with the sanitizers and with warnings as errors."""

import subprocess
from pathlib import Path

import pytest

from gpu_share._sizes import MIB, parse_amount, parse_limit
from gpu_share_adapters import guard
from gpu_share_adapters.guard import _build, _files
from guard.client import Client
from rig import build

SANITIZED = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-Werror"]


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guard")
    _build.compile_guard(folder / _build.LIBRARY, [*SANITIZED, "-Wshadow", "-Wconversion"])
    _build.compile_preload(folder / _build.PRELOAD, ["-Werror", "-Wshadow", "-Wconversion"])
    source, headers = Path(__file__).with_name("client.c"), Path(guard.__file__).with_name("src")
    command = ["cc", *SANITIZED, "-D_GNU_SOURCE", "-pthread", f"-I{headers}", source]
    subprocess.run([*command, "-o", folder / "client", "-ldl"], check=True)
    driver = build.libraries() / build.DRIVER
    subprocess.run([*command, "-DLINKED", driver, "-o", folder / "linked-client", "-ldl"], check=True)
    return folder


@pytest.fixture
def guarded(built, tmp_path, monkeypatch):
    """Starts a client behind the sanitized guard. A finding ends it, which fails its next call."""
    monkeypatch.setattr(_files, "BUILT", str(built))

    def start(gpu, *limits, way="libcuda.so.1", env=(), overhead=None, unified=False, retain=None):
        config = guard.Config(
            tuple(map(parse_limit, limits)),
            None if overhead is None else overhead * MIB,
            unified,
            retain and parse_amount(retain, zero=True),
        )
        environ = gpu.env(TMPDIR=tmp_path, ASAN_OPTIONS="detect_leaks=0", **dict(env))
        program = built / ("linked-client" if way == "linked" else "client")
        argv = [program, way if way.startswith("lib") else "libcuda.so.1"]
        return Client(gpu.start(argv, env=guard.environment(config, environ)), way)

    return start


@pytest.fixture
def job(tmp_path):
    """The variables of a new job, optionally inside another."""

    def start(gpu, limit, inside=()):
        environ = gpu.env(TMPDIR=tmp_path, **dict(inside))
        guard.start_job(parse_limit(limit), environ)
        return {name: value for name, value in environ.items() if name.startswith("_GPU_SHARE_")}

    return start
