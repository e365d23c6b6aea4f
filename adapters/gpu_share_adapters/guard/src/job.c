#include "job.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "nvml.h"

enum { SLOTS = 1023 };
/* One cache line each. A new file is all zeros, which is a job with no members. */
typedef struct { _Alignas(64) _Atomic Bytes held, spare; atomic_int pid; } Slot;
typedef struct Shared { atomic_uint slots_in_use; Slot slots[SLOTS]; } Shared;

/* A POSIX lock, not flock: a forked child must not keep its parent's slot alive. */
static bool set_lock(const Job *job, int slot, short type) {
  return fcntl(job->file, F_SETLK, &(struct flock){.l_type = type, .l_start = slot, .l_len = 1}) == 0;
}

/* The shared flock keeps the file from being tidied away; if that has just happened, make it again. */
static int open_file(const char *path) {
  for (;;) {
    struct stat status;
    int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (file < 0) return -1;
    int error = flock(file, LOCK_SH) || fstat(file, &status) ? errno : 0;
    /* Allocated now, since a write to a mapped hole on a full disk is a crash. */
    if (!error && status.st_nlink && !(error = posix_fallocate(file, 0, sizeof(Shared)))) return file;
    close(file);
    errno = error;
    if (error && error != EINTR) return -1;
  }
}

static bool take_slot(Job *job) {
  if ((job->file = open_file(job->path)) < 0) return false;
  while (job->slot < SLOTS && !set_lock(job, job->slot, F_WRLCK)) job->slot++;
  if (job->slot == SLOTS) return false;
  Shared *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, job->file, 0);
  if (shared == MAP_FAILED) return false;
  job->shared = shared;
  shared->slots[job->slot].pid = getpid();
  unsigned seen = shared->slots_in_use, needed = (unsigned)job->slot + 1;
  while (seen < needed && !atomic_compare_exchange_weak(&shared->slots_in_use, &seen, needed)) continue;
  return true;
}

Job *job_join(Job **joined, const char *path, int path_length, const char *uuid) {
  for (Job *job = *joined; job; job = job->next)
    if (!strncmp(job->path, path, (size_t)path_length) && job->path[path_length] == '.') return job;
  size_t size = (size_t)path_length + strlen(uuid) + 2;
  Job *job = calloc(1, sizeof *job + size);
  if (!job) abort(); /* the alternative is to run uncapped */
  snprintf(job->path, size, "%.*s.%s", path_length, path, uuid);
  if (!take_slot(job))
    fprintf(stderr, "gpu-share: the job limit holds for process %d alone, not for the job's sum: cannot use %s: %m\n",
            getpid(), job->path);
  job->next = *joined;
  return *joined = job;
}

void job_announce(Job *job, Bytes held, Bytes spare) {
  if (!job->shared) return;
  Slot *slot = &job->shared->slots[job->slot];
  if (slot->spare != spare) slot->spare = spare;
  /* Only a rise must be seen before we read the others; a fall needs no fence. */
  if (held > slot->held) slot->held = held;
  else atomic_store_explicit(&slot->held, held, memory_order_release);
}

static int slots_in_use(const Job *job) { return job->shared ? (int)lower(job->shared->slots_in_use, SLOTS) : 0; }

Others job_others(const Job *job) {
  Others others = {0, 0};
  for (int at = 0, end = slots_in_use(job); at < end; at++) {
    if (at == job->slot) continue;
    others.held += job->shared->slots[at].held;
    others.spare += job->shared->slots[at].spare;
  }
  return others;
}

void job_reap(Job *job, void *card) {
  for (int at = 0, end = slots_in_use(job); at < end; at++) {
    Slot *slot = &job->shared->slots[at];
    if (at == job->slot || !slot->held || !set_lock(job, at, F_WRLCK)) continue;
    /* A dying process loses its lock before the driver has taken its memory back. Our own pid is from before an exec. */
    if (slot->pid == getpid() || nvml_use(card, slot->pid) < 0) slot->held = slot->spare = 0;
    set_lock(job, at, F_UNLCK);
  }
}

void job_after_fork(Job *joined) {
  for (Job *job = joined; job; job = job->next) {
    if (job->shared) munmap(job->shared, sizeof *job->shared);
    if (job->file >= 0) close(job->file);
  }
}
