/* Asking the frameworks of this process for memory that they only cache.
 *
 * A thread of theirs does the freeing, since the asking thread is deep inside their libraries. The wait is
 * bounded, and a cache is not asked while its own code, and so perhaps its lock, is on the asking stack.
 */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* Add a cache whose code is in libraries with `library` in their path, or NULL. Returns its bit's number, or -1. */
int shortage_add_cache(const char *library);
/* For the freeing thread: end the last request, then wait for the bits of the next. 0 when the time is up. */
uint64_t shortage_await(int milliseconds);

/* The caches that this thread may ask. */
uint64_t shortage_askable(void);
/* Call it with no device locked. False if the caches were not freed in time. */
bool shortage_ask(uint64_t caches);
/* The same for a thread of our own, which holds nobody's lock. */
void shortage_ask_all(void);
void shortage_after_fork(void);
