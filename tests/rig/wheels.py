"""What some wheels need, inside the child process, before they can run on the simulated cards."""

import ctypes
import importlib.util
import json
import mmap
import os
import platform
import re
import struct
import subprocess
import zlib
from collections.abc import Sequence
from pathlib import Path

from rig import build


def connect(framework: str) -> None:
    """Call after importing "cupy", "jax" or "onnxruntime". Does nothing on a real card."""
    if "SIMULATED_GPU" in os.environ:
        {"cupy": _connect_cupy, "jax": _connect_jax, "onnxruntime": _connect_onnxruntime}[framework]()


def _connect_jax() -> None:
    import jax_plugins

    # JAX tries CUDA only if a device file exists. Its version check needs libraries that the rig lacks.
    if importlib.util.find_spec("jax._src.hardware_utils"):
        importlib.import_module("jax._src.hardware_utils")._NVIDIA_GPU_DEVICES.append(
            os.environ["SIMULATED_GPU"]
        )
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    (plugin,) = [
        path for folder in jax_plugins.__path__ for path in Path(folder).glob("*/xla_cuda_plugin.so")
    ]
    if plugin.parent.name == "xla_cuda12":
        _stand_in("libcudart.so.12", "libcublas.so.12", "libcublasLt.so.12", "libcudnn.so.8")
    else:
        _answer_for(*build.STAND_INS)
    _redirect_static_runtime(str(plugin), "GetPjrtApi")


def _connect_onnxruntime() -> None:
    import onnxruntime

    if hasattr(onnxruntime, "preload_dlls"):
        _answer_for("libcudnn.so.9")
        onnxruntime.preload_dlls(cudnn=False)
    else:  # an older release links each library, and every function of them, as it loads
        provider = os.path.join(onnxruntime.__path__[0], "capi", "libonnxruntime_providers_cuda.so")
        needed = re.findall(r"NEEDED +(lib(?:cu|nv)\S+)", _output("objdump", "-p", provider))
        _stand_in(*needed, functions=re.findall(r"U (_*(?:cu|nvrtc)\w+)", _output("nm", "-Du", provider)))


def _connect_cupy() -> None:
    from cupy_backends.cuda.api import runtime

    _redirect_static_runtime(runtime.__file__, "PyInit_runtime")


def _answer_for(*names: str) -> None:
    """Makes the simulated runtime the library that a later dlopen of each name finds."""
    for name in names:
        ctypes.CDLL(str((build.libraries() / build.RUNTIME_13).with_name(name)))


def _stand_in(*names: str, functions: Sequence[str] = ()) -> None:
    """The same for any names. Each of the `functions` that the runtime lacks exists, and fails."""
    runtime = build.libraries() / build.RUNTIME_13
    simulated = ctypes.CDLL(str(runtime))
    source = "".join(
        f"int {name}(void) {{ return 801; }}\n" for name in functions if not hasattr(simulated, name)
    )

    def make(folder: Path) -> None:
        (folder / "lacking.c").write_text(source)
        subprocess.run(["cc", "-w", "-fPIC", "-c", "lacking.c"], cwd=folder, check=True)
        for name in names:
            # A library that is asked for versioned symbols must have that version, which is its own name.
            (folder / "version").write_text(f"{name} {{ *; }};")
            flags = f"-Wl,-soname,{name},--no-as-needed,--version-script=version"
            subprocess.run(["cc", "-shared", flags, "-o", name, "lacking.o", runtime], cwd=folder, check=True)

    key = zlib.crc32(repr((runtime, names, source)).encode())
    folder = build.cached(f"stand-ins-{key:x}", [Path(__file__)], make)
    for name in names:
        ctypes.CDLL(str(folder / name), ctypes.RTLD_GLOBAL if functions else ctypes.RTLD_LOCAL)


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _redirect_static_runtime(path: str, exported: str) -> None:
    """Sends a loaded library's calls of its own copy of NVIDIA's runtime to the simulated one.

    That copy needs the driver's undocumented tables. `exported` is any function that the library exports.
    """
    offsets = _offsets(path, exported)
    base = _address(ctypes.CDLL(path), exported) - offsets[exported]
    simulated = ctypes.CDLL(str(build.libraries() / build.RUNTIME_13))
    for name, offset in offsets.items():
        if hasattr(simulated, name):
            _overwrite(base + offset, _jump(_address(simulated, name)))


def _offsets(path: str, exported: str) -> dict[str, int]:
    """Where the runtime's functions lie in a library. Kept on disk, since a large library takes seconds."""
    status = os.stat(path)
    kept = build.libraries() / f"{os.path.basename(path)}-{status.st_size}-{status.st_mtime_ns}.json"
    if not kept.exists():
        listing = _output("nm", "-p", path)
        found = re.findall(rf"^(\w+) [tT] (cuda\w+|{exported})$", listing, re.MULTILINE)
        unfinished = kept.with_suffix(f".{os.getpid()}")
        unfinished.write_text(json.dumps({name: int(offset, 16) for offset, name in found}))
        unfinished.replace(kept)
    return json.loads(kept.read_text())


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value


def _jump(target: int) -> bytes:
    """x86-64 code that jumps to the address stored right after it."""
    assert platform.machine() == "x86_64", "a static runtime can be redirected on x86-64 only"
    return bytes.fromhex("ff2500000000") + struct.pack("Q", target)


def _overwrite(address: int, code: bytes) -> None:
    page = address - address % mmap.PAGESIZE
    access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), ctypes.c_size_t(address + len(code) - page), access)
    ctypes.memmove(address, code, len(code))
