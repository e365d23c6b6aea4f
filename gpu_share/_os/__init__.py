"""Processes and files as Linux has them. Helpers without site-packages import this: standard library only."""
