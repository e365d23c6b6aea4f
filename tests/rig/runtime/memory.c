/* The runtime's memory calls, each passed to the driver. */
#include "runtime.h"

int cudaMalloc(void **out, size_t size) {
  *out = NULL;
  return size ? IN_CONTEXT(cuMemAlloc, out, size) : OK;
}

int cudaFree(void *address) { return IN_CONTEXT(cuMemFree, address); }
int cudaMallocManaged(void **out, size_t size, unsigned flags) { return IN_CONTEXT(cuMemAllocManaged, out, size, flags); }
int cudaHostAlloc(void **out, size_t size, unsigned flags) { return IN_CONTEXT(cuMemHostAlloc, out, size, flags); }
int cudaMallocHost(void **out, size_t size) { return cudaHostAlloc(out, size, 0); }
int cudaFreeHost(void *address) { return IN_CONTEXT(cuMemFreeHost, address); }
int cudaMemGetInfo(size_t *available, size_t *total) { return IN_CONTEXT(cuMemGetInfo, available, total); }
NOTHING(cudaHostRegister)
NOTHING(cudaHostUnregister)

int cudaMallocAsync(void **out, size_t size, void *stream) { return IN_CONTEXT(cuMemAllocAsync, out, size, stream); }
int cudaFreeAsync(void *address, void *stream) { return IN_CONTEXT(cuMemFreeAsync, address, stream); }
int cudaDeviceGetDefaultMemPool(void **out, int device) { return IN_CONTEXT(cuDeviceGetDefaultMemPool, out, device); }
int cudaDeviceGetMemPool(void **out, int device) { return IN_CONTEXT(cuDeviceGetMemPool, out, device); }
int cudaDeviceSetMemPool(int device, void *pool) { return IN_CONTEXT(cuDeviceSetMemPool, device, pool); }
int cudaMemPoolCreate(void **out, const void *properties) { return IN_CONTEXT(cuMemPoolCreate, out, properties); }
int cudaMemPoolDestroy(void *pool) { return IN_CONTEXT(cuMemPoolDestroy, pool); }
int cudaMemPoolTrimTo(void *pool, size_t keep) { return IN_CONTEXT(cuMemPoolTrimTo, pool, keep); }
int cudaMemPoolGetAttribute(void *pool, int name, void *out) { return IN_CONTEXT(cuMemPoolGetAttribute, pool, name, out); }
int cudaMemPoolSetAttribute(void *pool, int name, void *value) { return IN_CONTEXT(cuMemPoolSetAttribute, pool, name, value); }
NOTHING(cudaMemPoolSetAccess)

int cudaMallocFromPoolAsync(void **out, size_t size, void *pool, void *stream) {
  return IN_CONTEXT(cuMemAllocFromPoolAsync, out, size, pool, stream);
}

int cudaDeviceGetGraphMemAttribute(int device, int attribute, uint64_t *out) {
  *out = 0;
  return OK;
}
NOTHING(cudaDeviceSetGraphMemAttribute)

int cudaMemcpy(void *to, const void *from, size_t size) { return IN_CONTEXT(cuMemcpy, to, from, size); }
ALIAS(cudaMemcpyAsync, cudaMemcpy)
int cudaMemcpyPeerAsync(void *to, int target, const void *from, int source, size_t size) { return cudaMemcpy(to, from, size); }
int cudaMemset(void *to, int value, size_t size) { return IN_CONTEXT(cuMemsetD8, to, value, size); }
ALIAS(cudaMemsetAsync, cudaMemset)

typedef struct {
  int type, device;
  void *on_device, *on_host;
} PointerAttributes;

int cudaPointerGetAttributes(PointerAttributes *out, void *address) {
  enum { TYPE = 2, MANAGED = 8, ORDINAL = 9 };
  int managed = 0;
  *out = (PointerAttributes){.device = -2, .on_host = address};
  if (DRIVER(cuPointerGetAttribute, &out->type, TYPE, address)) return OK;
  DRIVER(cuPointerGetAttribute, &out->device, ORDINAL, address);
  DRIVER(cuPointerGetAttribute, &managed, MANAGED, address);
  if (managed) out->type = 3;
  out->on_device = address;
  return OK;
}
