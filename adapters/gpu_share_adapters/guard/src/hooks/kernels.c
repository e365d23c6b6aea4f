/* Modules, and the stacks and heap of kernels. Their cost shows only afterwards: it is measured, and the
 * call undone if it passed a limit. These calls may wait for running kernels, so no lock is held in them. */
#include "core/budget.h"

/* What the current device uses, or -1 if there is nothing to check. */
static Bytes use_now(void) {
  Device *device = device_lock(driver_device());
  if (!device) return -1;
  if (device_is_capped(device)) budget_measure(device);
  Bytes used = device_is_capped(device) ? device_used(device) : -1;
  device_unlock(device);
  return used;
}

static bool refused(Bytes before, int result) {
  Device *device = before >= 0 && result == SUCCESS ? device_lock(driver_device()) : NULL;
  if (!device) return false;
  bool fits = budget_confirm(device, before);
  if (!fits) budget_refuse(device);
  device_unlock(device);
  return !fits;
}

static int loaded(Bytes before, int result, const Handle *module) {
  if (!refused(before, result)) return result;
  cuModuleUnload(*module);
  return OUT_OF_MEMORY;
}

int cuModuleLoad(Handle *module, const char *path) {
  Bytes before = use_now();
  return loaded(before, real.cuModuleLoad(module, path), module);
}

int cuModuleLoadData(Handle *module, const void *image) {
  Bytes before = use_now();
  return loaded(before, real.cuModuleLoadData(module, image), module);
}

int cuModuleLoadDataEx(Handle *module, const void *image, unsigned count, int *options, void **values) {
  Bytes before = use_now();
  return loaded(before, real.cuModuleLoadDataEx(module, image, count, options, values), module);
}

int cuModuleLoadFatBinary(Handle *module, const void *image) {
  Bytes before = use_now();
  return loaded(before, real.cuModuleLoadFatBinary(module, image), module);
}

int cuModuleUnload(Handle module) {
  int result = real.cuModuleUnload(module);
  use_now();
  return result;
}

int cuCtxSetLimit(int limit, size_t value) {
  size_t old;
  Bytes before = real.cuCtxGetLimit(&old, limit) == SUCCESS ? use_now() : -1;
  int result = real.cuCtxSetLimit(limit, value);
  if (!refused(before, result)) return result;
  real.cuCtxSetLimit(limit, old);
  use_now();
  return OUT_OF_MEMORY;
}
