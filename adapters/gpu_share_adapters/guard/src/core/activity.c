#include "core/activity.h"

_Atomic uint64_t activity;
__thread Caller caller;

/* The child of a parked process stays closed: its copy of the driver is locked for good. */
void activity_after_fork(void) { activity &= CLOSED; }
