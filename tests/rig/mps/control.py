"""Stands in for nvidia-cuda-mps-control: the daemon (-d), its server, and the front end that passes commands on.

It answers as NVIDIA's program of driver 550 does. The server and the simulated driver (driver/mps.c) share
files in the pipe folder: `serving` while clients are taken, `faulted` after a fault, and `clients/PID`.
"""

import contextlib
import os
import socket
import struct
import sys
import time

PIPE = os.environ["CUDA_MPS_PIPE_DIRECTORY"]  # the usual folder is never used
MACHINE = os.environ["SIMULATED_GPU"]
CLIENT = struct.Struct("qii")  # when its kernels end, its sticky error, and whether it has exited normally
TERMINATED = 810
PID_FILE = "nvidia-cuda-mps-control.pid"


def is_told(word):
    return os.path.exists(f"{MACHINE}/mps-{word}")


def append(path, line):
    with open(path, "a") as file:
        file.write(f"{line}\n")


def log(name, text):
    append(f"{os.environ.get('CUDA_MPS_LOG_DIRECTORY', PIPE)}/{name}.log", f"[{time.time()} {name}] {text}")


def event(call, pid):
    append(f"{MACHINE}/events", f"{pid} {call} -1 0 0 0 0")


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] not in "ZX"
    except OSError:
        return False


def listed():
    return [int(name) for name in os.listdir(f"{PIPE}/clients") if name.isdigit()]


def take_name():
    with open("/proc/self/comm", "w") as file:
        file.write("nvidia-cuda-mps")


def serve():
    """Holds the server's memory, and notes each client that dies with work in flight."""
    import ctypes

    take_name()
    os.environ["SIMULATED_MPS_SERVER"] = "1"
    if is_told("server-fails") or ctypes.CDLL("libcuda.so.1").cuInit(0):
        log("server", "Failed to start : CUDA-capable device(s) is/are busy or unavailable")
        log("control", f"Server {os.getpid()} exited with status 1")
        os._exit(1)
    append(f"{PIPE}/serving.new", f"{os.getpid()} {os.environ.get('CUDA_VISIBLE_DEVICES', '-')}")
    os.rename(f"{PIPE}/serving.new", f"{PIPE}/serving")
    log("server", "Server has started")
    while os.path.isdir(f"{PIPE}/clients"):
        for pid in (pid for pid in listed() if not is_alive(pid)):
            with open(f"{PIPE}/clients/{pid}", "rb") as file:
                busy_until, error, has_exited = CLIENT.unpack(file.read().ljust(CLIENT.size, b"\0"))
            was_busy = busy_until > time.monotonic_ns() and not (error or has_exited)
            event("mistake:client-killed-at-work" if was_busy else "mpsClientGone", pid)
            log("server", f"Client {pid} exit")
            os.unlink(f"{PIPE}/clients/{pid}")
        if not listed():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{PIPE}/faulted")
        time.sleep(0.02)
    os._exit(0)


def answer(words, server):
    """The answer to a command other than `start_server` and `quit`."""
    match words:
        case ["get_server_list"]:
            return f"{server}\n" if server else ""
        case ["get_default_active_thread_percentage"]:
            return "100.0\n"
        case [command, named, *_] if named != str(server):
            return f"Server {named} not found\n" + "1\n" * (command == "terminate_client")
        case ["get_server_status", _] if not is_told("lacks-status"):
            if not os.path.exists(f"{PIPE}/serving"):
                return "INITIALIZING\n"
            return "FAULT\n" if os.path.exists(f"{PIPE}/faulted") else "ACTIVE\n"
        case ["get_client_list", _]:
            return "".join(f"{pid}\n" for pid in listed() if is_alive(pid))
        case ["terminate_client", _, pid]:
            if is_told("cannot-terminate") or int(pid) not in listed():
                return "1\n"
            with open(f"{PIPE}/clients/{pid}", "r+b") as file:
                file.write(CLIENT.pack(0, TERMINATED, 0))
            event("mpsTerminate", pid)
            return "0\n"
    return f'Unknown command "{words[0]}"\n'


def daemon():
    if is_told("daemon-fails"):
        sys.exit("An instance of this daemon is already running")
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    os.chdir(PIPE)  # a test's folder may be too long for a socket
    listener.bind("control")
    listener.listen()
    listener.settimeout(1)
    os.makedirs("clients", exist_ok=True)
    append(PID_FILE, "")
    if os.fork():
        return
    take_name()
    event("mpsDaemon", os.getpid())
    server = 0
    while os.path.exists(f"{PIPE}/control"):
        with contextlib.suppress(OSError), listener.accept()[0] as caller:
            words = caller.recv(200).decode().split()
            server = server if server and not os.waitpid(server, os.WNOHANG)[0] else 0
            if words == ["start_server", "-uid", str(os.geteuid())]:
                if not server and not (server := os.fork()):
                    listener.close()
                    caller.close()
                    serve()
            elif words == ["quit"] and not is_told("never-quits"):
                event("mistake:quit-with-clients" if any(map(is_alive, listed())) else "mpsQuit", os.getpid())
                if server:
                    os.kill(server, 9)
                os.unlink(PID_FILE)
                return  # the socket's file stays
            else:
                caller.send(answer(words, server).encode())


def front_end():
    with contextlib.suppress(FileNotFoundError):
        with open(f"{MACHINE}/mps-busy-once") as file:
            is_silent = file.read() == "silent"
        os.unlink(file.name)
        sys.exit(0 if is_silent else "Cannot send command to MPS control daemon process")
    for line in sys.stdin:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
            try:
                os.chdir(PIPE)
                link.connect("control")
            except OSError:
                sys.exit("Cannot find MPS control daemon process")
            link.send(line.encode())
            sys.stdout.write(link.recv(1 << 16).decode())


if __name__ == "__main__":
    daemon() if sys.argv[1:] == ["-d"] else front_end()
