"""The watcher: a small process beside the job, so that it works while the program holds the GIL.

It imports nothing but the standard library, and so reads /proc itself.
"""
