#pragma once
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>

/* Start a thread of our own, which the program's signals are not for. */
static inline bool thread_start(void *(*run)(void *)) {
  pthread_t thread;
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  bool started = pthread_create(&thread, NULL, run, NULL) == 0;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (started) pthread_detach(thread);
  return started;
}

/* What pthread_self() would tell, without a call. A later thread may have the same. */
static inline uintptr_t thread_self(void) {
  uintptr_t self;
#ifdef __x86_64__
  __asm__("mov %%fs:0, %0" : "=r"(self));
#else
  __asm__("mrs %0, tpidr_el0" : "=r"(self));
#endif
  return self;
}
