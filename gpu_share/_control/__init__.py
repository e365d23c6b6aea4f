"""Operating running jobs: finding them, ending them, changing their caps, and their metrics.

A job is known by its record in the ledger, which every user can read, by its control page, which only its
owner and root can find, or by both.
"""
