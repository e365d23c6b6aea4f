"""Ray: what a node declares, the worker of a capped task or actor, and the executor of `batch --ray`."""
