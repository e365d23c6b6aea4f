"""The program that test_pyinstaller.py freezes. Its first argument names what it does."""

import importlib
import json
import multiprocessing
import os
import sys
import time

import gpu_share
from rig import cuda


def fill():
    cuda.start()
    cuda.fill()


def worker():
    process = multiprocessing.get_context("spawn").Process(target=fill)
    process.start()
    process.join()
    sys.exit(process.exitcode)


def pytorch():
    """PyTorch is gigabytes, so it stays outside the bundle, with those parts of Python's library that it needs."""
    outside = json.loads(sys.argv[2])
    sys.path[:0] = outside
    for name in sys.stdlib_module_names & set(sys.modules):
        getattr(sys.modules[name], "__path__", []).extend(f"{folder}/{name}" for folder in outside)
    torch = importlib.import_module("torch")
    print(sys.modules["gpu_share_adapters.torch"].__file__.startswith(sys._MEIPASS), flush=True)
    torch.empty(2 << 30, device="cuda")


def take_ram():
    kept = b"x" * (600 << 20)
    time.sleep(60)
    print(len(kept))


def wait():
    cuda.start()
    print(os.getpid(), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    multiprocessing.freeze_support()
    gpu_share.apply(memory_limit="2GiB")
    globals()[sys.argv[1]]()
