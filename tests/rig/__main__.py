"""Runs a command on simulated cards: python tests/rig/__main__.py [--framework torch] -- COMMAND"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def main() -> int:
    sys.path[0] = str(Path(__file__).absolute().parent.parent)
    from rig import mps
    from rig.board import NVML_MODES
    from rig.machine import FRAMEWORKS, Machine

    parser = argparse.ArgumentParser(description="Run a command on simulated cards. Sizes are MiB.")
    parser.add_argument(
        "--framework",
        choices=FRAMEWORKS,
        help="also simulate the CUDA runtime that this framework needs. "
        "Without it the framework finds no GPU. With it tensors can be allocated, but nothing is computed",
    )
    parser.add_argument("--cards", default="8192", help="sizes, separated by commas")
    parser.add_argument("--context", type=int, default=300, help="what a CUDA context takes")
    parser.add_argument("--module", type=int, default=0, help="what each loaded module takes")
    parser.add_argument(
        "--nvml", choices=NVML_MODES, default="works", help="how NVML behaves; see README.md here"
    )
    parser.add_argument("command", nargs="+")
    given = parser.parse_args()

    cards = [int(size) for size in given.cards.split(",")]
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(folder, cards, context=given.context, module=given.module, nvml=given.nvml)
        # Unlike a test, someone at a shell means the variables that they have set.
        environ = {**os.environ, **machine.env(given.framework, **mps.Mps(machine).variables)}
        status = subprocess.call(given.command, env=environ)
        for card in range(len(cards)):
            print(f"simulated card {card}: peak {machine.peak(card)} MiB", file=sys.stderr)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
