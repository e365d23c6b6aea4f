"""How long a job waits for its room before it starts."""

from gpu_share._job.spec import JobSpec
from gpu_share._ledger import Reservation, Ticket


def for_room(ticket: Ticket, spec: JobSpec) -> Reservation:
    """The job's reservation. Raises NoRoomError."""
    return ticket.wait(spec.settings.reserve_timeout if spec.timeout is None else spec.timeout)
