/* Reaching the real driver, which is linked under another name. */
#include "platform/driver.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "platform/files.h"

struct Driver real;

static void *library;

int driver_lacks_it(void) { return NOT_SUPPORTED; }

void *driver_export(const char *symbol) {
  void *function = library ? dlsym(library, symbol) : NULL;
  if (!function) dlerror(); /* the program must not find our failed look-ups there */
  return function;
}

void driver_open(void) {
  library = dlopen(DRIVER_FILE, RTLD_LAZY | RTLD_NOLOAD);
#define FIND(symbol, ...) real.symbol = driver_export(#symbol) ?: (void *)driver_lacks_it;
  HOOKS(FIND) CALLS(FIND)
}

int driver_attribute(int device, int attribute) {
  int value;
  return real.cuDeviceGetAttribute(&value, attribute, device) == SUCCESS ? value : 0;
}

void driver_uuid(int device, uint8_t bytes[16], char text[37]) {
  memset(bytes, 0, 16);
  if (real.cuDeviceGetUuid_v2(bytes, device) != SUCCESS) real.cuDeviceGetUuid(bytes, device);
  for (int i = 0; i < 16; i++) text += sprintf(text, i >= 4 && i <= 10 && i % 2 == 0 ? "-%02x" : "%02x", bytes[i]);
}

int64_t driver_threads(int device) {
  return (int64_t)driver_attribute(device, DEVICE_PROCESSORS) * driver_attribute(device, DEVICE_PROCESSOR_THREADS);
}

Handle driver_context(void) {
  Handle context;
  return real.cuCtxGetCurrent(&context) == SUCCESS ? context : NULL;
}

int driver_device(void) {
  int device;
  return real.cuCtxGetDevice(&device) == SUCCESS ? device : -1;
}

int driver_stream_device(Handle stream) {
  static atomic_int devices;
  int device;
  if (!devices && real.cuDeviceGetCount(&device) == SUCCESS) devices = device;
  if (devices == 1) return 0;
  if ((uintptr_t)stream <= 2) return driver_device(); /* the default streams */
  if (real.cuStreamGetDevice(stream, &device) == SUCCESS) return device;
  Handle context; /* before CUDA 12.8 */
  if (real.cuStreamGetCtx(stream, &context) || real.cuCtxPushCurrent_v2(context)) return driver_device();
  device = driver_device();
  real.cuCtxPopCurrent_v2(&context);
  return device;
}

int driver_synchronize(Handle context) {
  SPARE_CAPTURES;
  if (real.cuCtxPushCurrent_v2(context) != SUCCESS) return SUCCESS; /* it was ended by a call that has no hook */
  int result = real.cuCtxSynchronize();
  real.cuCtxPopCurrent_v2(&context);
  return result;
}

bool driver_primary_is_active(int device) {
  unsigned flags;
  int active = 0;
  return real.cuDevicePrimaryCtxGetState(device, &flags, &active) == SUCCESS && active;
}

/* Retaining is the only way to learn the handle. */
Handle driver_primary(int device) {
  Handle context;
  if (!driver_primary_is_active(device) || real.cuDevicePrimaryCtxRetain(&context, device)) return NULL;
  real.cuDevicePrimaryCtxRelease_v2(device);
  return context;
}
