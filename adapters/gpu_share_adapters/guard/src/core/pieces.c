/* PIECES_LOCK guards the lists and the tree. It is never held across a call of the driver. */
#include "core/pieces.h"

#include <search.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "core/table.h"
#include "platform/location.h"

typedef struct Mapping {
  LIST_ENTRY(Mapping) of_piece;
  Piece *piece;
  Address address;
  size_t size, offset;
  uint64_t readers, writers; /* a bit for each device */
  bool is_in_force;
} Mapping;

static LIST_HEAD(, Piece) pieces[MOST_DEVICES];
static void *mappings; /* a tsearch tree, by address */
static _Atomic uint64_t version; /* 0 in a process that has never had a piece */

uint64_t pieces_version(void) { return version; }
Piece *pieces_on(int index) { return LIST_FIRST(&pieces[index]); }

/* Ranges that overlap are equal, so a range finds some mapping that it touches. */
static int compare(const void *left, const void *right) {
  const Mapping *a = left, *b = right;
  return a->address + a->size <= b->address ? -1 : b->address + b->size <= a->address;
}

/* With the lock. */
static Mapping *mapping_in(Address address, size_t size) {
  Mapping **found = size ? tfind(&(Mapping){.address = address, .size = size}, &mappings, compare) : NULL;
  return found ? *found : NULL;
}

static Piece *piece_of(uint64_t handle) {
  Entry entry;
  return table_get(PIECE, handle, &entry) ? entry.owner : NULL;
}

int piece_create(const Device *device, uint64_t *handle, size_t size, const HandleProperties *properties, struct Block *block) {
  Piece *piece = malloc(sizeof *piece);
  if (!piece) return OUT_OF_MEMORY;
  *piece = (Piece){.properties = *properties, .size = bounded(size), .block = block, .references = 1, .is_on_card = true};
  bool is_entered = table_put((Entry){.kind = PIECE, .key = (uintptr_t)piece, .owner = piece});
  int result = is_entered ? real.cuMemCreate(&piece->handle, size, &properties->placement, 0) : OUT_OF_MEMORY;
  if (result != SUCCESS) {
    table_take(PIECE, (uintptr_t)piece, &(Entry){0});
    free(piece);
    return result;
  }
  lock(PIECES_LOCK);
  LIST_INSERT_HEAD(&pieces[device->index], piece, on_device);
  version++;
  unlock(PIECES_LOCK);
  *handle = (uintptr_t)piece;
  return SUCCESS;
}

static int drop(Piece *piece) {
  lock(PIECES_LOCK);
  bool is_last = !--piece->references;
  if (is_last) LIST_REMOVE(piece, on_device);
  version++;
  unlock(PIECES_LOCK);
  if (!is_last) return SUCCESS;
  table_take(PIECE, (uintptr_t)piece, &(Entry){0});
  int result = real.cuMemRelease(piece->handle);
  free(piece);
  return result;
}

int piece_release(uint64_t handle) {
  Piece *piece = piece_of(handle);
  return piece ? drop(piece) : real.cuMemRelease(handle);
}

int piece_map(Address address, size_t size, size_t offset, uint64_t handle, uint64_t flags) {
  Piece *piece = piece_of(handle);
  int result = real.cuMemMap(address, size, offset, piece ? piece->handle : handle, flags);
  if (!piece || result != SUCCESS) return result;
  Mapping *mapping = malloc(sizeof *mapping);
  if (mapping) *mapping = (Mapping){.piece = piece, .address = address, .size = size, .offset = offset, .is_in_force = true};
  lock(PIECES_LOCK);
  bool is_entered = mapping && tsearch(mapping, &mappings, compare);
  if (is_entered) {
    LIST_INSERT_HEAD(&piece->mappings, mapping, of_piece);
    piece->references++;
    version++;
  }
  unlock(PIECES_LOCK);
  if (is_entered) return SUCCESS;
  free(mapping);
  real.cuMemUnmap(address, size);
  return OUT_OF_MEMORY;
}

/* The range stays the caller's, so nobody maps it before its records are gone. */
int piece_unmap(Address address, size_t size) {
  int result = real.cuMemUnmap(address, size);
  while (result == SUCCESS && version) {
    lock(PIECES_LOCK);
    Mapping *mapping = mapping_in(address, size);
    if (mapping) {
      tdelete(mapping, &mappings, compare);
      LIST_REMOVE(mapping, of_piece);
    }
    unlock(PIECES_LOCK);
    if (!mapping) break;
    drop(mapping->piece);
    free(mapping);
  }
  return result;
}

/* With the lock. We record only the access of devices to whole mappings. Any other kind could not be restored after a
 * swap, so the piece must then stay on the card. */
static void note_access(Address start, Address end, const Access *access) {
  Mapping *mapping = start < end ? mapping_in(start, end - start) : NULL;
  if (!mapping) return;
  bool is_a_device = access->location.type == LOCATION_DEVICE && (unsigned)access->location.id < MOST_DEVICES;
  uint64_t bit = is_a_device ? (uint64_t)1 << access->location.id : 0;
  mapping->readers = access->flags == MAY_READ ? mapping->readers | bit : mapping->readers & ~bit;
  mapping->writers = access->flags == MAY_WRITE ? mapping->writers | bit : mapping->writers & ~bit;
  mapping->piece->is_fixed |= !is_a_device || mapping->address < start || mapping->address + mapping->size > end;
  note_access(start, mapping->address, access);
  note_access(mapping->address + mapping->size, end, access);
}

int piece_set_access(Address address, size_t size, const Access *access, size_t count) {
  int result = real.cuMemSetAccess(address, size, access, count);
  if (result != SUCCESS || !version) return result;
  lock(PIECES_LOCK);
  for (size_t i = 0; i < count; i++) note_access(address, address + size, &access[i]);
  version++;
  unlock(PIECES_LOCK);
  return result;
}

/* `readers` and `writers` have a bit for each device. Returns the number of entries. */
static size_t list_access(Access access[MOST_DEVICES], uint64_t readers, uint64_t writers) {
  size_t count = 0;
  for (uint64_t left = readers | writers; left; left &= left - 1) {
    int index = __builtin_ctzll(left);
    access[count++] = (Access){{LOCATION_DEVICE, index}, writers >> index & 1 ? MAY_WRITE : MAY_READ};
  }
  return count;
}

int piece_let_write(Address address, size_t size, uint64_t devices) {
  Access access[MOST_DEVICES];
  return piece_set_access(address, size, access, list_access(access, 0, devices));
}

/* The driver gives no handle for memory from cuMemAlloc, so we give none for a piece that backs such memory. */
int piece_retain(uint64_t *handle, void *address) {
  lock(PIECES_LOCK);
  Mapping *mapping = handle ? mapping_in((uintptr_t)address, 1) : NULL;
  Piece *piece = mapping && !mapping->piece->block ? mapping->piece : NULL;
  if (piece) piece->references++;
  unlock(PIECES_LOCK);
  if (piece) *handle = (uintptr_t)piece;
  return piece ? SUCCESS : mapping ? INVALID_VALUE : real.cuMemRetainAllocationHandle(handle, address);
}

uint64_t piece_translate(uint64_t handle, bool fixes) {
  Piece *piece = piece_of(handle);
  if (!piece) return handle;
  lock(PIECES_LOCK);
  piece->is_fixed |= fixes;
  version++;
  unlock(PIECES_LOCK);
  return piece->handle;
}

struct Block *piece_block_at(Address address) {
  if (!version) return NULL;
  lock(PIECES_LOCK);
  Mapping *mapping = mapping_in(address, 1);
  struct Block *block = mapping ? mapping->piece->block : NULL;
  unlock(PIECES_LOCK);
  return block;
}

Address piece_address(const Piece *piece) {
  Mapping *mapping;
  LIST_FOREACH(mapping, &piece->mappings, of_piece)
    if (!piece->is_fixed && bounded(mapping->size) == piece->size && mapping->writers >> piece->properties.placement.location.id & 1)
      return mapping->address;
  return 0;
}

Bytes pieces_movable(int index) {
  Bytes sum = 0;
  lock(PIECES_LOCK);
  for (Piece *piece = pieces_on(index); piece; piece = LIST_NEXT(piece, on_device))
    if (piece->is_on_card && piece_address(piece)) sum += piece->size;
  unlock(PIECES_LOCK);
  return sum;
}

int piece_take_off(Piece *piece) {
  int result;
  Mapping *mapping;
  LIST_FOREACH(mapping, &piece->mappings, of_piece) {
    if (mapping->is_in_force && (result = real.cuMemUnmap(mapping->address, mapping->size))) return result;
    mapping->is_in_force = false;
  }
  if (piece->is_on_card && (result = real.cuMemRelease(piece->handle))) return result;
  piece->is_on_card = false;
  return SUCCESS;
}

static int give_access(const Mapping *mapping) {
  Access access[MOST_DEVICES];
  size_t count = list_access(access, mapping->readers, mapping->writers);
  return count ? real.cuMemSetAccess(mapping->address, mapping->size, access, count) : SUCCESS;
}

int piece_put_back(Piece *piece) {
  int result;
  Mapping *mapping;
  if (!piece->is_on_card && (result = real.cuMemCreate(&piece->handle, (size_t)piece->size, &piece->properties.placement, 0))) return result;
  piece->is_on_card = true;
  LIST_FOREACH(mapping, &piece->mappings, of_piece) {
    if (!mapping->is_in_force && (result = real.cuMemMap(mapping->address, mapping->size, mapping->offset, piece->handle, 0))) return result;
    mapping->is_in_force = true;
    if ((result = give_access(mapping))) return result;
  }
  return SUCCESS;
}

/* Another thread may have been halfway through a change, so the old records are left, not freed. */
void pieces_after_fork(void) {
  memset(pieces, 0, sizeof pieces);
  mappings = NULL;
  version = 0;
}
