"""What `apply()` sets up inside one process: the budget that its allocators share, and the report."""
