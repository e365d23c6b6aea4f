#include "core/borrowing.h"

#include "core/supervisor.h"

/* A borrower asks for an eighth more than it needs, so that a growing program has to ask only a few times. */
enum { STEP_DIVISOR = 8 };

/* What the process can have reserved without borrowing. */
static Bytes own_part(const Device *device) {
  if (device->base != SHARED_BASE) return device->base;
  Job *job = device->reserving_job;
  return reservation_size(reservation_page(device->config), device->uuid) - job_claims(job, job->slot);
}

/* Within its own request a process takes all of it. Of a request that the job's processes share, it takes what it needs
 * and half of what is left, so that the others can still grow without asking the supervisor. */
Bytes borrowing_wanted(const Device *device, Bytes size, bool looks_ahead) {
  if (!device->base) return device->limits.cap;
  Bytes need = higher(device_used(device) + device->growing + size, 1), own = own_part(device);
  Bytes within = device->base == SHARED_BASE ? own - (own - need) / 2 : own;
  Bytes above = round_up((uint64_t)(looks_ahead ? need + need / STEP_DIVISOR : need), PAGE);
  return lower(need <= own ? within : above, device->limits.cap);
}

bool borrowing_is_admitted(const Device *device, Bytes claims) {
  if (device->base <= 0) return true;
  const struct ConfigPage *page = reservation_page(device->config);
  Bytes most = higher(reservation_limit(page, device->uuid), reservation_size(page, device->uuid));
  return claims <= device->base && device->limits.cap <= most;
}

/* Whether the process holds more than its request, and the supervisor has asked it to repay. */
static bool may_owe(const Device *device) {
  return device->base && device->has_base && !device->away && device->reserved > device->base && device->reserving_job->slot->repay;
}

static bool owes_untrimmed(const Device *device) { return may_owe(device) && !device->reserving_job->slot->has_trimmed; }

bool borrowing_is_recalled(void) { return devices_any(may_owe); }
bool borrowing_is_fresh(void) { return devices_any(owes_untrimmed); }

/* Only the attendant uses these, so they need no lock. */
static bool has_repaid, is_trimmed;

/* Lower the reservation to what is in use. A process that has not paused keeps its extra eighth, unless a process of its
 * own job needs that. Its next allocation would only borrow it again. */
static void repay(Device *device) {
  if (!may_owe(device) || device->awaiting || device->unsized_calls) return;
  Slot *slot = device->reserving_job->slot;
  Bytes in_use = higher(device_used(device) + device->growing, higher(device->base, 1));
  Bytes kept = lower(device->reserved, is_trimmed || slot->repay == FOR_SIBLINGS ? in_use : borrowing_wanted(device, 0, true));
  has_repaid |= kept < device->reserved || (is_trimmed && !slot->has_trimmed);
  slot->claim = device->reserved = kept;
  slot->has_trimmed |= is_trimmed;
}

void borrowing_repay(bool has_trimmed) {
  has_repaid = false;
  is_trimmed = has_trimmed;
  devices_visit(repay);
  if (has_repaid) bell_ring();
}
