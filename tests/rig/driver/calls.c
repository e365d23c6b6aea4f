/* The calls in flight, and the door that cuCheckpointProcessLock closes on new ones.
 *
 * The driver is compiled with -finstrument-functions, so every function, present or future, reports here, and a
 * thread's outermost one is its call. No mutex is used: ThreadSanitizer would take it as an order between the guard's threads.
 */
#include <errno.h>
#include <time.h>

#include "driver.h"

static _Atomic int closed, in_flight;
static __thread int depth;

UNCOUNTED int64_t sim_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000 * MILLISECOND + now.tv_nsec;
}

UNCOUNTED void sim_sleep_until(int64_t moment) {
  struct timespec until = {moment / (1000 * MILLISECOND), moment % (1000 * MILLISECOND)};
  while (moment > sim_now() && clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR) continue;
}

UNCOUNTED void sim_pause(void) { sim_sleep_until(sim_now() + 5 * MILLISECOND); }

UNCOUNTED __attribute__((visibility("hidden"))) void __cyg_profile_func_enter(void *function, void *caller) {
  if (depth++) return;
  for (in_flight++; closed; in_flight++) {
    in_flight--;
    board_log("blocked", -1, 0, OK);
    while (closed) sim_pause();
  }
}

UNCOUNTED __attribute__((visibility("hidden"))) void __cyg_profile_func_exit(void *function, void *caller) {
  if (!--depth) in_flight--;
}

UNCOUNTED void sim_pass_door(int step) { depth += step; }
UNCOUNTED void sim_open_door(void) { closed = 0; }

UNCOUNTED int sim_close_door(unsigned milliseconds) {
  int64_t deadline = milliseconds ? sim_now() + milliseconds * MILLISECOND : INT64_MAX;
  for (closed = 1; in_flight; sim_pause())
    if (sim_now() >= deadline) return closed = 0;
  return 1;
}

UNCOUNTED void sim_forget_calls(void) {
  closed = 0;
  in_flight = depth > 0;
}
