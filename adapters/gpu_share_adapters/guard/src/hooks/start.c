/* The start of CUDA: the moment to say that limits do not hold, to wait for a place, and to keep a job on its cards. */
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "core/config.h"
#include "core/locks.h"
#include "core/mps.h"
#include "core/room.h"
#include "core/supervisor.h"
#include "core/visible.h"
#include "hooks/hooks.h"
#include "platform/driver.h"
#include "platform/once.h"

#define VISIBLE "CUDA_VISIBLE_DEVICES"

/* The driver reads the variable in this call, so there is no other way to tell it. A value that is already
 * right is left alone, and the program gets its own back, since it may parse it. */
static int start_on(const char *cards, unsigned flags) {
  char chosen[LONGEST_CARDS];
  const char *asked = getenv(VISIBLE);
  if (!visible_within(cards, asked, chosen))
    fprintf(stderr, "gpu-share: " VISIBLE "=%.200s in process %d names a GPU that its job was not given, so it gets %s; "
            "count the job's GPUs from 0, or ask for more with --gpus\n", asked, getpid(), chosen);
  if (!*chosen || (asked && !strcmp(asked, chosen))) return mps_start_driver(flags);
  char *before = asked ? strdup(asked) : NULL;
  if (setenv(VISIBLE, chosen, true)) abort(); /* the alternative is to take a neighbour's card */
  int result = mps_start_driver(flags);
  const char *after = getenv(VISIBLE);
  if (before && after && !strcmp(after, chosen)) setenv(VISIBLE, before, true);
  free(before);
  return result;
}

/* Programs call cuInit many times, so only the first reason is printed. */
__attribute__((format(printf, 2, 3))) static int say(int result, const char *format, ...) {
  static Once said;
  char reason[2048];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(reason, sizeof reason, format, arguments);
  va_end(arguments);
  if (is_first_time(&said))
    fprintf(stderr, result ? "gpu-share: CUDA does not start in process %d: %s\n" : "gpu-share: process %d is not capped as it should be: %s\n",
            getpid(), reason);
  return result;
}

/* A page that cannot be read may not tell STRICT=false, so the variable counts too. */
static bool is_lenient(const Config *config) {
  const char *strict = getenv("GPU_SHARE_STRICT") ?: "";
  return config->lenient || (!config->strict && *strict && (strchr("fF0nN", *strict) || !strcasecmp(strict, "off")));
}

static atomic_bool is_mistake_told;
EXPORT void gpu_share_note_mistake_told_v1(void);
void gpu_share_note_mistake_told_v1(void) { is_mistake_told = true; }

static int check_pages(const Config *config) {
  if (config->mistake && is_mistake_told) return NOT_PERMITTED;
  if (config->mistake) return say(NOT_PERMITTED, "%.*s", (int)field_length(config->mistake), config->mistake);
  return config->fault ? say(is_lenient(config) ? SUCCESS : NOT_PERMITTED, "%s", config->fault) : SUCCESS;
}

/* Only a driver that has started tells the sizes of its cards. */
static int check_cards(const Config *config) {
  int count = 0;
  real.cuDeviceGetCount(&count);
  for (int index = 0; index < count; index++) {
    size_t total;
    char uuid[37];
    if (real.cuDeviceTotalMem_v2(&total, index) != SUCCESS) continue;
    driver_uuid(index, (uint8_t[16]){0}, uuid);
    Limits limits = config_limits(config, index, uuid, bounded(total), false);
    if (limits.left_out && !is_lenient(config))
      return say(NOT_PERMITTED, "GPU %d has no cap: %.*s leaves it out; begin the limit with a size for the other GPUs, as in "
                 "100%%,0=2GiB, or hide them with " VISIBLE, index, (int)field_length(limits.left_out), limits.left_out);
    const char *source = limits.above_card;
    if (source)
      return say(NOT_PERMITTED, "%.*s is more than the %zu MiB of GPU %d; write %zuMiB or less, or set GPU_SHARE_UNIFIED_MEMORY=true "
                 "to let memory spill into host RAM", (int)field_length(source), source, total >> 20, index, total >> 20);
  }
  return SUCCESS;
}

/* The driver's cards are fixed by its start, so a job that has a choice waits here. Any other waits for its first context. */
static int start_in_place(unsigned flags) {
  if (reservation_chooses_card(reservation_page(config_now())) && !room_await_place()) return OUT_OF_MEMORY;
  const Config *config = config_now();
  const char *cards = reservation_cards(config);
  reservation_share_record(reservation_page(config));
  return (cards ? start_on(cards, flags) : mps_start_driver(flags)) ?: check_cards(config);
}

int cuInit(unsigned flags) {
  static atomic_bool started;
  if (check_pages(config_now()) != SUCCESS) return NOT_PERMITTED;
  if (started) return real.cuInit(flags);
  lock(START_LOCK);
  int result = started ? real.cuInit(flags) : start_in_place(flags);
  if (result == SUCCESS) started = true;
  unlock(START_LOCK);
  return result;
}
