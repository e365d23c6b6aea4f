/* Virtual memory handles. Their memory lives until the last handle is released and the last mapping gone. */
#include <stdatomic.h>
#include <stdlib.h>

#include "budget.h"
#include "table.h"

/* The owner of one PHYSICAL entry for as long as a handle is held, and of a MAPPING entry per mapping. */
typedef struct { atomic_int handles, references; int device; Bytes size; } Memory;

static void drop(Memory *memory) {
  if (--memory->references) return;
  Device *device = device_lock(memory->device);
  device->counted -= memory->size;
  /* It may live on in an array or another process, and a measurement may have seen it go already. */
  if (device_is_capped(device)) budget_measure(device);
  device_unlock(device);
  free(memory);
}

static void add_handle(Memory *memory, uint64_t handle) {
  memory->references++;
  memory->handles++;
  table_put((Entry){.kind = PHYSICAL, .key = handle, .owner = memory});
}

int cuMemCreate(uint64_t *handle, size_t size, const Placement *placement, uint64_t flags) {
  Device *device = placement && placement->location.type == LOCATION_DEVICE ? device_lock(placement->location.id) : NULL;
  if (!device) return real.cuMemCreate(handle, size, placement, flags);
  if (!budget_claim(device, bounded(size))) return budget_refuse(device, bounded(size));
  int result = real.cuMemCreate(handle, size, placement, flags);
  Memory *memory = result == SUCCESS ? malloc(sizeof *memory) : NULL;
  if (memory) {
    *memory = (Memory){.device = device->index, .size = bounded(size)};
    device->counted += memory->size;
    add_handle(memory, *handle);
  }
  device_unlock(device);
  return result;
}

int cuMemRelease(uint64_t handle) {
  Entry entry;
  if (!table_get(PHYSICAL, handle, &entry)) return real.cuMemRelease(handle);
  Memory *memory = entry.owner;
  if (!--memory->handles) table_take(PHYSICAL, handle, &entry);
  int result = real.cuMemRelease(handle);
  if (result != SUCCESS) add_handle(memory, handle);
  drop(memory);
  return result;
}

int cuMemMap(Address address, size_t size, size_t offset, uint64_t handle, uint64_t flags) {
  Entry entry = {0};
  int result = real.cuMemMap(address, size, offset, handle, flags);
  if (result != SUCCESS) return result;
  /* Imported and host memory is entered too, without an owner, so that cuMemUnmap can step over it. */
  Memory *memory = table_get(PHYSICAL, handle, &entry) ? entry.owner : NULL;
  if (memory) memory->references++;
  table_put((Entry){.kind = MAPPING, .key = address, .size = bounded(size), .owner = memory});
  return result;
}

/* One call may undo several adjacent mappings. The range stays the caller's, so nobody maps it meanwhile. */
int cuMemUnmap(Address address, size_t size) {
  Entry entry;
  int result = real.cuMemUnmap(address, size);
  for (Address at = address; result == SUCCESS && at - address < size && table_take(MAPPING, at, &entry); at += (Address)entry.size)
    if (entry.owner) drop(entry.owner);
  return result;
}

int cuMemRetainAllocationHandle(uint64_t *handle, void *address) {
  Entry entry;
  int result = real.cuMemRetainAllocationHandle(handle, address);
  bool known = result == SUCCESS && (table_get(PHYSICAL, *handle, &entry) || table_get(MAPPING, (uintptr_t)address, &entry));
  if (known && entry.owner) add_handle(entry.owner, *handle);
  return result;
}
