#include "core/shortage.h"

#include <errno.h>
#include <execinfo.h>
#include <link.h>
#include <pthread.h>
#include <string.h>
#include <time.h>

#include "platform/python.h"

enum { MOST_CACHES = 64, MOST_FRAMES = 64, PATIENCE_MS = 5000 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static const char *libraries[MOST_CACHES];
static _Atomic int cache_count;
static uint64_t wanted, begun, ended; /* bits, and the rounds of freeing */
static bool overdue;                  /* somebody has given up on this round, so others need not wait for it */
static __thread bool is_freeing_thread;

static struct timespec in_milliseconds(int milliseconds) {
  struct timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  int64_t nanoseconds = time.tv_nsec + (int64_t)milliseconds * 1000000;
  return (struct timespec){time.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
}

int shortage_add_cache(const char *library) {
  backtrace(&(void *){NULL}, 1); /* its first call loads a library */
  pthread_mutex_lock(&lock);
  int bit = cache_count < MOST_CACHES ? cache_count : -1;
  if (bit >= 0) {
    libraries[bit] = library ? strdup(library) : NULL;
    cache_count++;
  }
  pthread_mutex_unlock(&lock);
  return bit;
}

uint64_t shortage_await(int milliseconds) {
  struct timespec deadline = in_milliseconds(milliseconds);
  is_freeing_thread = true;
  pthread_mutex_lock(&lock);
  ended = begun;
  overdue = false;
  pthread_cond_broadcast(&changed);
  while (!wanted && pthread_cond_timedwait(&changed, &lock, &deadline) != ETIMEDOUT) continue;
  uint64_t caches = wanted;
  begun += caches != 0;
  wanted = 0;
  pthread_mutex_unlock(&lock);
  return caches;
}

typedef struct { void *frames[MOST_FRAMES]; int depth; uint64_t askable; } Stack;

static bool is_on_stack(const struct dl_phdr_info *library, const Stack *stack) {
  for (const ElfW(Phdr) *part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++)
    for (int i = 0; part->p_type == PT_LOAD && i < stack->depth; i++)
      if ((uintptr_t)stack->frames[i] - library->dlpi_addr - part->p_vaddr < part->p_memsz) return true;
  return false;
}

static int leave_out_own(struct dl_phdr_info *library, size_t size, void *argument) {
  Stack *stack = argument;
  for (int bit = 0; size && bit < cache_count; bit++)
    if (libraries[bit] && strstr(library->dlpi_name, libraries[bit]) && is_on_stack(library, stack))
      stack->askable &= ~((uint64_t)1 << bit);
  return 0;
}

uint64_t shortage_askable(void) {
  int count = cache_count;
  if (!count || is_freeing_thread) return 0;
  Stack stack = {.askable = UINT64_MAX >> (MOST_CACHES - count)};
  stack.depth = backtrace(stack.frames, MOST_FRAMES);
  dl_iterate_phdr(leave_out_own, &stack);
  return stack.askable;
}

bool shortage_ask(uint64_t caches) {
  void *lent = NULL;
  if (!python_make_way(&lent)) return false;
  struct timespec deadline = in_milliseconds(PATIENCE_MS);
  pthread_mutex_lock(&lock);
  uint64_t round = begun + 1;
  wanted |= caches;
  pthread_cond_broadcast(&changed);
  while (ended < round && !overdue) overdue |= pthread_cond_timedwait(&changed, &lock, &deadline) == ETIMEDOUT;
  bool done = ended >= round;
  if (!done) wanted = 0;
  pthread_mutex_unlock(&lock);
  python_resume(lent);
  return done;
}

/* The freeing thread stayed with the parent. */
void shortage_after_fork(void) {
  pthread_mutex_init(&lock, NULL);
  pthread_cond_init(&changed, NULL);
  cache_count = 0;
  wanted = begun = ended = 0;
  overdue = false;
}
