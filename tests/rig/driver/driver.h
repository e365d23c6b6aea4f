/* What the files of the simulated libcuda share. Handles are pointers to these structures. */
#pragma once
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "../board/board.h"

enum {
  OK = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NOT_INITIALIZED = 3,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  INVALID_CONTEXT = 201,
  NOT_FOUND = 500,
  NOT_SUPPORTED = 801,
};
#define DRIVER_VERSION 13000
#define GRANULE (2 * MIB)

typedef struct {
  int device, references;
  unsigned flags;
  size_t overhead;    /* the context itself and its modules */
  size_t heap;        /* the part of that which cuCtxSetLimit asked for */
  size_t stack;       /* bytes for each resident thread */
  size_t small_bytes; /* blocks of up to 1 MiB, which share granules */
} Context;

typedef struct {
  int device, destroyed; /* device -1: a pool of host memory */
  size_t used, reserved, used_high, reserved_high, threshold, max_size;
} Pool;

typedef struct {
  Context *context;
  int capturing;
} Stream;

typedef enum { BLOCK_DEVICE, BLOCK_POOLED, BLOCK_MANAGED, BLOCK_HOST, BLOCK_MAPPED, BLOCK_IMPORTED } BlockKind;

typedef struct Block {
  char *address;
  size_t size;
  BlockKind kind;
  int device;
  Context *context; /* the block ends with this context; NULL if it outlives contexts */
  void *owner;      /* the pool or the physical handle */
  struct Block *previous, *next;
} Block;

/* An entry point that succeeds and does nothing. */
#define NOTHING(name) int name(void) { return OK; }
/* An entry point that answers through its first argument. */
#define ANSWERS(name, type, value) int name(type *out) { *out = (value); return OK; }
/* A second exported name, for the per-thread-stream and versioned forms of a call. */
#define ALIAS(name, target) extern __typeof(target) name __attribute__((alias(#target)));
/* Holds the driver's one recursive mutex to the end of the enclosing block. */
#define LOCKED __attribute__((cleanup(sim_unlock), unused)) int locked_ = sim_lock()

static inline size_t round_up(size_t size, size_t step) { return (size + step - 1) / step * step; }

int cuDeviceGetAttribute(int *out, int attribute, int device);
int cuCtxSetLimit(int limit, size_t size);

#pragma GCC visibility push(hidden)
/* devices.c. A device is a visible ordinal; a card is an index on the board. */
int sim_lock(void);
void sim_unlock(int *);
int sim_started(void);
int sim_check_device(int device);
int sim_card(int device);
int sim_book(int device, int64_t bytes); /* 0 when the card has no room; negative bytes give back */
int sim_log(const char *call, int device, size_t bytes, int result);

/* contexts.c */
Context *sim_context(void); /* the thread's current context, or NULL */
int sim_check_context(void);
int sim_device(void); /* of the current context, or -1 */

/* blocks.c: addresses only, no booking. Call with the mutex held. */
char *sim_map(size_t size);
Block *sim_block_add(Block shape); /* gives it memory unless it has an address */
Block *sim_block_at(const void *address);
Block *sim_blocks(void);
void sim_block_remove(Block *block);

/* memory.c */
int sim_allocate(const char *call, void **out, size_t size); /* plain device memory in the current context */
int sim_free(const char *call, void *address);
void sim_free_context_memory(Context *context);

/* pools.c */
void sim_pool_return(Pool *pool, size_t size);
void sim_pools_synchronize(void);

/* graphs.c */
int sim_spoil_capture(void); /* for calls that are illegal while a stream is being captured */
int sim_capture_allocation(void **out, size_t size, int device);

/* streams.c */
Context *sim_stream_context(Stream *stream);
#pragma GCC visibility pop
