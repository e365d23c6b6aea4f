#include "core/view.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/room.h"
#include "core/supervisor.h"

static pid_t parent_of(pid_t pid) {
  char text[512] = "", *end;
  snprintf(text, sizeof text, "/proc/%d/stat", pid);
  FILE *file = fopen(text, "re");
  if (!file) return 0;
  text[fread(text, 1, sizeof text - 1, file)] = 0;
  fclose(file);
  return (end = strrchr(text, ')')) && strlen(end) > 4 ? (pid_t)atol(end + 4) : 0;
}

static bool is_on(const Slot *slot, const uint64_t card[2]) { return slot->held && slot->card[0] == card[0] && slot->card[1] == card[1]; }

static const Slot *slot_of(const Members *members, pid_t pid, const uint64_t card[2]) {
  for (uint32_t at = 0; members && at < members->slots_in_use && at < SLOTS; at++)
    if (members->slots[at].pid == pid && is_on(&members->slots[at], card)) return &members->slots[at];
  return NULL;
}

/* nvidia-smi asks for the program that started it. */
static const Slot *nearest_slot(const Config *config, const uint64_t card[2]) {
  const Slot *slot = NULL;
  for (pid_t pid = getpid(); pid > 0 && !slot; pid = slot ? pid : parent_of(pid))
    for (int i = 0; i < config->page_count && !slot; i++) slot = slot_of(config->pages[i].members, pid, card);
  return slot;
}

static Bytes job_use(const Config *config, const char *folder, const uint64_t card[2]) {
  Bytes sum = 0;
  for (int i = 0; i < config->page_count; i++) {
    const Members *members = config->pages[i].folder == folder ? config->pages[i].members : NULL;
    for (uint32_t at = 0; members && at < members->slots_in_use && at < SLOTS; at++)
      if (is_on(&members->slots[at], card) && parent_of(members->slots[at].pid)) sum += members->slots[at].held;
  }
  return sum;
}

/* CUDA's number for the card, as far as it can be told without starting CUDA. */
static int visible_index(const char *uuid, int nvml_index) {
  if (devices_find(uuid + 4) >= 0) return devices_find(uuid + 4);
  const char *entry = getenv("CUDA_VISIBLE_DEVICES");
  for (int index = 0; entry && *entry; index++, entry += strcspn(entry, ","), entry += *entry == ',')
    if (*entry >= '0' && *entry <= '9' ? atol(entry) == nvml_index : !strncmp(entry, uuid, strcspn(entry, ","))) return index;
  return entry ? -1 : nvml_index;
}

static bool recall_card(const char *uuid, View *view) {
  Device *device = device_lock(devices_find(uuid + 4));
  if (!device) return false;
  *view = (View){device->total, device->total};
  device_unlock(device);
  return true;
}

bool view_of_card(const char *uuid, int nvml_index, View *view) {
  const Config *config = config_now();
  const char *cards = reservation_cards(config);
  if (strlen(uuid) != 40 || (cards && !memmem(cards, field_length(cards), uuid, 40))) return false;
  if (!view->total && !recall_card(uuid, view)) return false;
  Limits limits = config_limits(config, visible_index(uuid, nvml_index), uuid + 4, view->total, true);
  if (limits.shows_card) return false;
  union { uint8_t bytes[16]; uint64_t words[2]; } card;
  const char *digits = uuid + 4;
  for (int i = 0; i < 16; i++, digits += 2 + (digits[2] == '-')) sscanf(digits, "%2hhx", &card.bytes[i]);
  const Slot *slot = nearest_slot(config, card.words);
  Bytes cap = slot && slot->cap >= 0 && slot->pid != getpid() ? slot->cap : limits.cap;
  if (cap == UNLIMITED) return false;
  Bytes room = cap - (slot ? slot->held + slot->held_back : 0);
  for (int i = 0; i < limits.job_count; i++) room = lower(room, limits.jobs[i].limit - job_use(config, limits.jobs[i].folder, card.words));
  *view = (View){cap, higher(limits.unified || room_would_wait(config, slot, cap) ? room : lower(room, view->free), 0)};
  return true;
}
