"""What PyInstaller needs in order to freeze a program that uses gpu-share. It finds this folder by an entry point."""

import os


def hook_folders() -> list[str]:
    return [os.path.dirname(__file__)]
