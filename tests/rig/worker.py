"""Talks to programs/worker.c."""

import select
import subprocess


class Worker:
    """A started worker, or a launcher that passes its pipes on to one. One request may be open at a time."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self.process = process

    def send(self, request: str) -> None:
        print(request, file=self.process.stdin, flush=True)

    def answer(self, timeout: float = 60) -> str | None:
        """The next line; None if none comes in time, and "" if the worker has ended."""
        waiting = select.poll()
        waiting.register(self.process.stdout, select.POLLIN)
        return self.process.stdout.readline().strip() if waiting.poll(timeout * 1000) else None

    def ask(self, request: str, timeout: float = 60) -> int:
        """The number in the answer to a request that must succeed."""
        self.send(request)
        answer = self.answer(timeout)
        assert (answer or "").startswith("ok "), f"{request!r} was answered with {answer!r}"
        return int(answer[3:])
