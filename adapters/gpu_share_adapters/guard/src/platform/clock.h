#pragma once
#include <stdint.h>
#include <time.h>

#define MILLISECOND ((int64_t)1000000)
#define SECOND (1000 * MILLISECOND)

/* Nanoseconds on a clock that only goes forward. */
static inline int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

/* Nanoseconds since 1970, for other processes to read. */
static inline int64_t wall_time(void) {
  struct timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  return time.tv_sec * SECOND + time.tv_nsec;
}

/* A cheaper clock for telling very short spans from long ones. A tick is between 0.2 and 1 ns. */
static inline int64_t ticks(void) {
#ifdef __x86_64__
  return (int64_t)__builtin_ia32_rdtsc();
#else
  return now();
#endif
}
