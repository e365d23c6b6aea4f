/* One card as this process uses it. All of a Device is read and written under its lock, which is held
 * across the driver's allocating calls, so that what we count and what NVML shows change together. */
#pragma once
#include "core/config.h"
#include "core/job.h"
#include "core/locks.h"
#include "platform/driver.h"

typedef struct Pool {
  struct Pool *next;
  Handle handle;
  Bytes reserved; /* when last read: the driver shrinks a pool without telling us */
  bool managed, is_default;
  bool abandoned; /* the program has destroyed it, but blocks of it live on */
} Pool;

/* A device's `base` where the processes of a job share one request, as they share its limit. */
enum { SHARED_BASE = -1 };

typedef struct Device {
  int depth; /* how often its holder has locked it */
  int index;
  char uuid[37];
  uint64_t uuid_bytes[2];
  Bytes total, context_guess;
  bool oversubscribes, has_pools, has_pieces, warned;

  const Config *config; /* what `limits` and the jobs below were worked out from */
  Limits limits;
  Job *jobs[MOST_PAGES], *joined;
  bool shares_limit; /* one of the jobs has a limit */
  Job *reserving_job;     /* the one that has the reservation, if any */

  Bytes reserved, asked_for; /* see room.h; nothing is reserved before the first context */
  Bytes base;                /* as in its slot; see borrowing.h */
  Bytes shared_base;         /* its job's request, when the process last learned that all of that is reserved */
  bool has_base, is_asking;
  Bytes away;   /* what an enclosing job does not count, since it is off the card */
  int awaiting; /* threads that wait for more to be reserved, or have just been given it */
  int32_t obeyed; /* the supervisor's last order to park */

  Bytes counted;       /* allocations, pools and graph memory */
  Bytes swapped;       /* the part of `counted` that is in host RAM */
  Bytes managed;       /* unified memory, which NVML leaves out */
  Bytes freeing;       /* being freed just now */
  Bytes overhead;      /* what NVML shows beyond `counted`: contexts, kernels, padding */
  Bytes first_context; /* `overhead` when the first context was new */
  Bytes growing;       /* held for calls that are under way; see growth.h */
  Bytes small_growth;  /* an upper bound for what small calls have added since the last measurement */
  Bytes grown_stacks;  /* beyond a new context's, where NVML does not show them; below 0 in a lean one */
  Bytes largest_load;  /* the most that one load of code has taken */
  Bytes held_back;     /* kept from the frameworks' allocators, the context included */
  Bytes excused;       /* the part of an excess over a limit that is not the program's fault; see device_excuse */
  int unsized_calls;   /* calls under way that take memory whose size shows only afterwards */
  Bytes peak;
  int created_contexts;
  uint64_t refusals;
  Bytes failed_claim;    /* the size of the last claim, if that failed, */
  int64_t retried_until; /* until when a claim of that size is a retry, */
  int failed_tries;      /* and how often it has been refused */
  Bytes found_full;      /* as the job's `full_size`, if this process has written that */
  Bytes unmet;           /* what a failed claim asked for, until budget_refuse has reported it */

  void *nvml;
  bool asked_nvml, measured;
  uint64_t measurements;
  int64_t trusted_until; /* the last measurement serves until this time, */
  Bytes trusted_up_to;   /* and up to this much use */
  Bytes maybe_unfreed;   /* small blocks freed since then, whose pages may still be there */
  bool opened_page;      /* a small block was allocated since then, and may have taken a whole page */

  Pool *pools, *default_pool, *current_pool;
  Bytes graph_reserved;
  uint64_t graph_trims;
  bool has_graphs;
  bool has_handles; /* the program has called cuMemCreate */
} Device;

/* The locked device, or NULL if there is none: the caller then leaves the error to the driver. */
Device *device_lock(int index);
/* Also tells the jobs what the process now holds, which ends any claim. */
void device_unlock(Device *device);
/* Tell the jobs that this process holds what it uses and `size` more. */
void device_announce(Device *device, Bytes size);
/* A process can be past a limit through no fault of its own: code cannot be sized before it is loaded, and a limit
 * can be lowered. Tell the jobs that up to `size` of the present excess is of that kind, so that none is stopped for it. */
void device_excuse(Device *device, Bytes size);
/* Count the start (1) or the end (-1) of an unsized call. While one is under way, any excess is excused. */
void device_count_unsized(Device *device, int change);
/* Loop over the devices that have been used, with one locked at a time. Unlock it before leaving the loop early. */
#define FOR_EACH_DEVICE(device) for (Device *device = NULL; (device = devices_next(device));)
Device *devices_next(Device *previous);
void devices_visit(void (*visit)(Device *));
bool devices_any(bool (*holds)(const Device *));
/* Add to the figures of each job that the process is in, once however many devices it uses. */
void devices_tally(uint64_t wakes, int64_t parked_nanoseconds);
/* A bit for each device that has been used. */
uint64_t devices_in_use(void);
/* The UUID of a device that has been used, without "GPU-". Takes no lock. */
const char *devices_uuid(int index);
/* CUDA's number for a card that has been used, or -1. Takes no lock. */
int devices_find(const char *uuid);
void devices_after_fork(void);

static inline bool device_is_capped(const Device *device) { return device->limits.cap != UNLIMITED; }

static inline Bytes device_used(const Device *device) {
  return higher(device->counted + device->overhead, 0) + device->freeing + device->managed;
}

/* What is left under all limits; negative when over one. */
static inline Bytes device_room(const Device *device) {
  Bytes allowed = device->limits.cap;
  for (int i = 0; i < device->limits.job_count; i++)
    if (device->limits.jobs[i].limit != UNLIMITED) allowed = lower(allowed, device->limits.jobs[i].limit - job_others(device->jobs[i]));
  return allowed - device_used(device) - device->growing;
}

/* How far the process is past its tightest limit, without what is only held for calls under way. */
static inline Bytes device_excess(const Device *device) { return -device_room(device) - device->growing; }

/* What the program is not shown as free, since its framework leaves that to libraries that are yet to start. */
static inline Bytes device_held_back(const Device *device) { return higher(device->held_back - device->overhead, 0); }

static inline int device_unlock_with(Device *device, int result) {
  device_unlock(device);
  return result;
}
