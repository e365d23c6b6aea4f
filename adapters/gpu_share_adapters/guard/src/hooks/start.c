/* The start of CUDA: the moment to say that limits do not hold, to wait for a place, and to keep a job on its cards. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/config.h"
#include "core/room.h"
#include "core/steward.h"
#include "core/visible.h"
#include "platform/driver.h"

#define VISIBLE "CUDA_VISIBLE_DEVICES"

/* The driver reads the variable in this call, so there is no other way to tell it. A value that is already
 * right is left alone, and the program gets its own back, since it may parse it. */
static int start_on(const char *cards, unsigned flags) {
  char chosen[LONGEST_CARDS];
  const char *asked = getenv(VISIBLE);
  if (!visible_within(cards, asked, chosen))
    fprintf(stderr, "gpu-share: " VISIBLE "=%.200s in process %d names a GPU that its job was not given, so it gets %s; "
            "count the job's GPUs from 0, or ask for more with --gpus\n", asked, getpid(), chosen);
  if (!*chosen || (asked && !strcmp(asked, chosen))) return real.cuInit(flags);
  char *before = asked ? strdup(asked) : NULL;
  if (setenv(VISIBLE, chosen, true)) abort(); /* the alternative is to take a neighbour's card */
  int result = real.cuInit(flags);
  const char *after = getenv(VISIBLE);
  if (before && after && !strcmp(after, chosen)) setenv(VISIBLE, before, true);
  free(before);
  return result;
}

static int start_in_place(unsigned flags) {
  if (!room_await_place()) return OUT_OF_MEMORY;
  const Config *config = config_now();
  const char *cards = steward_cards(config);
  steward_share_record(steward_page(config));
  return cards ? start_on(cards, flags) : real.cuInit(flags);
}

int cuInit(unsigned flags) {
  static atomic_bool said, started;
  static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
  static _Atomic pid_t starter; /* a child forked during the start must not wait for a thread that it lacks */
  const Config *config = config_now();
  if (config->fault && !atomic_exchange(&said, true))
    fprintf(stderr, "gpu-share: process %d is not capped as it should be: %s%s\n", getpid(), config->fault,
            config->strict ? ". CUDA does not start because of GPU_SHARE_STRICT" : "");
  if (config->fault && config->strict) return NOT_PERMITTED;
  if (started || (starter && starter != getpid())) return real.cuInit(flags);
  starter = getpid();
  pthread_mutex_lock(&lock);
  int result = started ? real.cuInit(flags) : start_in_place(flags);
  if (result == SUCCESS) started = true;
  else starter = 0;
  pthread_mutex_unlock(&lock);
  return result;
}
