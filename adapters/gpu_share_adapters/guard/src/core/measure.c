#include "core/measure.h"

#include <unistd.h>

#include "core/caches.h"
#include "platform/clock.h"
#include "platform/nvml.h"

enum { FIRST_STACK = 1024, TRUSTED_COSTS = 100, LONGEST_TRUST_NS = 20000000 };

void measure_self(Device *device) {
  Bytes old_overhead = device->overhead;
  SPARE_CAPTURES;
  int contexts = device->created_contexts + driver_primary_is_active(device->index);
  if (contexts && !device->asked_nvml) device->asked_nvml = nvml_card(device->uuid, &device->nvml);
  int64_t start = now();
  Bytes shown = nvml_use(device->nvml, getpid());
  caches_read(device); /* after NVML: a pool that shrinks in between must make the figure too high, not too low */
  if (shown >= 0) {
    device->overhead = shown + device->swapped - device->counted;
    if (!device->first_context) device->first_context = higher(device->overhead, 1);
  } else {
    /* Libraries' kernels add about two thirds to a bare context. */
    Bytes overhead = device->limits.overhead >= 0 ? device->limits.overhead : device->context_guess * 5 / 3;
    size_t stack;
    if (driver_device() == device->index && real.cuCtxGetLimit(&stack, LIMIT_STACK) == SUCCESS)
      device->grown_stacks = (bounded(stack) - FIRST_STACK) * driver_threads(device->index);
    if (device->limits.overhead >= 0) device->grown_stacks = higher(device->grown_stacks, 0); /* the operator's figure stands */
    device->overhead = contexts ? overhead * contexts + device->grown_stacks : 0;
    device->first_context = 0;
  }
  device->measured = shown >= 0;
  device->maybe_unfreed = device->small_growth = 0;
  device->opened_page = false;
  device->measurements++;
  /* Calls that have no hook load code too, such as asking for a kernel's attributes. A small rise is taken for that. */
  device_excuse(device, higher(device->excused, lower(device->excused + device->overhead - old_overhead, measure_large_load(device))));
  /* Asking takes longer the more processes share the card; keep it to a hundredth of the time. */
  int64_t end = now();
  device->trusted_until = end + lower((end - start) * TRUSTED_COSTS, LONGEST_TRUST_NS);
}

void measure_reap(Device *device) {
  for (int i = 0; i < device->limits.job_count; i++) job_reap(device->jobs[i], device->nvml);
}

void measure_all(Device *device) {
  measure_self(device);
  measure_reap(device);
}
