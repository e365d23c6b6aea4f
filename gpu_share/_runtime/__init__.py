"""What `apply()` sets up inside one process: the guard, the adapters, and the books that they share."""
