/* Memory that can leave the card and come back at the same addresses. A piece is one handle of the driver's virtual
 * memory API, with its mappings.
 *
 * The driver's handle is a new one after each return, so the program gets the piece's address as its handle. The
 * functions that are named after the driver's calls take both kinds, and pass on what is not a piece.
 */
#pragma once
#include <sys/queue.h>

#include "core/device.h"

typedef struct Piece {
  LIST_ENTRY(Piece) on_device;
  LIST_HEAD(, Mapping) mappings;
  HandleProperties properties;
  Bytes size;
  struct Block *block; /* the plain allocation that it backs, if any; see backing.h */
  int references;      /* the program's handles, and the mappings */
  bool is_fixed;       /* something that we cannot follow uses it, so it must stay */
  bool is_on_card;
  uint64_t handle;     /* the driver's, while it is on the card */
  /* swap.c's. A piece that is OUT has its data only in host RAM, at `offset` in the arena. */
  enum { STAYS, UNSAVED, SAVING, SAVED, OUT } stage;
  Bytes offset;
} Piece;

/* Whether new memory on a locked device is to be made of pieces. */
static inline bool pieces_are_wanted(const Device *device) {
  return device->config->idle == SWAP && device->has_pieces && device->reserving_job && !device->limits.unified;
}

/* Takes a locked device. */
int piece_create(const Device *device, uint64_t *handle, size_t size, const HandleProperties *properties, struct Block *block);
int piece_release(uint64_t handle);
int piece_map(Address address, size_t size, size_t offset, uint64_t handle, uint64_t flags);
int piece_unmap(Address address, size_t size);
int piece_set_access(Address address, size_t size, const Access *access, size_t count);
int piece_retain(uint64_t *handle, void *address);
/* piece_set_access for reading and writing. `devices` has a bit for each device. */
int piece_let_write(Address address, size_t size, uint64_t devices);

/* The driver's handle for one of the program's. With `fixes` the piece stays on the card from now on. */
uint64_t piece_translate(uint64_t handle, bool fixes);
/* The plain allocation that is mapped at an address, or NULL. */
struct Block *piece_block_at(Address address);
/* The bytes on a device that could leave it now. */
Bytes pieces_movable(int index);
/* Counts every change that the program makes to pieces. */
uint64_t pieces_version(void);
void pieces_after_fork(void);

/* The rest is for a closed gate, when no other thread changes pieces. */
Piece *pieces_on(int index);
#define FOR_EACH_PIECE(piece, device) for (Piece *piece = pieces_on((device)->index); piece; piece = LIST_NEXT(piece, on_device))
/* An address at which its own device can read and write all of it, or 0 if it cannot be moved. */
Address piece_address(const Piece *piece);
/* Neither copies data. Both can be tried again after a failure, and either undoes a half-done call of the other. */
int piece_take_off(Piece *piece);
int piece_put_back(Piece *piece);
