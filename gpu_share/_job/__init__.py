"""A job: a process and its descendants, under one control page and one reservation.

    job = admit(JobSpec(settings, "train.py"))      # admit.py, spec.py: waits for room if it must
    job.spawn(argv, foreground=True)                # or job.enter(), to make this process the job
    outcome = job.wait()

The detached supervisor and a job's first process import single modules from here, so this file imports nothing.
"""
