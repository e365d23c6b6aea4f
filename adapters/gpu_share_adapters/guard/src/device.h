/* One card as this process uses it. All of a Device is read and written under its lock, which is held
 * across the driver's allocating calls, so that what we count and what NVML shows change together. */
#pragma once
#include <pthread.h>

#include "config.h"
#include "driver.h"
#include "job.h"

enum { MOST_DEVICES = 64 };

typedef struct Pool {
  struct Pool *next;
  Handle handle;
  Bytes reserved; /* when last read: the driver shrinks a pool without telling us */
  bool managed, abandoned;
} Pool;

typedef struct Device {
  pthread_mutex_t lock;
  int index;
  char uuid[37];
  Bytes total, context_guess;
  bool oversubscribes, has_pools, warned;

  const Config *config; /* what the next two were worked out from */
  Limits limits;
  Job *jobs[MOST_JOBS], *joined;

  Bytes counted; /* allocations, pools and graph memory */
  Bytes managed; /* unified memory, which NVML leaves out */
  Bytes leaving; /* being freed just now */
  Bytes rest;    /* what NVML shows beyond `counted`: contexts, kernels, padding */
  Bytes bare;    /* `rest` when the first context was new */
  int created_contexts;
  uint64_t refusals;

  void *nvml;
  bool asked_nvml, measured;
  uint64_t measurements;
  int64_t trusted_until; /* the last measurement serves until this time, */
  Bytes trusted_up_to;   /* and up to this much use */
  Bytes unsure;          /* small blocks freed since then, whose pages may still be there */
  bool opened_page;      /* a small block was allocated since then, and may have taken a whole page */

  Pool *pools, *default_pool, *current_pool;
  Bytes graph_reserved;
  uint64_t graph_trims;
  bool has_graphs;
} Device;

/* The locked device, or NULL if there is none: the caller then leaves the error to the driver. */
Device *device_lock(int index);
/* Also tells the jobs what the process now holds, which ends any claim. */
void device_unlock(Device *device);
/* Call `visit` on each device that has been used, locked. */
void devices_visit(void (*visit)(Device *));
void devices_after_fork(void);

static inline bool device_is_capped(const Device *device) { return device->limits.cap != UNLIMITED; }
