/* Starting the library, and the two calls that ../_library.py makes. */
#include <stdio.h>

#include "budget.h"
#include "caches.h"
#include "table.h"

typedef struct { int64_t total, limit, used, job_used, job_limit, measured, refusals; } State; /* -1 is none */

EXPORT int gpu_share_configure_v1(void);
EXPORT int gpu_share_state_v1(int index, State *state);

static void after_fork(void) {
  table_after_fork();
  devices_after_fork();
}

__attribute__((constructor)) static void start(void) {
  driver_open();
  pthread_atfork(NULL, NULL, after_fork);
  if (!config_read()) fputs("gpu-share: this process is not capped: its limits come from another version of gpu-share\n", stderr);
}

int gpu_share_configure_v1(void) {
  if (!config_read()) return -1;
  devices_visit(pool_renew);
  return 0;
}

int gpu_share_state_v1(int index, State *state) {
  Device *device = device_lock(index);
  if (!device) return -1;
  budget_measure(device);
  Bytes used = budget_used(device), least_room = UNLIMITED;
  *state = (State){device->total, device_is_capped(device) ? device->limits.cap : -1, used, -1, -1, device->measured,
                   (int64_t)device->refusals};
  for (int i = 0; i < device->limits.job_count; i++) {
    Bytes limit = device->limits.jobs[i].limit, job_used = used + job_others(device->jobs[i]).held;
    if (limit - job_used >= least_room) continue;
    least_room = limit - job_used;
    state->job_used = job_used;
    state->job_limit = limit;
  }
  device_unlock(device);
  return 0;
}
