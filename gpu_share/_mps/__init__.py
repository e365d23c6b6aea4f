"""The private MPS daemon of `--mps`: one for each user and card, for as long as a job needs it.

    joining.py   a job finds the daemon or has one started, or learns why it cannot
    keeper.py    the helper beside each daemon, which starts it, notices its faults and ends it
    watch.py     what a job's supervisor makes of the daemon, ours or not
    daemon.py    the daemon's folder, through which they all talk

`_os/mps.py` speaks to NVIDIA's control program, and the guard's `core/mps.c` makes a process a client.
"""
