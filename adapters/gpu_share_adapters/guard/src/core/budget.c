#include "core/budget.h"

#include "core/buffers.h"
#include "core/caches.h"
#include "core/room.h"
#include "core/shortage.h"
#include "core/siblings.h"
#include "platform/clock.h"

/* Some memory is taken by calls that have no hook. Within this distance of a limit every claim asks NVML. */
#define MARGIN (256 * MIB)
#define TRUSTED_GROWTH (64 * MIB)
enum { ATTEMPTS = 5, PAUSE_NS = 50000 };

/* Check, announce the claim, and check again. The second check catches a race with another process. The first keeps a
 * claim that cannot succeed from being announced, where it could make another process's claim fail. */
static bool hold(Device *device, Bytes size, Bytes margin) {
  if (device_room(device) < size + margin) return false;
  if (!device->shares_limit) return true;
  device_announce(device, size);
  if (device_room(device) >= size) return true;
  device_announce(device, 0);
  return false;
}

bool budget_claim_quickly(Device *device, Bytes size) { return room_covers(device, size) && hold(device, size, MARGIN); }

/* Retry a few times: the room may be taken only by another process's claim that is about to fail or to shrink. */
static bool hold_patiently(Device *device, Bytes size) {
  for (int attempt = 1; !hold(device, size, 0); attempt++) {
    if (attempt == ATTEMPTS || device_used(device) + size > device->limits.cap) return false;
    if (attempt > 1) nanosleep(&(struct timespec){.tv_nsec = PAUSE_NS + now() % (attempt * PAUSE_NS)}, NULL);
    measure_reap(device);
  }
  return true;
}

/* The frameworks free through the hooks, so the device is unlocked meanwhile. A re-entrant call cannot unlock it,
 * so it asks nobody. */
static bool ask_frameworks(Device *device) {
  uint64_t caches = device->depth == 1 ? shortage_askable() : 0;
  if (!caches) return false;
  device_unlock(device);
  bool freed = shortage_ask(caches);
  device_lock(device->index);
  caches_trim(device); /* a framework may have freed into a pool */
  measure_self(device);
  return freed;
}

void budget_make_room(Device *device, Bytes size) {
  if (device_room(device) < size) ask_frameworks(device);
  if (device_room(device) < size) siblings_ask(device);
}

static bool hold_after_trimming(Device *device, Bytes size) {
  if (hold_patiently(device, size)) return true;
  if (caches_trim(device)) {
    measure_self(device);
    if (hold_patiently(device, size)) return true;
  }
  if (size >= device->limits.cap) return false;
  if (ask_frameworks(device) && hold_patiently(device, size)) return true;
  return device_used(device) + size <= device->limits.cap && siblings_ask(device) && hold_patiently(device, size);
}

/* Load the buffers of printf and assert early. A program that fills its cap before its first kernel could otherwise
 * never launch one. */
static void take_buffers_if_due(Device *device, Bytes size) {
  if (!buffers_are_due(device, size, device_room(device)) || !hold(device, buffers_cost(device), 0)) return;
  Bytes before = device->overhead;
  buffers_take();
  measure_self(device);
  device->largest_load = higher(device->overhead - before, 1);
}

static bool hold_within_limits(Device *device, Bytes size) {
  bool trusted = device_used(device) + size <= device->trusted_up_to && now() < device->trusted_until;
  if (trusted && hold(device, size, MARGIN)) return true;
  measure_self(device);
  take_buffers_if_due(device, size);
  device->trusted_up_to = device_used(device) + size + TRUSTED_GROWTH;
  return hold_after_trimming(device, size);
}

/* A measurement, or another thread while the device was unlocked, may use up what was reserved for this claim. */
static bool claim(Device *device, Bytes size) {
  bool is_hopeless = size > device->limits.cap;
  do {
    if (!is_hopeless && !room_covers(device, size) && !room_await(device, size, true)) return false;
    if (!hold_within_limits(device, size)) return false;
  } while (device->depth == 1 && !room_covers(device, size));
  return true;
}

static void count_refusals(Device *device, int change) {
  for (Job *job = device->joined; job; job = job->next) {
    if (!job->slot || (change < 0 && !job->slot->refusals)) continue;
    job->slot->refusals += (uint32_t)change;
    job->members->refusals += (uint64_t)change;
  }
}

/* An allocator that is refused frees its cache and asks again at once. If that works, the program was refused nothing.
 * If it fails again, the program gets one error, so the tries count as one refusal. */
bool budget_claim(Device *device, Bytes size) {
  if (!device_is_capped(device)) return true;
  bool is_retry = size == device->failed_claim && now() < device->retried_until;
  bool is_granted = claim(device, size);
  if (is_granted && is_retry && device->failed_tries == 1) count_refusals(device, -1);
  if (is_granted || !is_retry) device->retried_until = device->failed_tries = 0;
  device->failed_claim = is_granted ? -1 : size;
  device->unmet = is_granted ? 0 : size;
  return is_granted;
}

/* The first claim may have left the process parked, and then every driver call would block for ever. */
bool budget_claim_again(Device *device, Bytes size, Handle stream) {
  if (room_is_parked()) return false;
  caches_await(device, stream);
  return budget_claim(device, size);
}

bool budget_confirm(Device *device, Bytes before) {
  if (!device_is_capped(device)) return true;
  Bytes excused = device->excused;
  measure_self(device);
  device_excuse(device, higher(device->excused, excused + device_used(device) - before));
  return device_used(device) <= before || ((room_covers(device, 0) || room_await(device, 0, false)) && hold_after_trimming(device, 0));
}

/* Leave the figures for the job's last message. Of several limits, the one with the least room has refused. */
static void describe_refusal(const Device *device, Bytes size) {
  Bytes limit = device->limits.cap, others = 0;
  for (int i = 0; i < device->limits.job_count; i++) {
    Bytes shared = device->limits.jobs[i].limit, taken = shared == UNLIMITED ? 0 : job_others(device->jobs[i]);
    if (taken && shared - taken < limit - others) limit = shared, others = taken;
  }
  for (Job *job = device->joined; job; job = job->next) {
    if (!job->slot) continue;
    job->members->refused_size = size;
    job->members->refused_held = device_used(device);
    job->members->refused_others = others;
    job->members->refused_limit = limit;
  }
}

int budget_refuse(Device *device) {
  Bytes size = device->unmet;
  device->unmet = 0;
  if (room_was_denied()) return OUT_OF_MEMORY; /* a higher cap would not have helped */
  describe_refusal(device, size);
  device->retried_until = now() + SECOND;
  if (device->failed_tries++ && size) return OUT_OF_MEMORY;
  device->refusals++;
  count_refusals(device, 1);
  return OUT_OF_MEMORY;
}

static void describe_full_card(Device *device, Bytes size, Bytes free_bytes) {
  device->found_full = size;
  for (Job *job = device->joined; job; job = job->next) {
    if (!job->slot) continue;
    job->members->full_free = free_bytes;
    job->members->full_refusals = job->members->refusals;
    job->members->full_size = size;
  }
}

/* The driver gives the same error for other shortages, such as a pool's own limit, so its free memory is checked.
 * As with a refusal, a retry that succeeds takes the record back. */
int budget_note_answer(Device *device, Bytes size, int result) {
  if (result == SUCCESS && device->found_full && size == device->found_full) describe_full_card(device, 0, 0);
  if (result != OUT_OF_MEMORY) return result;
  size_t free_bytes, total;
  bool is_known = driver_device() == device->index && real.cuMemGetInfo_v2(&free_bytes, &total) == SUCCESS;
  if (!is_known || bounded(free_bytes) < size + MARGIN) describe_full_card(device, size, is_known ? bounded(free_bytes) : -1);
  return result;
}

bool budget_settle(Device *device) {
  bool is_counted = now() < device->retried_until;
  device->retried_until = 0;
  return is_counted;
}
