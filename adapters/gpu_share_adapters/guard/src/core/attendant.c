#include "core/attendant.h"

#include <link.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "core/activity.h"
#include "core/borrowing.h"
#include "core/caches.h"
#include "core/context.h"
#include "core/hindrance.h"
#include "core/measure.h"
#include "core/patience.h"
#include "core/precedence.h"
#include "core/release.h"
#include "core/room.h"
#include "core/shortage.h"
#include "core/siblings.h"
#include "core/supervisor.h"
#include "platform/clock.h"
#include "platform/stack.h"
#include "platform/thread.h"

/* A process that waits for room can be parked this soon after another thread's call. With the whole of IDLE_AFTER,
 * the jobs that wait for its memory might time out first. */
#define IDLE_WHILE_WAITING (SECOND / 2)
#define QUICK_SYNCHRONISATION (50 * MILLISECOND)
/* A borrower that makes no call for this long has paused. While it is asked to repay, it looks three times as often. */
#define SHORT_PAUSE (30 * MILLISECOND)
/* A process that maps its own memory, as JAX does, has been checkpointed without a fault only after a pause of this length.
 * One that was parked after 50 ms while it started died of an illegal address. The cause is unknown; see docs/verified.md. */
#define LEAST_IDLE_WITH_HANDLES (1500 * MILLISECOND)
enum { MOST_FAILED_SUMMONS = 3 };

static atomic_bool running, has_adapters;
static void (*review_gate)(void);

static void trim(Device *device) {
  caches_trim(device);
  if (device_is_capped(device)) measure_all(device);
}

static int has_own_cache(struct dl_phdr_info *library, size_t size, void *unused) {
  static const char *const FRAMEWORKS[] = {"/libc10_cuda.", "/cupy/", "/libonnxruntime_providers_cuda.", "/libpaddle."};
  (void)size, (void)unused;
  for (size_t i = 0; i < sizeof FRAMEWORKS / sizeof *FRAMEWORKS; i++)
    if (strstr(library->dlpi_name, FRAMEWORKS[i])) return true;
  return false;
}

/* Only an adapter can empty a framework's own cache. */
static void mention_unreachable_cache(void) {
  static bool said;
  if (said || has_adapters || !dl_iterate_phdr(has_own_cache, NULL)) return;
  said = true;
  fprintf(stderr, "gpu-share: cannot trim process %d: it rests, but keeps its framework's cache, because no adapter runs in it; "
          "start its Python without -I, -E and -S, or build gpu-share into a frozen program\n", getpid());
}

static void give_back(void) {
  if (hindrance_is_capturing() || patience_is_exiting() || !activity_enter(activity_caller())) return;
  shortage_ask_all();
  devices_visit(trim);
  activity_leave(activity_caller());
}

/* Kernels keep running after their launch returns, so synchronise and see how long that takes. It also returns to the
 * pools what streams have freed. */
static bool cards_were_busy(void) {
  int64_t start = now();
  contexts_synchronize();
  return now() - start > QUICK_SYNCHRONISATION;
}

typedef struct {
  uint64_t mark;
  int64_t still_since, looked, next_check;
  int failed_summons;
  bool was_parked;
  Sleepers drivers_own, suspects;
} Watch;

static bool has_handles(const Device *device) { return device->has_handles; }

/* How long the program must make no call before it rests, or 0 if it never does. */
static int64_t idle_time(const Config *config) {
  int64_t time = room_is_awaited() ? lower(config->idle_after, IDLE_WHILE_WAITING) : release_idle_after(config);
  return config->idle == PARK && devices_any(has_handles) ? higher(time, LEAST_IDLE_WITH_HANDLES) : time;
}

static void rest_if_idle(Watch *watch, int64_t idle_after) {
  bool is_active = activity_since(watch->mark) || hindrance_is_capturing();
  if (is_active) {
    watch->mark = activity_mark();
    watch->still_since = now();
  }
  if (room_is_idle()) return room_review(is_active);
  bool has_just_woken = now() < room_awake_until() && !release_is_ordered(config_now());
  if (now() - watch->still_since < idle_after || has_just_woken || patience_is_exiting()) return;
  if (cards_were_busy()) {
    watch->still_since = now();
    return;
  }
  if (!room_is_awaited()) give_back();
  mention_unreachable_cache();
  room_rest(watch->mark, wall_time() - (now() - watch->still_since));
}

typedef struct { uint64_t mark; int64_t still_since, next_trim; } Pause;

/* Give borrowed room back, and trim the caches first if the program has paused.
 * Freeing a tensor makes no driver call, so we cannot tell when there is more to trim. We therefore trim again and
 * again, but spend at most a twentieth of the time on it. A thread that waits for room may hold its framework's lock,
 * so nothing is trimmed while there is one. */
static void repay(Pause *pause, bool is_recalled) {
  if (activity_since(pause->mark) || hindrance_is_capturing() || room_is_awaited()) {
    pause->mark = activity_mark();
    pause->still_since = now();
  }
  if (!is_recalled) return;
  bool trims = now() - pause->still_since >= SHORT_PAUSE && (borrowing_is_fresh() || now() >= pause->next_trim) && !patience_is_exiting();
  if (trims) contexts_synchronize();
  if ((trims = trims && !activity_since(pause->mark))) {
    int64_t start = now();
    give_back();
    pause->next_trim = now() + higher(20 * (now() - start), SECOND / 4);
  }
  borrowing_repay(trims);
}

/* Some calls pass no gate: NVML's, those in the driver's undocumented tables, and those newer than this guard. In a
 * parked process they would block for ever, so look for a thread that sleeps in the driver at two checks in a row. */
static bool is_anyone_stuck(Watch *watch) {
  Sleepers sleepers = stack_sleepers();
  bool stuck = false;
  for (int i = 0; i < sleepers.count; i++)
    stuck |= !sleepers_have(&watch->drivers_own, sleepers.ids[i]) && sleepers_have(&watch->suspects, sleepers.ids[i]);
  watch->suspects = sleepers;
  return stuck;
}

static void watch_parking(Watch *watch) {
  if (watch->was_parked && (!room_is_parked() || now() - watch->looked >= SECOND)) {
    int64_t parked_for = now() - watch->looked;
    watch->looked += parked_for;
    devices_tally(0, parked_for);
    if (room_is_parked()) patience_end_hung_exit();
    if (room_is_parked() && !room_is_swapped() && is_anyone_stuck(watch) && room_wake() == SUCCESS) watch->still_since = now();
  }
  watch->was_parked = room_is_parked();
  if (!room_park_if_told(watch->mark)) return;
  watch->was_parked = true;
  watch->looked = now();
  if (!room_is_swapped()) watch->drivers_own = stack_sleepers();
}

static void keep_supervisors(Watch *watch, const Config *config) {
  if (now() >= watch->next_check && watch->failed_summons < MOST_FAILED_SUMMONS && !patience_is_exiting()) {
    watch->failed_summons = supervisors_keep(config) ? 0 : watch->failed_summons + 1;
    watch->next_check = now() + SECOND / 2;
  }
  const struct ConfigPage *page = reservation_page(config);
  supervisor_relay(page);
}

static void *attend(void *unused) {
  static Watch watch;
  watch = (Watch){.mark = activity_mark(), .still_since = now()};
  Pause pause = {.still_since = now()};
  activity_mark_thread_as_own();
  prctl(PR_SET_NAME, "gpu-share");
  for (;;) {
    uint32_t count = bell_count();
    const Config *config = config_now();
    int64_t idle_after = idle_time(config);
    int64_t next_review = precedence_review(config);
    review_gate();
    if (idle_after || config->may_borrow) activity_offer_lanes();
    siblings_serve(give_back);
    bool is_recalled = borrowing_is_recalled();
    repay(&pause, is_recalled);
    if (idle_after && !room_is_parked()) rest_if_idle(&watch, idle_after);
    if (idle_after) release_review(config, now() - watch.still_since);
    watch_parking(&watch);
    keep_supervisors(&watch, config);
    if (room_prepare_swap(watch.mark)) continue;
    int64_t sleep = idle_after ? lower(room_is_idle() ? higher(idle_after, SECOND / 4) : idle_after / 8, SECOND) : SECOND;
    if (!room_is_idle()) sleep = lower(sleep, next_review);
    bell_await(count, is_recalled ? lower(sleep, SHORT_PAUSE / 3) : sleep);
  }
  return unused;
}

void attendant_start(void (*review)(void)) {
  if (atomic_exchange(&running, true)) return;
  review_gate = review;
  patience_watch_exit(NULL);
  thread_start(attend);
}

void attendant_note_adapters(void) { has_adapters = true; }
void attendant_after_fork(void) { running = false; }
