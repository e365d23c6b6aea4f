"""The watcher: a small process beside the job, so that it works while the program holds the GIL.

It runs as `python -S -m ram_watcher`, where neither gpu_share nor any other installed package can be
imported. Hence relative imports, and /proc instead of psutil.
"""
