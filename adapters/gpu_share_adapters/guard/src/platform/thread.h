#pragma once
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>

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
