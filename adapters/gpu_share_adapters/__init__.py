"""One thin adapter per framework, and the guard. Private: programs use `gpu_share`.

PYTEST_DONT_REWRITE: the start-up hook may import this package before pytest looks for plugins.
"""
