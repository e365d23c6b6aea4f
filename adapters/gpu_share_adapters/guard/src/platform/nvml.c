#include "platform/nvml.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "platform/thread.h"

enum { INSUFFICIENT_SIZE = 7, USUAL_PROCESSES = 64, WAIT_US = 200, MOST_WAITS = 5000 };
typedef struct { unsigned pid; uint64_t used; unsigned gpu_instance, compute_instance; } Process;

static int (*card_by_uuid)(const char *, void **);
static int (*list_processes)(void *, unsigned *, Process *);
static atomic_bool ready, has_looked;
static const char *first_uuid;
static void *first_card;

static void *find(const char *uuid) {
  for (int mig = 0; mig < 2 && card_by_uuid && list_processes; mig++) {
    char name[48];
    void *card;
    snprintf(name, sizeof name, "%s-%s", mig ? "MIG" : "GPU", uuid);
    if (card_by_uuid(name, &card) == 0) return card;
  }
  return NULL;
}

static void *start(void *unused) {
  void *library = dlopen("libnvidia-ml.so.1", RTLD_LAZY); /* the view in front of it leaves these calls alone */
  int (*init)(void) = library ? dlsym(library, "nvmlInit_v2") : NULL;
  if (init && init() == 0) {
    card_by_uuid = dlsym(library, "nvmlDeviceGetHandleByUUID");
    /* Early 535 drivers, which lack this later call, have longer records in the third version. */
    if (dlsym(library, "nvmlDeviceGetRunningProcessDetailList"))
      list_processes = dlsym(library, "nvmlDeviceGetComputeRunningProcesses_v3");
    if (!list_processes) list_processes = dlsym(library, "nvmlDeviceGetComputeRunningProcesses_v2");
  }
  dlerror();
  ready = true;
  nvml_use(first_card = find(first_uuid), getpid()); /* the first of each call is slow */
  has_looked = true;
  return unused;
}

void nvml_start(const char *uuid) {
  static atomic_bool begun;
  if (atomic_exchange(&begun, true)) return;
  first_uuid = uuid;
  if (!thread_start(start)) start(NULL);
}

/* The wait is bounded: a library that starts CUDA in its constructor holds the loader's lock, which our
 * thread needs. Until it is done the process counts for itself. */
bool nvml_card(const char *uuid, void **card) {
  static atomic_int waits;
  nvml_start(uuid);
  while (!has_looked && waits++ < MOST_WAITS) usleep(WAIT_US);
  if (!ready) return false;
  *card = has_looked && first_card && !strcmp(uuid, first_uuid) ? first_card : find(uuid);
  return true;
}

const void *nvml_code(void) { return ready ? (const void *)list_processes : NULL; }

Bytes nvml_use(void *card, pid_t pid) {
  if (!card) return -1;
  Process usual[USUAL_PROCESSES], *many = NULL;
  unsigned count = USUAL_PROCESSES;
  int result = list_processes(card, &count, usual);
  if (result == INSUFFICIENT_SIZE && (many = calloc(count += USUAL_PROCESSES, sizeof *many)))
    result = list_processes(card, &count, many);
  const Process *list = many ? many : usual;
  Bytes used = -1;
  for (unsigned i = 0; result == 0 && i < count; i++)
    if (list[i].pid == (unsigned)pid && list[i].used && list[i].used != UINT64_MAX) used = bounded(list[i].used);
  free(many);
  return used;
}
