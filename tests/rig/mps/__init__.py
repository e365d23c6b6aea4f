"""NVIDIA's Multi-Process Service on a simulated machine. See the rig's README.md."""

import contextlib
import os
import shlex
import signal
import struct
import sys
import time
from pathlib import Path

import psutil

from rig.machine import Machine

PROGRAM = "nvidia-cuda-mps-control"
#: MiB, as on an H100.
SERVER = 66
_CLIENT, _ILLEGAL_ADDRESS = struct.Struct("qii"), 700


def install(folder: Path) -> Path:
    """Puts the stand-in in a folder, for the PATH."""
    folder.mkdir(exist_ok=True)
    script = shlex.join([sys.executable, "-SI", str(Path(__file__).with_name("control.py"))])
    (folder / PROGRAM).write_text(f'#!/bin/sh\nexec {script} "$@"\n')
    (folder / PROGRAM).chmod(0o755)
    return folder


class Mps:
    """Processes that get `variables` find the control program."""

    def __init__(self, gpu: Machine) -> None:
        self._gpu = gpu
        self.variables = {"PATH": f"{install(gpu.folder / 'bin')}:{os.environ['PATH']}"}

    def tell(self, word: str, text: str = "") -> None:
        """Makes something go wrong from now on. README.md lists the words."""
        (self._gpu.folder / f"mps-{word}").write_text(text)

    def start_by_hand(self) -> dict[str, str]:
        """Starts a daemon and its server as an administrator would, and gives the variable that leads there."""
        (pipe := self._gpu.folder / "pipe").mkdir()
        variables = {"CUDA_MPS_PIPE_DIRECTORY": str(pipe)}
        logs = {"CUDA_MPS_LOG_DIRECTORY": str(pipe)}
        self._gpu.start([PROGRAM, "-d"], env=self.variables | variables | logs).wait()
        self._gpu.run([PROGRAM], env=self.variables | variables, input=f"start_server -uid {os.geteuid()}\n")
        while not (pipe / "serving").exists():
            time.sleep(0.01)
        return variables

    def processes(self) -> list[psutil.Process]:
        """The daemons and their servers."""
        found = []
        for each in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if each.name().startswith("nvidia-cuda-mps") and self._is_ours(each):
                    found.append(each)
        return found

    def folders(self) -> set[Path]:
        """The pipe folders of the daemons that run."""
        found = set()
        for each in self.processes():
            with contextlib.suppress(psutil.Error, KeyError):
                found.add(Path(each.environ()["CUDA_MPS_PIPE_DIRECTORY"]))
        return found

    def folder_of(self, client: int) -> Path | None:
        """The pipe folder of the daemon whose client a process is."""
        return next((each for each in self.folders() if (each / "clients" / str(client)).exists()), None)

    def server_of(self, client: int) -> int:
        return int((self.folder_of(client) / "serving").read_text().split()[0])

    def fault(self, culprit: int, *, logged: bool = True) -> None:
        """A kernel of this client reads an illegal address, so every client of its server gets that error."""
        folder = self.folder_of(culprit)
        (folder / "faulted").touch()
        if logged:
            with (folder / "server.log").open("a") as log:
                log.write("[1 Server 1] Server is handling a fatal GPU error.\n")
                log.write(f"[1 Server 1] Client process {culprit} encountered a fatal GPU error.\n")
        for client in (folder / "clients").iterdir():
            with contextlib.suppress(FileNotFoundError), client.open("r+b") as file:
                file.write(_CLIENT.pack(0, _ILLEGAL_ADDRESS, 0))

    def close(self) -> None:
        """Kills what a test has left."""
        for each in self.processes():
            with contextlib.suppress(psutil.Error):
                each.send_signal(signal.SIGKILL)

    def _is_ours(self, process: psutil.Process) -> bool:
        is_here = process.environ().get("SIMULATED_GPU") == str(self._gpu.folder)
        return is_here and process.status() != psutil.STATUS_ZOMBIE
