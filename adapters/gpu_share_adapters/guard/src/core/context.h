/* Waiting for the work of contexts, and the end of one, which takes its allocations and its code with it. */
#pragma once
#include "core/device.h"
#include "core/table.h"

/* Stop counting what a destroyed context held. Takes a locked device. */
void context_forget(Device *device, Handle context);
/* Release or reset a device's primary context by the driver's `call`, and forget it if that was its end. */
int context_end_primary(int (*call)(int), int index);
/* Wait for the kernels of every context of the process. For one thread at a time, which holds no device's lock.
 * Returns the driver's first error. */
int contexts_synchronize(void);
/* A live context of a locked device, or NULL. It stays valid only while the program makes no call. */
Handle context_on(const Device *device);
/* Before a context from cuCtxCreate is destroyed: take it from the table, and wait until we no longer use it. */
bool context_withdraw(Handle context, Entry *entry);
