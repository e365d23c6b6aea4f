/* This process's part of its job's reservation: working, resting or parked, and waiting to work again.
 * Here a swapped process counts as parked: both have left the card, and the gate is closed until they are back.
 *
 * A device's `reserved` is what the process may hold there without asking. Only the supervisor touches the ledger:
 * the process puts a request in its slots, and the supervisor answers there. Neither writes a word of the other's.
 */
#pragma once
#include "core/device.h"

/* Whether `size` more is within what is reserved. Takes a locked device. */
static inline bool room_covers(const Device *device, Bytes size) {
  return device->reserved >= device->limits.cap || (device->reserved && device_used(device) + device->growing + size <= device->reserved);
}

/* The same for a call that may take more than `size`. Unless the process has a request, that needs its whole cap. */
static inline bool room_covers_growth(const Device *device, Bytes size) { return room_covers(device, device->base && device->has_base ? size : LARGEST); }

/* Whether a process would wait for more room instead of being refused it. What is free on the card is then no limit to it.
 * `slot` is its slot for that card, or NULL if it has not started CUDA there. It may be another process's. */
bool room_would_wait(const Config *config, const Slot *slot, Bytes cap);
/* The same for this process. Takes a locked device. */
bool room_may_grow(const Device *device);

/* Wait until there is room for `size` more, and unlock the device meanwhile. False if the wait was given up.
 * A process without a request waits for its whole cap.
 * With `may_park` the thread counts as outside the driver, so that its process can be parked for a job that is
 * ahead of it. Its caller must then make no driver call after a failure. */
bool room_await(Device *device, Bytes size, bool may_park);
/* For a call that has found the gate closed: wait until it is open. Returns a driver's code. */
int room_wake(void);
/* With START_LOCK: wait until the job has a place, if it has none yet. */
bool room_await_place(void);
/* Whether this thread's last wait failed. The call clears that flag. */
bool room_was_denied(void);

/* For the attendant. `mark` is from activity.h, and none of these does anything if it is no longer current. */
void room_rest(uint64_t mark, int64_t idle_since);
bool room_park_if_told(uint64_t mark);
/* One short step towards a quick swap. True if there is more to do. */
bool room_prepare_swap(uint64_t mark);
/* The program has made calls again, or what hinders parking may have changed. */
void room_review(bool is_active);
bool room_is_awaited(void);
bool room_is_idle(void);
bool room_is_parked(void);
bool room_is_swapped(void);
/* The earliest time to rest again. */
int64_t room_awake_until(void);
void room_after_fork(void);
