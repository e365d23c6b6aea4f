#include "core/device.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "core/supervisor.h"

static Device devices[MOST_DEVICES];
static _Atomic uint64_t in_use; /* a bit per device */

static bool describe(Device *device, int index) {
  size_t total;
  if (real.cuDeviceTotalMem_v2(&total, index) != SUCCESS) return false;
  driver_uuid(index, (uint8_t *)device->uuid_bytes, device->uuid);
  device->index = index;
  device->total = bounded(total);
  /* A context is mostly stacks for all resident threads: 2 KiB each gives 528 MiB on an H100, which takes 518. */
  device->context_guess = 2048 * driver_threads(index);
  device->oversubscribes = driver_attribute(index, DEVICE_OVERSUBSCRIBES);
  device->has_pools = driver_attribute(index, DEVICE_POOLS);
  device->has_pieces = driver_attribute(index, DEVICE_VIRTUAL_MEMORY);
  in_use |= (uint64_t)1 << index;
  return true;
}

static void warn(Device *device, const char *setting, const char *lack) {
  if (!device->warned)
    fprintf(stderr, "gpu-share: GPU_SHARE_%s has no effect on GPU %d, which %s\n", setting, device->index, lack);
}

static bool has_reservation(const Config *config, const char *folder) {
  for (const struct ConfigPage *page = config->pages; page < config->pages + config->page_count; page++)
    if (page->folder == folder) return page_line(page->text, "room");
  return false;
}

/* A process without a slot is invisible to its job, so it could pass the job's limit or its reservation. */
static void join_jobs(Device *device, const Config *config) {
  Limits *limits = &device->limits;
  device->shares_limit = false;
  for (int i = 0; i < limits->job_count; i++) {
    Job *before = device->joined, *job = device->jobs[i] = job_join(&device->joined, limits->jobs[i].folder, device->uuid_bytes);
    if (job->slot) {
      job->slot->cap = limits->cap == UNLIMITED ? -1 : limits->cap;
      job->slot->unified = limits->unified;
    }
    bool has_limit = limits->jobs[i].limit != UNLIMITED;
    device->shares_limit |= has_limit;
    if (job->slot || !(has_limit || has_reservation(config, job->folder))) continue;
    if (!config->lenient) limits->cap = 0;
    if (device->joined != before)
      fprintf(stderr, "gpu-share: process %d cannot be counted in its job, because it cannot use %s (%s), so %s\n", getpid(),
              job->folder, strerror(job->error), config->lenient ? "the job may pass its limit or its reservation" :
              "it gets no GPU memory; let it write to that folder's files, or set GPU_SHARE_STRICT=false to let it run uncounted");
  }
  device->peak = 0; /* so that a new job is told */
}

/* Find the job whose reservation this process uses. If that has changed, only what it already holds counts as reserved. */
static void find_reservation(Device *device, const Config *config) {
  const struct ConfigPage *page = reservation_page(config);
  Job *found = NULL;
  for (Job *job = device->joined; page && job; job = job->next)
    if (job->folder == page->folder && job->slot) found = job;
  device->reserved = lower(device->reserved, found == device->reserving_job ? device->limits.cap : device_used(device));
  device->has_base &= found == device->reserving_job;
  device->reserving_job = found;
  Bytes bound = UNLIMITED;
  for (int i = device->limits.job_count; i--;) {
    device->jobs[i]->lends = device->jobs[i] != found && reservation_is_on(config, device->limits.jobs[i].folder);
    bound = lower(bound, device->limits.jobs[i].limit);
    if (device->jobs[i]->slot) device->jobs[i]->slot->bound = bound;
  }
  for (Job *job = device->joined; job; job = job->next) {
    if (!job->slot) continue;
    job->slot->foreign = job != found;
    if (!job->slot->parked) job->slot->claim = device->reserved;
  }
}

/* A request is each process's, like MEMORY_LIMIT, unless the job has a limit for all of them together. */
static void find_base(Device *device, const Config *config) {
  const struct ConfigPage *page = reservation_page(config);
  const char *job_limit = page ? page_line(page->text, "job") : NULL;
  if (!device->reserving_job || !device_is_capped(device)) device->base = 0;
  else if (job_limit && field_length(job_limit)) device->base = reservation_limit(page, device->uuid) ? SHARED_BASE : 0;
  else device->base = device->limits.request < device->limits.cap ? higher(device->limits.request, 1) : 0;
  if (device->reserving_job) device->reserving_job->slot->base = device->base;
}

static void configure(Device *device, const Config *latest) {
  Limits limits = config_limits(latest, device->index, device->uuid, device->total, device->oversubscribes);
  bool no_unified = limits.unified && !device->oversubscribes, no_pools = limits.retain >= 0 && !device->has_pools;
  if (no_unified) warn(device, "UNIFIED_MEMORY", "cannot page managed memory in and out");
  if (no_pools) warn(device, "POOL_RETAIN", "has no stream-ordered memory pools");
  device->warned |= no_unified || no_pools;
  limits.unified &= !no_unified;
  if (no_pools) limits.retain = -1;
  Bytes unexcused = device->config ? higher(device_excess(device) - device->excused, 0) : 0;
  device->limits = limits;
  device_count_unsized(device, 1); /* so that nobody reads the new cap with the old excuse */
  join_jobs(device, latest);
  find_reservation(device, latest);
  find_base(device, latest);
  device->unsized_calls--;
  device_excuse(device, lower(device_used(device), device_excess(device) - unexcused));
  device->config = latest;
  device->trusted_until = 0;
}

Device *device_lock(int index) {
  if (index < 0 || index >= MOST_DEVICES) return NULL;
  Device *device = &devices[index];
  lock(DEVICE_LOCK + index);
  if (!device->config && !describe(device, index)) {
    unlock(DEVICE_LOCK + index);
    return NULL;
  }
  device->depth++;
  const Config *config = config_now();
  if (device->config != config) configure(device, config);
  return device;
}

void device_announce(Device *device, Bytes size) {
  Bytes held = device_used(device) + device->growing + device->maybe_unfreed + (device->opened_page ? PAGE : 0) + size;
  for (Job *job = device->joined; job; job = job->next) job_announce(job, job->lends ? higher(held - device->away, 0) : held, device_held_back(device));
}

void device_count_unsized(Device *device, int change) {
  device->unsized_calls += change;
  Bytes mebibytes = device->unsized_calls ? UINT32_MAX : lower(round_up((uint64_t)device->excused, MIB) / MIB, UINT32_MAX);
  for (Job *job = device->joined; job; job = job->next)
    if (job->slot) job->slot->excused_mebibytes = (uint32_t)mebibytes;
}

void device_excuse(Device *device, Bytes size) {
  device->excused = higher(lower(size, device_excess(device)), 0);
  device_count_unsized(device, 0);
}

static void note_peak(Device *device) {
  device->peak = device_used(device);
  for (Job *job = device->joined; job; job = job->next)
    if (job->slot && job->slot->peak < device->peak) job->slot->peak = device->peak;
}

void device_unlock(Device *device) {
  device_announce(device, 0);
  if (device_used(device) > device->peak) note_peak(device);
  device->depth--;
  unlock(DEVICE_LOCK + device->index);
}

Device *devices_next(Device *previous) {
  uint64_t left = previous ? in_use & ~(((uint64_t)2 << previous->index) - 1) : in_use;
  if (previous) device_unlock(previous);
  return left ? device_lock(__builtin_ctzll(left)) : NULL;
}

void devices_visit(void (*visit)(Device *)) {
  FOR_EACH_DEVICE(device) visit(device);
}

bool devices_any(bool (*holds)(const Device *)) {
  FOR_EACH_DEVICE(device)
    if (holds(device)) return device_unlock_with(device, true);
  return false;
}

void devices_tally(uint64_t wakes, int64_t parked_nanoseconds) {
  Device *device = in_use ? device_lock(__builtin_ctzll(in_use)) : NULL;
  if (!device) return;
  for (Job *job = device->joined; job; job = job->next) {
    if (!job->members) continue;
    job->members->wakes += wakes;
    job->members->parked += parked_nanoseconds;
  }
  device_unlock(device);
}

uint64_t devices_in_use(void) { return in_use; }
const char *devices_uuid(int index) { return devices[index].uuid; }

int devices_find(const char *uuid) {
  for (uint64_t left = in_use; left; left &= left - 1)
    if (!strcmp(devices[__builtin_ctzll(left)].uuid, uuid)) return __builtin_ctzll(left);
  return -1;
}

/* A forked child has none of its parent's memory. */
void devices_after_fork(void) {
  for (int index = 0; index < MOST_DEVICES; index++) {
    job_after_fork(devices[index].joined);
    devices[index] = (Device){0};
  }
  in_use = 0;
}
