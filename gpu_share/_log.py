"""The `gpu_share` logger. It writes to stderr, never to stdout."""

import logging
import sys

log = logging.getLogger("gpu_share")


class _Stderr(logging.Handler):
    """Prints to the stderr of the moment, unless the program has given the logger a handler of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) == 1 and sys.stderr:
            try:
                sys.stderr.write(f"gpu-share: {record.getMessage()}\n")
            except (OSError, ValueError):  # a closed stderr must not stop the job
                self.handleError(record)


log.addHandler(_Stderr())
log.propagate = False  # the root handler of a program may write to stdout
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
