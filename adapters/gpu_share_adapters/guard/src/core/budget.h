/* Whether memory fits under the limits. Every function takes a locked device. */
#pragma once
#include "core/measure.h"

/* A claim keeps `size` from the job's other processes until the device is unlocked.
 * This call asks neither NVML nor the clock, and so succeeds only far from the limits. */
bool budget_claim_quickly(Device *device, Bytes size);
/* This call waits for the reservation and has caches given back before it fails, for which it may unlock the device. */
bool budget_claim(Device *device, Bytes size);
/* After a failed claim: wait until `stream` has freed what it is going to, and claim again. */
bool budget_claim_again(Device *device, Bytes size, Handle stream);
/* Have caches given back now unless `size` is free. Unlocks meanwhile. */
void budget_make_room(Device *device, Bytes size);
/* For memory whose size shows only afterwards: false if use has risen from `before` and past a limit. */
bool budget_confirm(Device *device, Bytes before);
/* Record a refusal, and return the driver's code for it. */
int budget_refuse(Device *device);
/* Takes and returns the driver's answer to a call that our limits allowed, and records it if the card was full.
 * `size` is what the call asked for, or UNKNOWN_SIZE. */
enum { UNKNOWN_SIZE = -1 };
int budget_note_answer(Device *device, Bytes size, int result);
/* The program has got an out-of-memory error, so no retry follows. True if that refusal has just been recorded here. */
bool budget_settle(Device *device);
