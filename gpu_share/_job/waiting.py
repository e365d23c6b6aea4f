"""When a job waits for its room: before it starts, or when it starts CUDA."""

from gpu_share._job import control
from gpu_share._job.spec import JobSpec
from gpu_share._ledger import Reservation, Ticket


def for_room(ticket: Ticket, spec: JobSpec) -> Reservation | None:
    """The job's reservation. Raises NoRoomError."""
    if control.can_wait_later(spec):
        return ticket.poll(1.0)
    return ticket.wait(spec.settings.reserve_timeout if spec.timeout is None else spec.timeout)
