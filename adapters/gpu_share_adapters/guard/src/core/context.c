#include "core/context.h"

#include "core/arena.h"
#include "core/backing.h"
#include "core/backlog.h"
#include "core/kernels.h"
#include "core/measure.h"
#include "platform/clock.h"

/* The context that contexts_synchronize is waiting for. One from cuCtxCreate cannot be retained, so this keeps it alive:
 * we set `in_use` and then look it up in the table, while context_withdraw removes it from the table and then reads
 * `in_use`. So at least one of them sees the other. */
static _Atomic Handle in_use;

void context_forget(Device *device, Handle context) {
  Bytes plain = 0, managed = 0;
  table_take_owned(context, &plain, &managed);
  backing_forget(device, context);
  arena_forget(device->index, context);
  device->counted -= plain;
  device->managed -= managed;
  device->current_pool = NULL;
  device->largest_load = 0;
  kernels_forget();
  backlog_forget(device->index, context);
  if (device_is_capped(device)) measure_all(device);
}

int context_end_primary(int (*call)(int), int index) {
  Device *device = driver_primary_is_active(index) ? device_lock(index) : NULL;
  if (!device) return call(index);
  Handle context = driver_primary(device->index);
  int result = call(index);
  if (context && !driver_primary_is_active(index)) context_forget(device, context);
  device_unlock(device);
  return result;
}

int contexts_synchronize(void) {
  SPARE_CAPTURES;
  int failure = SUCCESS;
  for (uint64_t left = devices_in_use(); left; left &= left - 1) {
    int index = __builtin_ctzll(left);
    Handle context;
    if (!driver_primary_is_active(index) || real.cuDevicePrimaryCtxRetain(&context, index)) continue;
    int result = driver_synchronize(context);
    failure = failure ?: result;
    context_end_primary(real.cuDevicePrimaryCtxRelease_v2, index); /* the program may have let go of it meanwhile */
  }
  for (uint64_t key = 0; (key = table_key_after(CONTEXT, key)); in_use = NULL) {
    in_use = (Handle)key;
    int result = table_get(CONTEXT, key, &(Entry){0}) ? driver_synchronize((Handle)key) : SUCCESS;
    failure = failure ?: result;
  }
  return failure;
}

Handle context_on(const Device *device) {
  Handle primary = driver_primary(device->index);
  if (primary) return primary;
  Entry entry;
  for (uint64_t key = 0; (key = table_key_after(CONTEXT, key));)
    if (table_get(CONTEXT, key, &entry) && entry.device == device->index) return (Handle)key;
  return NULL;
}

bool context_withdraw(Handle context, Entry *entry) {
  if (!table_take(CONTEXT, (uintptr_t)context, entry)) return false;
  while (in_use == context) nanosleep(&(struct timespec){.tv_nsec = MILLISECOND}, NULL);
  return true;
}
