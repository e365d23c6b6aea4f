#include "core/backing.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "core/hindrance.h"
#include "core/measure.h"
#include "core/table.h"
#include "platform/location.h"

/* Each piece costs the driver a fraction of a millisecond, and a swap gives room back piece by piece. */
#define LARGEST_PIECE (128 * MIB)

static LIST_HEAD(, Block) blocks[MOST_DEVICES]; /* each under its device's lock */
static atomic_int put_off; /* blocks that were freed during a capture, and are still mapped */
/* peers[a][b] is the context on device b that has peer access to the blocks of device a. */
static _Atomic Handle peers[MOST_DEVICES][MOST_DEVICES];
static _Atomic uint64_t peer_devices[MOST_DEVICES];

static size_t span(const Block *block) { return (size_t)round_up(block->size, PAGE); }
static size_t piece_size(const Block *block, size_t at) { return (size_t)lower(bounded(span(block) - at), LARGEST_PIECE); }

static int give_access(const Block *block) {
  return piece_let_write(block->address, span(block), peer_devices[block->device] | (uint64_t)1 << block->device);
}

static int unmap(const Block *block) {
  SPARE_CAPTURES;
  int result = SUCCESS;
  for (size_t at = 0; at < span(block) && !result; at += LARGEST_PIECE)
    if (piece_block_at(block->address + at)) result = piece_unmap(block->address + at, piece_size(block, at));
  return result ?: real.cuMemAddressFree(block->address, span(block));
}

static bool map(Device *device, Block *block) {
  SPARE_CAPTURES;
  if (real.cuMemAddressReserve(&block->address, span(block), 0, 0, 0)) return false;
  HandleProperties properties = {.placement = {ALLOCATION_PINNED, 0, {LOCATION_DEVICE, device->index}}};
  int result = SUCCESS;
  for (size_t at = 0; at < span(block) && !result; at += LARGEST_PIECE) {
    size_t size = piece_size(block, at);
    uint64_t handle;
    if ((result = piece_create(device, &handle, size, &properties, block))) break;
    result = piece_map(block->address + at, size, 0, handle, 0);
    piece_release(handle);
  }
  if (!result && !give_access(block)) return true;
  unmap(block);
  return false;
}

/* A block is freed with its context, so we must see that context being destroyed. We do not see it for a green context. */
static bool is_followed(const Device *device, Handle context) {
  return context && (table_get(CONTEXT, (uintptr_t)context, &(Entry){0}) || context == driver_primary(device->index));
}

/* Small blocks share the driver's pages. A page for each would take far more than the program does alone. */
bool backing_allocate(Device *device, Address *address, size_t size) {
  if (!pieces_are_wanted(device) || !address || size <= PAGE / 2 || bounded(size) > device->total) return false;
  Block *block = malloc(sizeof *block);
  if (block) *block = (Block){.size = size, .context = driver_context(), .device = device->index};
  if (!block || !is_followed(device, block->context) || !map(device, block)) {
    free(block);
    return false;
  }
  LIST_INSERT_HEAD(&blocks[device->index], block, on_device);
  *address = block->address;
  return true;
}

/* Unlike cuMemFree, cuMemUnmap does not wait for the kernels that may use the memory. */
static int await_kernels(const Block *block) {
  int result = driver_synchronize(block->context);
  for (uint64_t left = peer_devices[block->device]; left && !result; left &= left - 1) {
    Handle peer = peers[block->device][__builtin_ctzll(left)];
    if (peer) result = driver_synchronize(peer);
  }
  return result;
}

/* With the device's lock. */
static int discard(Block *block) {
  int result = unmap(block);
  if (result != SUCCESS) return result;
  put_off -= block->is_freed;
  LIST_REMOVE(block, on_device);
  free(block);
  return SUCCESS;
}

/* cuCtxSynchronize would spoil a stream capture. So during one the block is only marked, and backing_collect frees it later. */
bool backing_free(Address address, int *result) {
  Block *block = piece_block_at(address);
  if (!block) return false;
  *result = INVALID_VALUE;
  if (block->address != address || block->is_freed) return true;
  bool may_wait = hindrance_hold_captures();
  *result = may_wait ? await_kernels(block) : SUCCESS;
  if (may_wait) hindrance_allow_captures();
  if (*result != SUCCESS) return true;
  Device *device = device_lock(block->device);
  if (may_wait) *result = discard(block);
  else put_off += block->is_freed = true;
  device_unlock(device);
  return true;
}

static void collect(Device *device) {
  for (Block *block = LIST_FIRST(&blocks[device->index]), *next; block; block = next) {
    next = LIST_NEXT(block, on_device);
    if (block->is_freed && !await_kernels(block)) discard(block);
  }
  if (device_is_capped(device)) measure_all(device); /* until now, those blocks were counted as overhead */
}

void backing_collect(void) {
  if (!put_off || !hindrance_hold_captures()) return;
  devices_visit(collect);
  hindrance_allow_captures();
}

/* The driver's peer access covers only its own plain allocations. */
int backing_admit_peer(Handle owner) {
  int index = driver_device(), result = SUCCESS;
  if (config_now()->idle != SWAP || index < 0 || index >= MOST_DEVICES || real.cuCtxPushCurrent_v2(owner)) return SUCCESS;
  Device *device = device_lock(driver_device());
  real.cuCtxPopCurrent_v2(&owner);
  if (!device) return SUCCESS;
  peers[device->index][index] = driver_context();
  peer_devices[device->index] |= (uint64_t)1 << index;
  Block *block;
  LIST_FOREACH(block, &blocks[device->index], on_device) result = result ?: give_access(block);
  return device_unlock_with(device, result);
}

void backing_forget(Device *device, Handle context) {
  for (Block *block = LIST_FIRST(&blocks[device->index]), *next; block; block = next) {
    next = LIST_NEXT(block, on_device);
    if (block->context == context) discard(block);
  }
  for (int owner = 0; owner < MOST_DEVICES; owner++)
    if (peer_devices[owner] && peers[owner][device->index] == context) peers[owner][device->index] = NULL;
}

void backing_after_fork(void) {
  memset(blocks, 0, sizeof blocks);
  for (int owner = 0; owner < MOST_DEVICES; owner++) peer_devices[owner] = 0;
  put_off = 0;
}
