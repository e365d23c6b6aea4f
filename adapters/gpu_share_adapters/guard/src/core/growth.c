#include "core/growth.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "core/budget.h"
#include "core/room.h"

int growth_begin(Growth *growth, Bytes needed, bool is_unknown) {
  *growth = (Growth){.device = -1};
  Device *device = device_lock(driver_device());
  if (!device) return SUCCESS;
  if (!device_is_capped(device)) return device_unlock_with(device, SUCCESS);
  if (!room_covers_growth(device, needed) && !room_await(device, needed, true)) return device_unlock_with(device, budget_refuse(device));
  measure_all(device);
  if (is_unknown) budget_make_room(device, measure_large_load(device));
  if (needed && !budget_claim(device, needed)) return device_unlock_with(device, budget_refuse(device));
  *growth = (Growth){device->index, is_unknown, needed, device_used(device), device->overhead};
  device->growing += needed;
  device_count_unsized(device, 1);
  return device_unlock_with(device, SUCCESS);
}

int growth_end_undoable(const Growth *growth, int result) {
  Device *device = device_lock(growth->device);
  if (!device) return result;
  device->growing -= growth->claimed;
  if (result != SUCCESS) budget_note_answer(device, UNKNOWN_SIZE, result);
  bool fits = budget_confirm(device, growth->before);
  device_count_unsized(device, -1);
  if (growth->is_load) device->largest_load = higher(device->largest_load, device->overhead - growth->overhead);
  return device_unlock_with(device, fits || result != SUCCESS ? result : budget_refuse(device));
}

int growth_end(const Growth *growth, int result) {
  static atomic_bool said;
  int verdict = growth_end_undoable(growth, result);
  Device *device = verdict == result ? NULL : device_lock(growth->device);
  if (!device) return verdict;
  Bytes excess = device_excess(device);
  if (excess > 0 && !atomic_exchange(&said, true))
    fprintf(stderr, "gpu-share: process %d is %" PRId64 " MiB past its cap on GPU %d, since kernels that it loaded took more "
            "memory than expected. It gets no more until it frees that much; raise the cap, or have the program leave room\n",
            getpid(), round_up((uint64_t)excess, MIB) / MIB, device->index);
  return device_unlock_with(device, verdict);
}

bool growth_is_harmless(Bytes size) {
  Device *device = device_lock(driver_device());
  if (!device) return true;
  bool is_far = !device_is_capped(device) || budget_claim_quickly(device, size + device->small_growth);
  device->small_growth += is_far ? size : 0;
  return device_unlock_with(device, is_far);
}

Bytes growth_of_stacks(Bytes bytes_per_thread) {
  size_t now;
  SPARE_CAPTURES;
  if (!bytes_per_thread || real.cuCtxGetLimit(&now, LIMIT_STACK) != SUCCESS || bytes_per_thread <= bounded(now)) return 0;
  Bytes more = round_up((uint64_t)bytes_per_thread, 16) - bounded(now);
  return round_up((uint64_t)product((uint64_t)more, (uint64_t)driver_threads(driver_device())), PAGE);
}

int growth_begin_stacks(Growth *growth, Bytes bytes_per_thread) {
  *growth = (Growth){.device = -1};
  Bytes stacks = growth_of_stacks(bytes_per_thread);
  return stacks ? growth_begin(growth, stacks, false) : SUCCESS;
}

void growth_measure(void) {
  Device *device = device_lock(driver_device());
  if (!device) return;
  if (device_is_capped(device)) measure_all(device);
  device_unlock(device);
}
