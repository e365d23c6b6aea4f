/* NVML's list of cards and their identities. It ignores CUDA_VISIBLE_DEVICES, as the real one does. */
#include <dlfcn.h>
#include "nvml.h"

#define ANSWERS(name, value) int name(Card *card, int *out) { *out = (value); return OK; }
#define UNSUPPORTED(name) int name(void) { return NOT_SUPPORTED; }

int nvmlInit_v2(void) {
  dlopen("libcuda.so.1", RTLD_LAZY); /* as the real one does, after which it is too late for a guard */
  return board_log("nvmlInit", -1, 0, board() && board()->nvml != NVML_MISSING ? OK : DRIVER_NOT_LOADED);
}
ALIAS(nvmlInit, nvmlInit_v2)
ALIAS(nvmlInitWithFlags, nvmlInit_v2)
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "simulated NVML error"; }

static int give_text(char *out, unsigned room, const char *text) {
  return (unsigned)snprintf(out, room, "%s", text) < room ? OK : INSUFFICIENT_SIZE;
}

int nvmlSystemGetDriverVersion(char *out, unsigned room) {
  return (unsigned)snprintf(out, room, "%d.%d.05", MAJOR, MINOR) < room ? OK : INSUFFICIENT_SIZE;
}

int nvmlDeviceGetUUID(Card *card, char *out, unsigned room) { return give_text(out, room, card->uuid); }
int nvmlDeviceGetName(Card *card, char *out, unsigned room) { return give_text(out, room, card->name); }

int nvmlSystemGetCudaDriverVersion(int *version) {
  *version = DRIVER_VERSION;
  return OK;
}
ALIAS(nvmlSystemGetCudaDriverVersion_v2, nvmlSystemGetCudaDriverVersion)

int nvmlDeviceGetCount_v2(unsigned *count) {
  *count = 0;
  for (int card = 0; card < board()->card_count; card++) *count += board()->cards[card].parent < 0;
  return OK;
}

static int give_handle(int index, Card **out) {
  if (index < 0 || index >= board()->card_count) return NOT_FOUND;
  *out = &board()->cards[index];
  return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **out) {
  unsigned count;
  nvmlDeviceGetCount_v2(&count);
  return index < count ? give_handle(index, out) : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, Card **out) {
  const char *bus = strchr(id, ':');
  return bus ? give_handle(strtol(bus + 1, NULL, 16) - 0xe0, out) : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Card **out) {
  int index = 0;
  while (index < board()->card_count && strcmp(board()->cards[index].uuid, uuid)) index++;
  return give_handle(index, out);
}

typedef struct {
  char legacy_id[16];
  unsigned domain, bus, device, product, subsystem;
  char id[32];
} PciInfo;

int nvmlDeviceGetPciInfo_v3(Card *card, PciInfo *out) {
  *out = (PciInfo){.bus = 0xe0 + (card->parent < 0 ? index_of(card) : card->parent)};
  snprintf(out->legacy_id, sizeof out->legacy_id, "0000:%02X:00.0", out->bus & 0xff);
  snprintf(out->id, sizeof out->id, "00000000:%02X:00.0", out->bus);
  return OK;
}

int nvmlDeviceGetCudaComputeCapability(Card *card, int *major, int *minor) {
  if (card->parent >= 0) return INVALID_ARGUMENT;
  *major = card->capability / 10;
  *minor = card->capability % 10;
  return OK;
}

#if SINCE(510, 0)
int nvmlDeviceGetNumGpuCores(Card *card, int *cores) {
  if (card->parent >= 0) return NOT_SUPPORTED;
  int narrow = card->capability == 60 || (card->capability >= 70 && card->capability <= 80);
  *cores = card->multiprocessors * (narrow ? 64 : 128);
  return OK;
}
#endif

int nvmlDeviceGetMigMode(Card *card, int *current, int *pending) {
  *current = *pending = in_mig_mode(card);
  return OK;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Card *card, unsigned rank, Card **out) {
  return give_handle(board_instance(index_of(card), rank), out);
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Card *card, Card **out) {
  return card->parent < 0 ? INVALID_ARGUMENT : give_handle(card->parent, out);
}

typedef struct {
  unsigned multiprocessors, engines[5], gpu_slices, compute_slices;
  uint64_t mebibytes;
} InstanceAttributes;

int nvmlDeviceGetAttributes_v2(Card *card, InstanceAttributes *out) {
  *out = (InstanceAttributes){card->multiprocessors, {0}, 1, 1, card->total / MIB};
  return card->parent < 0 ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetUtilizationRates(Card *card, unsigned *rates) {
  rates[0] = rates[1] = 0;
  return card->parent < 0 && !in_mig_mode(card) ? OK : NOT_SUPPORTED;
}

/* XLA asks for the number of NVLinks: an unsigned int (type 1) of value 0. */
int nvmlDeviceGetFieldValues(Card *card, int count, char *fields) {
  for (; count--; fields += 40) memcpy(fields + 24, (int[4]){1}, 16);
  return OK;
}

ANSWERS(nvmlDeviceGetIndex, index_of(card))
ANSWERS(nvmlDeviceGetMinorNumber, index_of(card))
ANSWERS(nvmlDeviceIsMigDeviceHandle, card->parent >= 0)
ANSWERS(nvmlDeviceGetMaxMigDeviceCount, in_mig_mode(card) ? 7 : 0)
ANSWERS(nvmlDeviceGetComputeMode, card->exclusive ? 3 : 0)
ANSWERS(nvmlDeviceGetCurrPcieLinkGeneration, 4)
ANSWERS(nvmlDeviceGetCurrPcieLinkWidth, 16)
UNSUPPORTED(nvmlDeviceGetGpuFabricInfoV)
UNSUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType)
UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
