/* How long each kind of launch has taken on the card. The table is lossy: a kind may push another out. */
#pragma once
#include "platform/driver.h"

/* Launches are of one kind if they have the same kernel or graph, and about the same number of blocks. It is never 0. */
uint64_t durations_kind(Handle work, uint64_t blocks);
/* Nanoseconds, or 0 if that kind has not been timed. */
int64_t durations_of(uint64_t kind);
/* Takes between 1 ns and 4 s. */
void durations_note(uint64_t kind, int64_t taken);
