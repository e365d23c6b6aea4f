/* Sizes. They are signed and bounded, so that sums and differences of them cannot overflow. */
#pragma once
#include <stdint.h>

typedef int64_t Bytes;

#define MIB ((Bytes)1 << 20)
#define PAGE (2 * MIB)   /* the driver takes device memory in these steps */
#define CHUNK (32 * MIB) /* and memory for pools and graphs in these */
#define LARGEST ((Bytes)1 << 52)
#define UNLIMITED ((Bytes)1 << 60)

static inline Bytes lower(Bytes a, Bytes b) { return a < b ? a : b; }
static inline Bytes higher(Bytes a, Bytes b) { return a > b ? a : b; }
static inline Bytes bounded(uint64_t size) { return size < (uint64_t)LARGEST ? (Bytes)size : LARGEST; }
static inline Bytes round_up(uint64_t size, Bytes step) { return (bounded(size) + step - 1) / step * step; }

static inline Bytes product(uint64_t a, uint64_t b) {
  uint64_t result;
  return __builtin_mul_overflow(a, b, &result) ? LARGEST : bounded(result);
}
