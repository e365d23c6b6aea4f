"""The manylinux wheels: what they hold, and that they cap a program on a machine without a compiler."""

import io
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from gpu_share_adapters.guard import _build, _files
from rig import build

MACHINES = {"x86_64": "x64", "aarch64": "AArch64"}
LIBRARIES = (_build.LIBRARY, _build.PRELOAD, _build.VIEW)


def library(wheel, name):
    with zipfile.ZipFile(wheel) as archive:
        return ELFFile(io.BytesIO(archive.read(f"gpu_share_adapters/guard/{name}")))


def seen_by_the_loader(elf):
    def tags(kind):
        return list(elf.get_section_by_name(".dynamic").iter_tags(kind))

    symbols = elf.get_section_by_name(".dynsym").iter_symbols()
    return {
        "name": [tag.soname for tag in tags("DT_SONAME")],
        "needs": [tag.needed for tag in tags("DT_NEEDED") if tag.needed.startswith(("libgpu", "libcuda"))],
        "searches first": [tag.rpath.split(":")[0] for tag in tags("DT_RPATH")],
        "searches last": [tag.runpath for tag in tags("DT_RUNPATH")],
        "flags": [tag["d_val"] for tag in tags("DT_FLAGS_1")],
        "exports": {each.name for each in symbols if each["st_shndx"] != "SHN_UNDEF" and each.name},
    }


@pytest.mark.parametrize("machine", MACHINES)
def test_auditwheel_accepts_the_wheel(wheels, machine):
    command = [sys.executable, "-m", "auditwheel", "show", wheels[machine]]
    said = " ".join(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert f'is consistent with the following platform tag: "manylinux_2_17_{machine}"' in said


@pytest.mark.parametrize("name", LIBRARIES)
@pytest.mark.parametrize("machine", MACHINES)
def test_a_library_is_linked_as_the_local_compiler_links_it(wheels, machine, name):
    portable = library(wheels[machine], name)
    assert portable.get_machine_arch() == MACHINES[machine]
    local = ELFFile(io.BytesIO(Path(_files.BUILT, name).read_bytes()))
    assert seen_by_the_loader(portable) == seen_by_the_loader(local)
    assert portable.stream_len < 2 * local.stream_len  # every job gets a copy


@pytest.mark.parametrize("machine", MACHINES)
def test_the_preloaded_library_asks_for_no_symbol_version(wheels, machine):
    assert library(wheels[machine], _build.PRELOAD).get_section_by_name(".gnu.version_r") is None


def pip(folder, wheel):
    yield [sys.executable, "-m", "venv", "--without-pip", folder]
    yield [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-compile", wheel]


def uv(folder, wheel):
    yield [sys.executable, "-m", "uv", "tool", "install", "--python", sys.executable, wheel]


def pipx(folder, wheel):
    yield [sys.executable, "-m", "pipx", "install", "--backend", "pip", "--pip-args=--no-compile", wheel]


@pytest.mark.parametrize("installer", [pip, uv, pipx])
def test_installed_without_a_compiler_it_caps_a_c_program(wheels, simulate, tmp_path, installer):
    gpu = simulate()
    variables = {"PATH": tmp_path / "bin", "CC": None, "PYTHONPATH": None}
    variables |= dict.fromkeys(("UV_TOOL_BIN_DIR", "PIPX_BIN_DIR"), tmp_path / "bin")
    variables |= dict.fromkeys(("UV_TOOL_DIR", "PIPX_HOME", "PIPX_MAN_DIR"), tmp_path / "tools")
    for command in installer(tmp_path, wheels["x86_64"]):
        gpu.run(command, env=variables)
    # The last finds the driver by its own RPATH, which takes the preloaded library too.
    for program in ("fill", "fill-by-rpath"):
        run = [tmp_path / "bin/gpu-share", "run", "--memory", "2GiB", "--", build.program(program)]
        gpu.run(run, env=variables | {"GPU_SHARE_STATE_DIR": tmp_path / "ledger", "GPU_SHARE_STRICT": "true"})
        assert 1900 < gpu.peak() <= 2048
