/* Starting the library, and the calls that ../../_library.py and the view of NVML make. */
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "core/activity.h"
#include "core/attendant.h"
#include "core/backing.h"
#include "core/budget.h"
#include "core/caches.h"
#include "core/hindrance.h"
#include "core/locks.h"
#include "core/measure.h"
#include "core/patience.h"
#include "core/precedence.h"
#include "core/room.h"
#include "core/shortage.h"
#include "core/siblings.h"
#include "core/supervisor.h"
#include "core/swap.h"
#include "core/table.h"
#include "core/view.h"
#include "hooks/hooks.h"
#include "platform/files.h"
#include "platform/program.h"

typedef struct { int64_t total, limit, used, job_used, job_limit, measured, refusals; } State; /* -1 is none */

EXPORT int gpu_share_attach_v1(const char *folder, const char *programs);
EXPORT int gpu_share_state_v1(int index, State *state);
EXPORT bool gpu_share_awaits_room_v1(int index), gpu_share_settle_refusal_v1(int index);
EXPORT bool gpu_share_is_away_v1(void), gpu_share_memory_if_away_v1(int index, size_t *available, size_t *total);
EXPORT void gpu_share_hold_back_v1(int index, int64_t size);
EXPORT void gpu_share_note_need_v1(int index, int64_t size);
EXPORT int gpu_share_add_cache_v1(const char *library);
EXPORT uint64_t gpu_share_await_shortage_v1(int milliseconds);
EXPORT bool gpu_share_thread_may_look_v1(void);
EXPORT void gpu_share_expect_exit_v1(void);
EXPORT __typeof__(view_of_card) gpu_share_view_v1;

static void after_fork(void) {
  locks_after_fork();
  table_after_fork();
  devices_after_fork();
  pieces_after_fork();
  backing_after_fork();
  swap_after_fork();
  shortage_after_fork();
  activity_after_fork();
  room_after_fork();
  hindrance_after_fork();
  precedence_after_fork();
  siblings_after_fork();
  attendant_after_fork();
  patience_after_fork();
}

static bool attach_if_there(const char *folder, size_t length, const char *programs) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%.*s/" LIMITS_FILE, (int)length, folder);
  return access(path, F_OK) == 0 && config_attach(folder, length, programs);
}

/* The environment is read where the kernel put it: another thread's setenv may free the array that getenv walks.
 * Where it has lost the job, the page is beside this library, or one folder up for a driver of the program's own. */
static void find_page(int count, char **arguments) {
  char **environment = arguments ? arguments + count + 1 : NULL, lineage[LONGEST_PROGRAMS], home[PATH_MAX] = "";
  const char *preloaded = dlsym(RTLD_DEFAULT, "gpu_share_programs_v1"); /* from before a setproctitle */
  if (!preloaded) program_lineage(arguments, variable_in(environment, PROGRAMS_VARIABLE), lineage);
  const char *programs = preloaded ? preloaded : lineage, *job = variable_in(environment, JOB_VARIABLE);
  if (job && *job && attach_if_there(job, strcspn(job, ":"), programs)) return;
  if (!folder_of((void *)find_page, home) || attach_if_there(home, strlen(home), programs)) return;
  if (!attach_if_there(home, (size_t)higher(base_name(home) - home - 1, 0), programs)) config_attach(home, strlen(home), programs);
}

__attribute__((constructor)) static void start(int count, char **arguments) {
  driver_open();
  gate_open();
  pthread_atfork(hindrance_before_fork, hindrance_after_fork_in_parent, after_fork);
  find_page(count, arguments);
  gate_count_if_wanted();
}

/* The calls below pass no gate. The process is not parked while one runs, and none of them wakes it. */
static bool enter(void) { return activity_enter(&(Caller){.is_own = true}); }

static void leave(bool entered) {
  if (entered) activity_leave(&(Caller){.is_own = true});
}

static Device *lock_if_known(int index) { return index >= 0 && index < MOST_DEVICES && devices_in_use() >> index & 1 ? device_lock(index) : NULL; }

int gpu_share_attach_v1(const char *folder, const char *programs) {
  const Config *config = config_attach(folder, strlen(folder), programs);
  attendant_note_adapters();
  bool entered = enter();
  gate_count_if_wanted();
  if (entered) devices_visit(pool_renew);
  leave(entered);
  return config->pages[0].text ? 0 : -1;
}

static void describe(const Device *device, State *state) {
  Bytes used = device_used(device), least_room = UNLIMITED;
  *state = (State){device->total, device_is_capped(device) ? device->limits.cap : -1, used, -1, -1, device->measured,
                   (int64_t)device->refusals};
  for (int i = 0; i < device->limits.job_count; i++) {
    Bytes limit = device->limits.jobs[i].limit, job_used = used + job_others(device->jobs[i]);
    if (limit == UNLIMITED || limit - job_used >= least_room) continue;
    least_room = limit - job_used;
    state->job_used = job_used;
    state->job_limit = limit;
  }
}

int gpu_share_state_v1(int index, State *state) {
  bool entered = enter();
  Device *device = entered ? device_lock(index) : lock_if_known(index);
  if (device && entered) measure_all(device);
  if (device) describe(device, state);
  if (device) device_unlock(device);
  leave(entered);
  return device ? 0 : -1;
}

/* Whether the process would wait for room on this card. It may be parked then, and NVML would not answer it. */
bool gpu_share_awaits_room_v1(int index) {
  Device *device = lock_if_known(index);
  return device ? device_unlock_with(device, room_may_grow(device)) : room_would_wait(config_now(), NULL, 0);
}

bool gpu_share_settle_refusal_v1(int index) {
  Device *device = lock_if_known(index);
  return device && device_unlock_with(device, budget_settle(device));
}

/* Whether the process has left the card, or is about to. */
bool gpu_share_is_away_v1(void) { return activity_is_closed(); }
bool gpu_share_memory_if_away_v1(int index, size_t *available, size_t *total) { return activity_is_closed() && questions_memory(index, available, total); }

void gpu_share_hold_back_v1(int index, int64_t size) {
  Device *device = activity_is_closed() ? lock_if_known(index) : device_lock(index);
  if (!device) return;
  device->held_back = size;
  device_unlock(device);
}

void gpu_share_note_need_v1(int index, int64_t size) {
  Device *device = lock_if_known(index);
  if (!device) return;
  for (Job *job = device->joined; job; job = job->next)
    if (job->slot) job->slot->needed = higher(job->slot->needed, size);
  device_unlock(device);
}

/* For our own Python threads. Their calls are not the program's work, and they make none while it rests.
 * Nor while a thread waits for room: that holds its allocator's lock, for which ours would wait with the GIL. */
bool gpu_share_thread_may_look_v1(void) {
  activity_mark_thread_as_own();
  return !room_is_idle() && !room_is_awaited();
}

void gpu_share_expect_exit_v1(void) { patience_expect_exit(); }
int gpu_share_add_cache_v1(const char *library) { return shortage_add_cache(library); }
uint64_t gpu_share_await_shortage_v1(int milliseconds) {
  activity_mark_thread_as_own();
  return shortage_await(milliseconds);
}

bool gpu_share_view_v1(const char *uuid, int nvml_index, View *view) { return view_of_card(uuid, nvml_index, view); }
