#include "core/room.h"

#include <stdio.h>
#include <unistd.h>

#include "core/activity.h"
#include "core/borrowing.h"
#include "core/hindrance.h"
#include "core/locks.h"
#include "core/patience.h"
#include "core/questions.h"
#include "core/supervisor.h"
#include "core/swap.h"
#include "platform/checkpoint.h"
#include "platform/clock.h"
#include "platform/once.h"

enum { MOST_SUMMONS = 3, STAYS_PER_TRANSFER = 3 };
#define RESTORING (5 * SECOND)
typedef enum { OPEN, GRANTED, DENIED } Answer;

static atomic_bool parked, is_idle;
static atomic_bool by_swap; /* how it was last parked: by a swap, or else by the driver's checkpoint */
static atomic_int broken; /* after a failed restore, the error that every call returns */
static atomic_int waiters;
static int64_t idle_since;
/* While a thread waits for room, the process is idle if the other threads have made no call since this activity_mark(). */
static uint64_t waiting_mark;
static _Atomic int64_t awake_until;
static Job *placing; /* the slot in which the process has asked for its job's place, before it had a device */
static __thread bool denied;
static __thread Bytes sought; /* what this thread waits to allocate */

static Bytes off_the_card(const Device *device) { return !parked ? 0 : by_swap ? device->swapped : UNLIMITED; }

/* Write the device's state to the process's slot in each of its jobs. */
static void publish(Device *device) {
  device->away = off_the_card(device);
  Bytes stays = higher(device_used(device) - device->away, 0);
  int hindrance = idle_since && device->reserved ? hindrance_on(device) : 0;
  for (Job *job = device->joined; job; job = job->next) {
    Slot *slot = job->slot;
    if (!slot) continue;
    slot->host_mebibytes = (uint32_t)lower(device->limits.host / MIB, UINT32_MAX);
    slot->hindrance = (int16_t)hindrance;
    slot->idle_since = idle_since;
    slot->has_base = device->has_base;
    if (!parked || by_swap) swap_describe(device, slot); /* it may call the driver */
    slot->claim = parked && device->reserved ? stays : parked ? 0 : device->reserved;
    slot->parked = job->lends ? 0 : device_used(device) - stays;
    slot->state = device->is_asking ? WAITING : parked ? PARKED : idle_since ? RESTING : WORKING;
    if (!device->is_asking) slot->wanted = 0;
  }
}

static void publish_all(void) {
  is_idle = idle_since != 0;
  devices_visit(publish);
  bell_ring();
}

/* Try to reserve `wanted` out of what the job was admitted with, which needs no answer from the supervisor.
 *
 * We write our claim first, and then add up all claims and read `managed`. The supervisor sets `managed` first, and then
 * reads the claims. So either we see that it may be shrinking the reservation, or it sees our claim.
 * Once `managed` is set, only a shared request is still safe to draw on: the supervisor keeps all of that reserved for
 * as long as one of the job's processes works. */
static bool fits_as_admitted(Device *device, Job *job, Bytes wanted) {
  const struct ConfigPage *page = reservation_page(device->config);
  job->slot->has_base = true;
  job->slot->claim = wanted;
  Bytes needed = lower(job->slot->bound, job_claims(job, NULL));
  if (device->limits.unified) needed = lower(needed, device->total); /* the rest goes to host RAM */
  Bytes held = reservation_size(page, device->uuid);
  if (!job->members->managed) device->shared_base = held;
  else held = device->base == SHARED_BASE && device->has_base && config_now() == device->config ? lower(held, device->shared_base) : -1;
  bool fits = needed <= held && borrowing_is_admitted(device, needed);
  if (!fits) {
    job->slot->claim = device->reserved;
    job->slot->has_base = device->has_base;
  }
  return fits;
}

static void take_up(Device *device, Bytes size) {
  device->reserved = lower(size, device->limits.cap);
  device->has_base = true;
  if (device->reserving_job) device->reserving_job->slot->has_trimmed = false;
}

/* The claim is published at once, since another thread may ask again before the wait ends. */
static void grant(Device *device) {
  if (!device->is_asking) return;
  take_up(device, device->asked_for);
  if (device->base == SHARED_BASE) device->shared_base = reservation_size(reservation_page(device->config), device->uuid);
  device->is_asking = false;
  publish(device);
}

static void withdraw(Device *device) { device->is_asking = false; }

/* A borrower that has to wait asks only for what it needs, since the room may never come for more. */
static Bytes wanted_now(const Device *device) {
  bool looks_ahead = !parked && !(device->is_asking && device->reserving_job && device->reserving_job->slot->is_queued);
  return higher(borrowing_wanted(device, sought, looks_ahead), parked ? 0 : device->reserved);
}

/* Put a request for room in the slot. One that is already there may be lowered, as when a sibling has made room.
 * It must not be raised, because the supervisor may be granting the old size at this moment. */
static void ask(Device *device) {
  Job *job = device->reserving_job;
  Bytes wanted = job ? wanted_now(device) : 0;
  if (!job || (device->is_asking && wanted >= device->asked_for)) return;
  device->asked_for = wanted;
  job->slot->wanted = device->base ? wanted : 0;
  if (device->is_asking) return bell_ring();
  job->slot->is_queued = false;
  job->slot->request++;
  device->is_asking = true;
}

static void ask_if_started(Device *device) {
  if (device->reserved) ask(device);
}

static Answer answer_in(const Slot *slot) {
  int32_t answer = slot->answer;
  return answer == slot->request ? GRANTED : answer == -slot->request ? DENIED : OPEN;
}

/* While we were parked, other processes may have used up the limit of an enclosing job. So check that limit as an
 * allocation does: write our use to the slot first, and then add up all slots. */
static bool claim_to_restore(Device *device) {
  bool fits = true;
  device->away = 0;
  device_announce(device, 0);
  for (int i = 0; fits && i < device->limits.job_count; i++) {
    Job *job = device->jobs[i];
    if (job->lends && job_others(job) + device_used(device) > device->limits.jobs[i].limit) job_reap(job, NULL);
    fits = !job->lends || job_others(job) + device_used(device) <= device->limits.jobs[i].limit;
  }
  if (!fits) device->away = off_the_card(device);
  return fits;
}

/* The supervisor's answer for all cards together, because a process is restored on all of them at once.
 * `is_unattended` means that no supervisor can be started. A parked process is then denied: a restore onto a card
 * without room is fatal, and we cannot look for ourselves, since NVML blocks in a parked process. */
static Answer answer_so_far(bool is_unattended) {
  if (parked && is_unattended) return DENIED;
  Answer answer = GRANTED;
  FOR_EACH_DEVICE(device) {
    if (parked) ask_if_started(device);
    publish(device);
    Job *job = device->is_asking && !is_unattended ? device->reserving_job : NULL;
    Answer here = job ? answer_in(job->slot) : GRANTED;
    if (here == GRANTED && parked && device->reserved && !claim_to_restore(device)) here = OPEN;
    if (here == DENIED) return device_unlock_with(device, DENIED);
    if (here == OPEN) answer = OPEN;
  }
  return answer;
}

/* Begin to swap in with the part of our room that is free already, while other jobs are still swapping out.
 *
 * An advance is valid while `advanced` equals `request` + `order`, so a new order to leave cancels it. We write our
 * claim and then check that again, while the supervisor gives the order and then reads the claims. So at least one of
 * us sees the other. */
static void use_advance(Device *device) {
  Slot *slot = device->is_asking && device->reserving_job ? device->reserving_job->slot : NULL;
  Bytes advance = slot && slot->advanced == slot->request + slot->order ? slot->advance : 0;
  if (!advance || advance <= slot->claim) return;
  slot->claim = advance;
  device->away = higher(device_used(device) - advance, 0); /* towards an enclosing job's limit, as in claim_to_restore */
  device_announce(device, 0);
  for (int i = 0; i < device->limits.job_count; i++)
    if (device->jobs[i]->lends) advance = lower(advance, device->limits.jobs[i].limit - job_others(device->jobs[i]));
  if (slot->advanced == slot->request + slot->order) swap_in_some(device, advance);
  publish(device);
}

/* Bring the process back. False if a swap must be tried again, because a program outside the ledger has taken the room. */
static bool restore(void) {
  int64_t start = now();
  int result = by_swap ? swap_in() : checkpoint_restore();
  if (by_swap && result == OUT_OF_MEMORY) {
    static Once said;
    if (is_first_time(&said))
      fprintf(stderr, "gpu-share: process %d waits to be swapped in: another program has taken its room; see gpu-share status\n", getpid());
    return false;
  }
  if (result != SUCCESS) {
    fprintf(stderr, "gpu-share: process %d could not be woken (CUDA error %d) and has lost its GPU memory; start it again\n", getpid(), result);
    broken = result;
    questions_forget();
    return true;
  }
  awake_until = now() + (now() - start) * (by_swap ? 1 : STAYS_PER_TRANSFER); /* so that it does not spend all its time moving */
  parked = false;
  devices_tally(1, 0);
  return true;
}

/* One wait for the supervisor's answer. If the supervisor has died, the waiting thread starts (summons) a new one. */
typedef struct { int64_t start, next_summons; int failures; } Wait;

static bool is_unattended(const Wait *wait) { return wait->failures >= MOST_SUMMONS; }

/* Sleep until the bell has rung since `count`, or for a short while. False if the wait must be given up. */
static bool go_on_waiting(Wait *wait, uint32_t count) {
  const struct ConfigPage *page = reservation_page(config_now());
  if (page && !is_unattended(wait) && now() >= wait->next_summons) {
    static Once said;
    /* No supervisor can start while the job's folder is gone, so its launcher gets time to put that back. */
    bool is_too_early = now() - wait->start < RESTORING && access(page->folder, F_OK) != 0;
    if (!is_too_early) wait->failures = supervisor_summon(page) ? 0 : wait->failures + 1;
    wait->next_summons = now() + 200 * MILLISECOND;
    if (is_unattended(wait) && is_first_time(&said))
      fprintf(stderr, "gpu-share: process %d needs more than its job has reserved, and the job's supervisor cannot be started from here, so %s; "
              "give the job all that it needs with --memory\n", getpid(),
              parked ? "it cannot be woken" : config_now()->lenient ? "other jobs may run short" : "it is refused");
  }
  supervisor_relay(page);
  if (reservation_wait_is_overdue(page, now() - wait->start)) {
    fprintf(stderr, "gpu-share: process %d gets no GPU memory: no room within GPU_SHARE_RESERVE_TIMEOUT; see gpu-share status, or raise it\n", getpid());
    patience_lose(250 * MILLISECOND);
    return false;
  }
  return (!is_unattended(wait) || config_now()->lenient) && patience_wait(count, wait->start);
}

static void give_up(Answer answer) {
  supervisor_relay(reservation_page(config_now()));
  if (answer == DENIED) patience_lose(250 * MILLISECOND);
  denied = true;
}

/* Wait until `is_served`. Call it with ROOM_LOCK, which is released while the thread sleeps. Several threads may wait
 * at once: the first to see the grant restores the process and opens the gate for all. */
static bool wait_until(bool (*is_served)(Device *), Device *device) {
  Wait wait = {.start = now()};
  bool is_patient = activity_caller()->is_own || !patience_is_lost(), has_rung = false, served = false;
  waiters++;
  while (!broken && !(served = is_served(device))) {
    uint32_t count = bell_count();
    Answer answer = is_patient ? answer_so_far(is_unattended(&wait)) : OPEN;
    if (answer == GRANTED && parked && !restore()) answer = OPEN;
    if (answer == GRANTED && !broken) {
      devices_visit(grant);
      activity_open();
    } else if (answer == OPEN && is_patient) {
      if (!has_rung) bell_ring();
      has_rung = true;
      if (room_is_swapped()) devices_visit(use_advance);
      unlock(ROOM_LOCK);
      is_patient = go_on_waiting(&wait, count);
      lock(ROOM_LOCK);
    } else {
      give_up(answer);
      break;
    }
  }
  if (!--waiters) devices_visit(withdraw);
  if (!parked) idle_since = 0;
  publish_all();
  return served;
}

static bool is_awake(Device *unused) {
  (void)unused;
  return !parked;
}

static bool has_enough(const Device *device) {
  return device->base ? device->has_base && room_covers(device, sought) : device->reserved >= device->limits.cap;
}

/* Whether this thread has the room that it needs. If not, take it without the supervisor if possible, or else ask. */
static bool is_reserved(Device *device) {
  device_lock(device->index);
  Job *job = device->reserving_job;
  if (!has_enough(device)) {
    Bytes wanted = wanted_now(device);
    if (!job || (!device->is_asking && !parked && fits_as_admitted(device, job, wanted))) take_up(device, wanted);
  }
  bool reserved = !parked && has_enough(device);
  if (!reserved) ask(device);
  device_unlock(device);
  return reserved;
}

bool room_would_wait(const Config *config, const Slot *slot, Bytes cap) {
  const struct ConfigPage *page = reservation_page(config);
  return page && (slot ? slot->claim < cap || slot->idle_since : page->members->managed || reservation_is_pending(page));
}

bool room_may_grow(const Device *device) {
  return device->reserving_job && room_would_wait(device->config, device->reserving_job->slot, device->limits.cap);
}

int room_wake(void) {
  lock(ROOM_LOCK);
  bool awake = wait_until(is_awake, NULL);
  unlock(ROOM_LOCK);
  denied = false;
  return awake ? SUCCESS : broken ?: patience_is_exiting() ? DEINITIALIZED : OUT_OF_MEMORY;
}

static bool await_first_place(Device *device) {
  device_unlock(device);
  lock(START_LOCK);
  denied = !room_await_place();
  reservation_share_record(reservation_page(config_now()));
  unlock(START_LOCK);
  device_lock(device->index);
  return !denied;
}

/* A re-entrant call cannot unlock the device, so it must not wait. The call around it has already been let through. */
bool room_await(Device *device, Bytes size, bool may_park) {
  if (device->depth > 1) return true;
  bool steps_out = may_park && activity_caller()->depth == 1 && device->reserved;
  if (!device->reserved && !await_first_place(device)) return false;
  device->awaiting++;
  sought = size;
  device_unlock(device);
  lock(ROOM_LOCK);
  if (steps_out) activity_leave(activity_caller());
  waiting_mark = activity_mark();
  if (!parked) idle_since = steps_out && !activity_since(waiting_mark) && now() >= awake_until ? wall_time() : 0;
  if (!idle_since) is_idle = false; /* so that the attendant goes on looking for a pause */
  bool reserved = wait_until(is_reserved, device);
  if (steps_out) activity_come_back(activity_caller());
  unlock(ROOM_LOCK);
  device_lock(device->index);
  sought = 0;
  device->awaiting--;
  return reserved;
}

bool room_await_place(void) {
  const struct ConfigPage *page = reservation_page(config_now());
  if (!reservation_is_pending(page)) return true;
  Slot *slot = job_join(&placing, page->folder, (uint64_t[2]){0})->slot;
  if (!slot) return true; /* it is refused, and told why, when it first uses a device */
  if (patience_is_lost()) return false;
  slot->request++;
  slot->state = WAITING;
  bell_ring();
  Wait wait = {.start = now()};
  bool is_patient = true;
  for (uint32_t count; count = bell_count(), is_patient && answer_in(slot) == OPEN && !is_unattended(&wait);) is_patient = go_on_waiting(&wait, count);
  bool placed = answer_in(slot) == GRANTED || (is_patient && is_unattended(&wait));
  slot->state = WORKING;
  bell_ring();
  supervisor_relay(page);
  return placed;
}

bool room_was_denied(void) {
  bool was = denied;
  denied = false;
  return was;
}

/* Lower each reservation to what is in use. False if the program has made a call since `mark`. We check that under
 * the device's lock, so either we see a new call here, or that call sees the smaller reservation. */
static bool shrink_to_use(uint64_t mark) {
  FOR_EACH_DEVICE(device) {
    if (activity_since(mark)) return device_unlock_with(device, false);
    device->reserved = lower(device->reserved, device_used(device));
    device->has_base = false;
  }
  return true;
}

void room_rest(uint64_t mark, int64_t since) {
  lock(ROOM_LOCK);
  bool is_still = !parked && !activity_since(mark);
  if (is_still) waiting_mark = mark;
  if (is_still && (waiters || shrink_to_use(mark))) idle_since = since;
  publish_all();
  unlock(ROOM_LOCK);
}

/* Whether the supervisor has given a new order, and nothing stands against it. */
static bool must_park(bool *is_told) {
  bool can = true;
  FOR_EACH_DEVICE(device) {
    Job *job = device->reserving_job;
    int32_t order = job ? job->slot->order : device->obeyed;
    can = can && job && !(device->is_asking && answer_in(job->slot) != OPEN); /* that answer included no room for a restore */
    *is_told |= order != device->obeyed;
    device->obeyed = order;
    can = can && !(*is_told && device->reserved && hindrance_on(device));
  }
  return *is_told && can;
}

/* Runs at exit. The driver's own exit handlers must not run while the attendant moves memory, nor in a parked process.
 * The exit is noted before this reads the gate, and close_gate closes the gate before it looks for an exit. */
static void wake_to_end(void) {
  while (activity_is_closed() && !parked && !broken) usleep(1000);
  if (parked) room_wake();
}

static bool close_gate(uint64_t mark, bool for_swap) {
  static bool watches_exit;
  if (hindrance_is_capturing() || patience_is_exiting()) return false;
  if (!watches_exit) patience_watch_exit(wake_to_end);
  watches_exit = true;
  if (!questions_close_gate(mark, !for_swap)) return false;
  if (!patience_is_exiting()) return true;
  activity_open();
  return false;
}

static void note_failure(int result) {
  if (result != SUCCESS && result != NOT_READY) hindrance_note(FAILED);
}

/* Each step is published, so that the job which waits gets the room at once. After a failure the rest stays. */
static void go_on_swapping(void) {
  int result;
  while ((result = swap_out_some()) == SUCCESS) publish_all();
  note_failure(result);
}

bool room_prepare_swap(uint64_t mark) {
  if (config_now()->idle != SWAP || !is_idle || patience_is_exiting()) return false;
  lock(ROOM_LOCK);
  bool has_more = idle_since && !waiters && !parked && swap_can_prepare(mark) && close_gate(mark, true);
  if (has_more) {
    int result = swap_prepare(mark);
    note_failure(result);
    activity_open();
    if (!(has_more = result == SUCCESS && swap_can_prepare(mark))) publish_all();
  }
  unlock(ROOM_LOCK);
  return has_more;
}

bool room_park_if_told(uint64_t mark) {
  bool is_told = false, has_parked = false;
  lock(ROOM_LOCK);
  if (waiters) mark = waiting_mark;
  bool must = must_park(&is_told);
  bool swaps = config_now()->idle == SWAP;
  if (must && idle_since && !parked && close_gate(mark, swaps)) {
    by_swap = swaps;
    int result = by_swap ? swap_begin(mark) : checkpoint_park();
    parked = has_parked = result == SUCCESS;
    if (!parked) activity_open();
    note_failure(result);
  }
  if (must && room_is_swapped()) go_on_swapping(); /* also what an advance has brought back */
  if (is_told && !parked) idle_since = 0; /* so that another job is asked to park */
  if (is_told) publish_all();
  unlock(ROOM_LOCK);
  return has_parked;
}

void room_review(bool is_active) {
  lock(ROOM_LOCK);
  if (idle_since && !parked) {
    if (waiters) is_active = activity_since(waiting_mark);
    if (is_active) idle_since = 0;
    if (is_active) publish_all();
    else devices_visit(publish);
  }
  unlock(ROOM_LOCK);
}

bool room_is_awaited(void) { return waiters; }
bool room_is_idle(void) { return is_idle; }
bool room_is_parked(void) { return parked; }
bool room_is_swapped(void) { return parked && by_swap; }
int64_t room_awake_until(void) { return awake_until; }

void room_after_fork(void) {
  broken = activity_is_closed() ? NOT_INITIALIZED : SUCCESS;
  if (broken) questions_forget();
  parked = is_idle = false;
  waiters = 0;
  idle_since = awake_until = 0;
  job_after_fork(placing); /* a child does not inherit the mapping of its slot */
  placing = NULL;
}
