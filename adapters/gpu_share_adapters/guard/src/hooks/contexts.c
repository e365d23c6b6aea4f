/* Contexts: they cost memory themselves, and take their allocations with them when they go. */
#include <inttypes.h>
#include <stdio.h>

#include "core/attendant.h"
#include "core/budget.h"
#include "core/caches.h"
#include "core/context.h"
#include "core/kernels.h"
#include "core/table.h"
#include "hooks/hooks.h"
#include "platform/nvml.h"

/* The guess may be too high, so at most the cap is claimed. The claim then fails only if the job's other processes
 * have left no room. */
static bool claim_context(Device *device) {
  Bytes guess = device->limits.overhead > 0 ? lower(device->limits.overhead, device->context_guess) : device->context_guess;
  for (Job *job = device->joined; job; job = job->next) guess = job_context(job) ?: guess;
  if (!budget_claim(device, lower(guess, device->limits.cap))) return false;
  if (device_is_capped(device)) nvml_start(device->uuid);
  device_count_unsized(device, 1);
  return true;
}

/* The driver grows the stacks again for a kernel that says what it needs. */
static void make_lean(Device *device, Handle context) {
  if (real.cuCtxPushCurrent_v2(context) != SUCCESS) return;
  real.cuCtxSetLimit(LIMIT_STACK, 0);
  real.cuCtxPopCurrent_v2(&context);
  device->first_context = 0;
  if (device_is_capped(device)) measure_all(device);
}

static bool confirm_context(Device *device, Bytes used, Handle context) {
  pool_renew(device);
  contexts_made++;
  attendant_start(gate_review);
  bool fits = budget_confirm(device, used);
  for (Job *job = device->joined; job && !used && device->measured; job = job->next) job_note_context(job, device->first_context);
  if (!fits && !used && device_used(device) > device->limits.cap)
    fprintf(stderr, "gpu-share: the cap of %" PRId64 " MiB on GPU %d is below the %" PRId64 " MiB that a context %s\n",
            device->limits.cap / MIB, device->index, round_up((uint64_t)device_used(device), MIB) / MIB,
            device->measured ? "takes there; raise it" : "is taken to need, as NVML does not tell; raise it, or set GPU_SHARE_OVERHEAD");
  if (fits && device->limits.lean) make_lean(device, context);
  return fits;
}

int cuDevicePrimaryCtxRetain(Handle *context, int index) {
  Device *device = driver_primary_is_active(index) ? NULL : device_lock(index);
  if (!device) return real.cuDevicePrimaryCtxRetain(context, index);
  bool is_new = !driver_primary_is_active(index); /* another thread may have been first */
  if (is_new && !claim_context(device)) return device_unlock_with(device, budget_refuse(device));
  Bytes used = device_used(device);
  int result = budget_note_answer(device, UNKNOWN_SIZE, real.cuDevicePrimaryCtxRetain(context, index));
  if (is_new && result == SUCCESS && !confirm_context(device, used, *context)) {
    cuDevicePrimaryCtxRelease_v2(index);
    result = budget_refuse(device);
  }
  if (is_new) device_count_unsized(device, -1);
  return device_unlock_with(device, result);
}

int cuDevicePrimaryCtxRelease(int index) { return context_end_primary(real.cuDevicePrimaryCtxRelease, index); }
int cuDevicePrimaryCtxRelease_v2(int index) { return context_end_primary(real.cuDevicePrimaryCtxRelease_v2, index); }
int cuDevicePrimaryCtxReset(int index) { return context_end_primary(real.cuDevicePrimaryCtxReset, index); }
int cuDevicePrimaryCtxReset_v2(int index) { return context_end_primary(real.cuDevicePrimaryCtxReset_v2, index); }

static int created(Device *device, int result, const Handle *context) {
  if (!device) return result;
  budget_note_answer(device, UNKNOWN_SIZE, result);
  if (result == SUCCESS && table_put((Entry){.kind = CONTEXT, .key = (uintptr_t)*context, .device = (uint8_t)device->index})) {
    Bytes used = device_used(device);
    device->created_contexts++;
    if (!confirm_context(device, used, *context)) {
      cuCtxDestroy_v2(*context);
      result = budget_refuse(device);
    }
  }
  device_count_unsized(device, -1);
  return device_unlock_with(device, result);
}

int cuCtxCreate_v2(Handle *context, unsigned flags, int index) {
  Device *device = device_lock(index);
  if (device && !claim_context(device)) return device_unlock_with(device, budget_refuse(device));
  return created(device, real.cuCtxCreate_v2(context, flags, index), context);
}

int cuCtxCreate_v3(Handle *context, void *affinities, int count, unsigned flags, int index) {
  Device *device = device_lock(index);
  if (device && !claim_context(device)) return device_unlock_with(device, budget_refuse(device));
  return created(device, real.cuCtxCreate_v3(context, affinities, count, flags, index), context);
}

int cuCtxCreate_v4(Handle *context, void *parameters, unsigned flags, int index) {
  Device *device = device_lock(index);
  if (device && !claim_context(device)) return device_unlock_with(device, budget_refuse(device));
  return created(device, real.cuCtxCreate_v4(context, parameters, flags, index), context);
}

static int destroy(int (*call)(Handle), Handle context) {
  Entry entry;
  if (!context_withdraw(context, &entry)) return call(context);
  Device *device = device_lock(entry.device);
  int result = call(context);
  if (result == SUCCESS) {
    device->created_contexts--;
    context_forget(device, context);
  } else {
    table_put(entry);
  }
  device_unlock(device);
  return result;
}

int cuCtxDestroy_v2(Handle context) { return destroy(real.cuCtxDestroy_v2, context); }
/* PyCUDA ends its contexts with this older call. */
int cuCtxDetach(Handle context) { return destroy(real.cuCtxDetach, context); }
