#include "nvml.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { INSUFFICIENT_SIZE = 7, USUAL_PROCESSES = 64 };
typedef struct { unsigned pid; uint64_t used; unsigned gpu_instance, compute_instance; } Process;

static int (*card_by_uuid)(const char *, void **);
static int (*list_processes)(void *, unsigned *, Process *);

static void start(void) {
  void *library = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
  int (*init)(void) = library ? dlsym(library, "nvmlInit_v2") : NULL;
  if (init && init() == 0) {
    card_by_uuid = dlsym(library, "nvmlDeviceGetHandleByUUID");
    list_processes = dlsym(library, "nvmlDeviceGetComputeRunningProcesses_v3");
    if (!list_processes) list_processes = dlsym(library, "nvmlDeviceGetComputeRunningProcesses_v2");
  }
  dlerror();
}

void *nvml_card(const char *uuid) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start);
  for (int mig = 0; mig < 2 && card_by_uuid && list_processes; mig++) {
    char name[48];
    void *card;
    snprintf(name, sizeof name, "%s-%s", mig ? "MIG" : "GPU", uuid);
    if (card_by_uuid(name, &card) == 0) return card;
  }
  return NULL;
}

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
