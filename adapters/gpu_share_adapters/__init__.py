"""One thin adapter per framework, and the guard. Private: programs use `gpu_share`."""
