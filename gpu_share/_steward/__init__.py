"""The steward: a helper that keeps one job's reservation true while the job runs.

Members put what they need in their slots on the control page (core/room.c), and the steward makes the ledger follow:
it shrinks the reservation when they rest, waits for it to grow when one asks, and has them park when another job
waits. All that it knows is on the page and in the ledger, so a member that misses it simply starts another.
"""
