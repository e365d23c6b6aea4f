#include "core/durations.h"

#include <stdatomic.h>

enum { INDEX_BITS = 13 };
#define GOLDEN_RATIO 0x9E3779B97F4A7C15u

/* The upper half of an entry tells its kind from others with the same index, and the lower half is the duration. */
static _Atomic uint64_t table[1 << INDEX_BITS];

static _Atomic uint64_t *entry_of(uint64_t kind) { return &table[kind >> (64 - INDEX_BITS)]; }
static uint64_t tag_of(uint64_t kind) { return kind << INDEX_BITS >> 32; }

uint64_t durations_kind(Handle work, uint64_t blocks) {
  return ((uintptr_t)work * 64 + (unsigned)__builtin_clzll(blocks | 1)) * GOLDEN_RATIO | 1;
}

int64_t durations_of(uint64_t kind) {
  uint64_t entry = atomic_load_explicit(entry_of(kind), memory_order_relaxed);
  return entry >> 32 == tag_of(kind) ? (uint32_t)entry : 0;
}

/* One measurement may include another process's time slice, so it is averaged with the earlier ones. */
void durations_note(uint64_t kind, int64_t taken) {
  int64_t mean = ((durations_of(kind) ?: taken) + taken) / 2;
  atomic_store_explicit(entry_of(kind), tag_of(kind) << 32 | (uint32_t)mean, memory_order_relaxed);
}
