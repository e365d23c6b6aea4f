/* Virtual memory handles. Their memory lives until the last handle is released and the last mapping gone. */
#include <stdlib.h>

#include "core/budget.h"
#include "core/locks.h"
#include "core/pieces.h"
#include "core/table.h"
#include "hooks/hooks.h"
#include "platform/location.h"

/* The owner of one PHYSICAL entry for as long as a handle is held, and of a MAPPING entry per mapping.
 * VIRTUAL_LOCK makes a count and its entry change in one step. */
typedef struct { int handles, references, device; Bytes size; } Memory;

/* The owner of an entry, kept alive until `drop`; or NULL. */
static Memory *refer(Kind kind, uint64_t key) {
  Entry entry;
  lock(VIRTUAL_LOCK);
  Memory *memory = table_get(kind, key, &entry) ? entry.owner : NULL;
  if (memory) memory->references++;
  unlock(VIRTUAL_LOCK);
  return memory;
}

static void drop(Memory *memory) {
  lock(VIRTUAL_LOCK);
  bool last = !--memory->references;
  unlock(VIRTUAL_LOCK);
  if (!last) return;
  Device *device = device_lock(memory->device);
  device->counted -= memory->size;
  /* It may live on in an array or another process, and a measurement may have seen it go already. */
  if (device_is_capped(device)) measure_all(device);
  device_unlock(device);
  free(memory);
}

/* The handle takes over the caller's reference. */
static void add_handle(Memory *memory, uint64_t handle) {
  lock(VIRTUAL_LOCK);
  memory->handles++;
  table_put((Entry){.kind = PHYSICAL, .key = handle, .owner = memory});
  unlock(VIRTUAL_LOCK);
}

/* The caller takes over the handle's reference. */
static Memory *take_handle(uint64_t handle) {
  Entry entry;
  lock(VIRTUAL_LOCK);
  Memory *memory = table_get(PHYSICAL, handle, &entry) ? entry.owner : NULL;
  if (memory && !--memory->handles) table_take(PHYSICAL, handle, &entry);
  unlock(VIRTUAL_LOCK);
  return memory;
}

/* The driver's own handle is needed for the tiles of sparse arrays, and for what is newer than this guard. */
static int create(const Device *device, uint64_t *handle, size_t size, const Placement *placement, uint64_t flags) {
  const HandleProperties *properties = (const HandleProperties *)placement;
  bool is_piece = pieces_are_wanted(device) && handle && !flags && placement->type == ALLOCATION_PINNED &&
                  placement->location.type == LOCATION_DEVICE && !properties->usage && !properties->windows_metadata;
  return is_piece ? piece_create(device, handle, size, properties, NULL) : real.cuMemCreate(handle, size, placement, flags);
}

int cuMemCreate(uint64_t *handle, size_t size, const Placement *placement, uint64_t flags) {
  Device *device = placement ? device_lock(location_device(placement->location, placement->type)) : NULL;
  if (!device) return real.cuMemCreate(handle, size, placement, flags);
  if (!budget_claim(device, bounded(size))) return device_unlock_with(device, budget_refuse(device));
  int result = budget_note_answer(device, bounded(size), create(device, handle, size, placement, flags));
  Memory *memory = result == SUCCESS ? malloc(sizeof *memory) : NULL;
  if (memory) {
    *memory = (Memory){.references = 1, .device = device->index, .size = bounded(size)};
    device->counted += memory->size;
    device->has_handles = true;
    add_handle(memory, *handle);
  }
  device_unlock(device);
  return result;
}

int cuMemRelease(uint64_t handle) {
  Memory *memory = take_handle(handle);
  int result = piece_release(handle);
  if (memory && result == SUCCESS) drop(memory);
  else if (memory) add_handle(memory, handle);
  return result;
}

int cuMemMap(Address address, size_t size, size_t offset, uint64_t handle, uint64_t flags) {
  Memory *memory = refer(PHYSICAL, handle);
  int result = piece_map(address, size, offset, handle, flags);
  /* Imported and host memory is entered too, without an owner, so that cuMemUnmap can step over it. */
  if (result == SUCCESS) table_put((Entry){.kind = MAPPING, .key = address, .size = bounded(size), .owner = memory});
  else if (memory) drop(memory);
  return result;
}

/* One call may undo several adjacent mappings. The range stays the caller's, so nobody maps it meanwhile. */
int cuMemUnmap(Address address, size_t size) {
  Entry entry;
  int result = piece_unmap(address, size);
  for (Address at = address; result == SUCCESS && at - address < size && table_take(MAPPING, at, &entry); at += (Address)entry.size)
    if (entry.owner) drop(entry.owner);
  return result;
}

int cuMemRetainAllocationHandle(uint64_t *handle, void *address) {
  int result = piece_retain(handle, address);
  Memory *memory = result == SUCCESS ? refer(PHYSICAL, *handle) ?: refer(MAPPING, (uintptr_t)address) : NULL;
  if (memory) add_handle(memory, *handle);
  return result;
}

int cuMemSetAccess(Address address, size_t size, const Access *access, size_t count) { return piece_set_access(address, size, access, count); }

int cuMemGetAllocationPropertiesFromHandle(HandleProperties *properties, uint64_t handle) {
  return real.cuMemGetAllocationPropertiesFromHandle(properties, piece_translate(handle, false));
}
