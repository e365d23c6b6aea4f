"""Jobs that more memory or more time would not help."""

import shlex
import sys

from gpu_share._inprocess.diagnosis import OWN_LIMIT


def test_retrying_stops_at_a_fraction_that_the_program_sets(batches):
    code = "import torch; torch.cuda.set_per_process_memory_fraction(0.05); torch.empty(600 << 18, device='cuda')"
    at = batches()
    (job,) = at.jobs(
        [shlex.join([sys.executable, "-c", code])], "--memory", "2GiB", "--retry-oom", framework="torch"
    )
    assert OWN_LIMIT in (at.folder / job["log"]).read_text()
    assert job["attempts"] == 1
    assert "the program sets a lower memory limit itself" in job["reason"]
