/* Stream-ordered allocation, and the calls that make, change and shrink pools. */
#include <stdatomic.h>

#include "core/budget.h"
#include "core/caches.h"
#include "core/table.h"
#include "hooks/hooks.h"
#include "platform/clock.h"
#include "platform/location.h"

/* Taking memory from the card needs a system call and lasts 40 us or more. A call that returns within this many
 * ticks took none, and reading the clock is cheaper than asking for the pool's size. */
enum { NO_GROWTH_TICKS = 3000 };

typedef struct {
  Address *address;
  size_t size;
  Handle pool, stream; /* no pool means the current one of the stream's device */
  bool per_thread;
} Request;

static atomic_bool watch_shrinking; /* a job has to be told, or an abandoned pool destroyed */

static Handle stream_of(const Request *r) { return r->per_thread ? PER_THREAD(r->stream) : r->stream; }

static int forward(const Request *r) {
  if (!r->pool) return (r->per_thread ? real.cuMemAllocAsync_ptsz : real.cuMemAllocAsync)(r->address, r->size, r->stream);
  return (r->per_thread ? real.cuMemAllocFromPoolAsync_ptsz : real.cuMemAllocFromPoolAsync)(r->address, r->size, r->pool, r->stream);
}

/* Lock the device of a pool. NULL for pools of host memory and those imported from another process. */
static Device *lock_pool(Handle handle, Pool **pool) {
  Entry entry;
  if (table_get(POOL, (uintptr_t)handle, &entry)) {
    *pool = entry.owner;
    return device_lock(entry.device);
  }
  SPARE_CAPTURES;
  int count = 0;
  real.cuDeviceGetCount(&count);
  for (int index = 0; index < count; index++) { /* a default pool, seen for the first time? */
    Handle candidate;
    if (real.cuDeviceGetDefaultMemPool(&candidate, index) != SUCCESS || candidate != handle) continue;
    Device *device = device_lock(index);
    if (!device) break;
    pool_current(device);
    *pool = device->default_pool;
    return device;
  }
  return NULL;
}

/* Near a limit, or when the pool must grow: is there room for what this request is likely to add? */
static bool claim_growth(Device *device, Pool *pool, const Request *request) {
  int capturing = 0;
  real.cuStreamIsCapturing(stream_of(request), &capturing);
  if (capturing) return true; /* it becomes a graph's node, which takes memory at the launch */
  pool_read(device, pool);
  Bytes idle = pool->reserved - pool_figure(pool, POOL_USED), growth = round_up(request->size, CHUNK);
  if (idle >= bounded(request->size) || budget_claim(device, growth)) return true;
  return idle >= CHUNK && budget_claim_again(device, growth, stream_of(request));
}

static int allocate(const Request *request) {
  Pool *pool = NULL;
  Device *device = request->pool ? lock_pool(request->pool, &pool) : device_lock(driver_stream_device(request->stream));
  if (!device) return forward(request);
  if (!request->pool) pool = pool_current(device);
  if (!pool || !device_is_capped(device)) {
    device_unlock(device);
    return forward(request);
  }
  Bytes size = bounded(request->size);
  bool warm = size <= pool->reserved && budget_claim_quickly(device, round_up(request->size, CHUNK));
  if (!warm && !claim_growth(device, pool, request)) return device_unlock_with(device, budget_refuse(device));
  Bytes reserved = pool->reserved, used = device_used(device);
  int64_t start = ticks();
  int result = forward(request);
  if (!warm || ticks() - start > NO_GROWTH_TICKS) pool_read(device, pool);
  if (pool->reserved > reserved) {
    if (device->shares_limit) watch_shrinking = true;
    if (!budget_confirm(device, used) && result == SUCCESS) { /* the idle memory was of no use to this stream */
      real.cuMemFreeAsync(*request->address, stream_of(request));
      caches_await(device, stream_of(request));
      caches_trim(device);
      return device_unlock_with(device, budget_refuse(device));
    }
  }
  return device_unlock_with(device, budget_note_answer(device, size, result));
}

int cuMemAllocAsync(Address *address, size_t size, Handle stream) {
  return allocate(&(Request){address, size, NULL, stream, false});
}

int cuMemAllocAsync_ptsz(Address *address, size_t size, Handle stream) {
  return allocate(&(Request){address, size, NULL, stream, true});
}

int cuMemAllocFromPoolAsync(Address *address, size_t size, Handle pool, Handle stream) {
  if (!pool) return real.cuMemAllocFromPoolAsync(address, size, pool, stream);
  return allocate(&(Request){address, size, pool, stream, false});
}

int cuMemAllocFromPoolAsync_ptsz(Address *address, size_t size, Handle pool, Handle stream) {
  if (!pool) return real.cuMemAllocFromPoolAsync_ptsz(address, size, pool, stream);
  return allocate(&(Request){address, size, pool, stream, true});
}

int cuMemPoolCreate(Handle *handle, const Placement *placement) {
  int result = real.cuMemPoolCreate(handle, placement);
  Device *device = result == SUCCESS ? device_lock(location_device(placement->location, placement->type)) : NULL;
  if (!device) return result;
  pool_add(device, *handle, placement->type == ALLOCATION_MANAGED);
  device_unlock(device);
  return result;
}

/* The driver has a default pool for each location and type, which a program can get only from these two calls. */
static int pool_found(int result, const Handle *handle, const Location *location, int type) {
  Device *device = result == SUCCESS && location ? device_lock(location_device(*location, type)) : NULL;
  if (!device) return result;
  pool_current(device);
  bool is_new = !table_get(POOL, (uintptr_t)*handle, &(Entry){0});
  Pool *pool = is_new ? pool_add(device, *handle, type == ALLOCATION_MANAGED) : NULL;
  if (pool) pool->is_default = true;
  return device_unlock_with(device, result);
}

int cuMemGetDefaultMemPool(Handle *handle, Location *location, int type) {
  return pool_found(real.cuMemGetDefaultMemPool(handle, location, type), handle, location, type);
}

int cuMemGetMemPool(Handle *handle, Location *location, int type) {
  return pool_found(real.cuMemGetMemPool(handle, location, type), handle, location, type);
}

/* A destroyed pool keeps its memory until its last allocation is freed, but can no longer be asked how
 * much. So we empty it as far as possible, and caches_read destroys it when nothing is left. */
int cuMemPoolDestroy(Handle handle) {
  Pool *pool = NULL;
  Device *device = lock_pool(handle, &pool);
  if (!device) return real.cuMemPoolDestroy(handle);
  int result = SUCCESS;
  Pool *current = pool_current(device);
  if (!pool || pool->is_default) {
    result = real.cuMemPoolDestroy(handle); /* for the driver's error */
  } else {
    if (pool == current && device->default_pool) cuDeviceSetMemPool(device->index, device->default_pool->handle);
    real.cuMemPoolSetAttribute(handle, POOL_THRESHOLD, &(uint64_t){0});
    real.cuMemPoolTrimTo(handle, 0);
    pool->abandoned = watch_shrinking = true;
    caches_read(device);
  }
  device_unlock(device);
  return result;
}

/* POOL_RETAIN outranks the threshold that a framework sets. */
int cuMemPoolSetAttribute(Handle handle, int attribute, void *value) {
  Pool *pool = NULL;
  Device *device = attribute == POOL_THRESHOLD && value ? lock_pool(handle, &pool) : NULL;
  if (!device) return real.cuMemPoolSetAttribute(handle, attribute, value);
  uint64_t retain = (uint64_t)device->limits.retain;
  bool ours = device->limits.retain >= 0 && (pool == pool_current(device) || pool == device->default_pool);
  device_unlock(device);
  return real.cuMemPoolSetAttribute(handle, attribute, ours ? &retain : value);
}

static int pool_changed(int result, int index) {
  Device *device = device_lock(index);
  if (!device) return result;
  pool_renew(device);
  device_unlock(device);
  return result;
}

int cuDeviceSetMemPool(int index, Handle pool) { return pool_changed(real.cuDeviceSetMemPool(index, pool), index); }

int cuMemSetMemPool(Location *location, int type, Handle pool) {
  int result = real.cuMemSetMemPool(location, type, pool);
  return pool_changed(result, location ? location_device(*location, type) : -1);
}

/* Pools shrink in these calls. The rest of the job must learn of it even if this process now goes idle. */
static int shrunk(int result) {
  if (watch_shrinking) devices_visit(caches_read);
  return result;
}

int cuMemPoolTrimTo(Handle pool, size_t keep) { return shrunk(real.cuMemPoolTrimTo(pool, keep)); }
int cuStreamSynchronize(Handle stream) { return shrunk(real.cuStreamSynchronize(stream)); }
int cuStreamSynchronize_ptsz(Handle stream) { return shrunk(real.cuStreamSynchronize_ptsz(stream)); }
int cuEventSynchronize(Handle event) { return shrunk(real.cuEventSynchronize(event)); }
int cuCtxSynchronize(void) { return shrunk(real.cuCtxSynchronize()); }
int cuCtxSynchronize_v2(Handle context) { return shrunk(real.cuCtxSynchronize_v2(context)); }
