/* Reaching the driver, choosing a device, and errors. */
#include <dlfcn.h>

#include "runtime.h"

static __thread int last_error;
static void *contexts[MAX_DEVICES];

static int unsupported(void) { return NOT_SUPPORTED; }

Entry runtime_entry(const char *name, int version, uint64_t flags) {
  static int (*look_up)(const char *, Entry *, int, uint64_t, int *);
  if (!look_up) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver || !(look_up = dlsym(driver, "cuGetProcAddress_v2"))) return unsupported;
  }
  Entry entry = NULL;
  look_up(name, &entry, version, flags, NULL);
  return entry ?: unsupported;
}

int runtime_result(int result) {
  if (result) last_error = result;
  return result;
}

int runtime_start(void) { return DRIVER(cuInit, 0); }

int cudaSetDevice(int device) {
  unsigned flags;
  int active, result = runtime_start() ?: DRIVER(cuDevicePrimaryCtxGetState, device, &flags, &active);
  if (!result && !(active && contexts[device])) result = DRIVER(cuDevicePrimaryCtxRetain, &contexts[device], device);
  return runtime_result(result ?: DRIVER(cuCtxSetCurrent, contexts[device]));
}

/* The current device is that of the driver's current context, whoever set it. */
int runtime_enter(void) {
  int device;
  return DRIVER(cuCtxGetDevice, &device, NULL) ? cudaSetDevice(0) : OK;
}

int cudaGetDevice(int *device) {
  if (runtime_start() || DRIVER(cuCtxGetDevice, device, NULL)) *device = 0;
  return runtime_result(runtime_start());
}

int runtime_load_once(char *loaded) {
  int device, result = runtime_enter() ?: cudaGetDevice(&device);
  void *module;
  if (result || __atomic_exchange_n(&loaded[device], 1, __ATOMIC_RELAXED)) return result;
  result = DRIVER(cuLibraryLoadData, &module, NULL);
  loaded[device] = !result;
  return result;
}

int cudaGetDeviceCount(int *count) {
  *count = 0;
  return runtime_result(runtime_start() ?: DRIVER(cuDeviceGetCount, count));
}

int cudaDeviceSynchronize(void) { return IN_CONTEXT(cuCtxSynchronize, NULL); }

int cudaDeviceReset(void) {
  int device;
  return cudaGetDevice(&device) ?: DRIVER(cuDevicePrimaryCtxReset, device);
}

int cudaGetDriverEntryPointByVersion(const char *name, Entry *out, unsigned version, uint64_t flags, int *status) {
  *out = runtime_entry(name, version, flags);
  if (status) *status = OK;
  return OK;
}

int cudaGetDriverEntryPoint(const char *name, Entry *out, uint64_t flags, int *status) {
  return cudaGetDriverEntryPointByVersion(name, out, RUNTIME_VERSION, flags, status);
}

int cudaDriverGetVersion(int *version) { return DRIVER(cuDriverGetVersion, version); }
ANSWERS(cudaRuntimeGetVersion, int, RUNTIME_VERSION)

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
  int result = last_error;
  last_error = OK;
  return result;
}

const char *cudaGetErrorString(int code) {
  const char *text = "no driver";
  DRIVER(cuGetErrorString, code, &text);
  return text;
}

const char *cudaGetErrorName(int code) {
  return code == OK ? "cudaSuccess" : code == OUT_OF_MEMORY ? "cudaErrorMemoryAllocation" : "cudaErrorUnknown";
}
