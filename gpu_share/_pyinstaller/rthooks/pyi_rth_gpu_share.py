"""Runs before a frozen program's own code, and in its namespace. It stands in for the interpreter that is not there."""


def _pyi_rthook() -> None:
    import importlib.util
    import os

    from gpu_share import _env
    from gpu_share._os import detached

    detached.serve_frozen()
    # As gpu_share_startup.pth does. The start-up hook takes the search for sitecustomize as the end of the start.
    if any(map(_env.is_ours, os.environ)):
        importlib.import_module("gpu_share._startup")
        importlib.util.find_spec("sitecustomize")


_pyi_rthook()
del _pyi_rthook
