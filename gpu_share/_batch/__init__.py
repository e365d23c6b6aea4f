"""Running a list of commands: `joblist` reads it, `plans` gives each job its settings, `scheduler` hands
jobs to an engine (`local` or `cluster`), and `journal` remembers how they ended.

The sentinel and Ray's workers import single modules from here, so this file imports nothing.
"""
