/* Keeping only a little work queued on each stream, so that a job that is held back soon leaves the card free.
 * The limit is a time and not a count. A program needs many small kernels queued to keep the card busy, and a few
 * large ones already keep the urgent job waiting. Events between the launches show what has ended, and how long it took.
 * Whatever fails here, the launch goes ahead. */
#pragma once
#include "platform/driver.h"

/* Call it before a launch on a stream that is not being captured. It waits until the earlier launches there are nearly
 * done, and calls `meanwhile` as it does. `kind` is from durations_kind. The per-thread stream must be named as such. */
void backlog_limit(int device, Handle stream, uint64_t kind, void (*meanwhile)(int device));
/* The context has ended, and its events with it. */
void backlog_forget(int device, Handle context);
