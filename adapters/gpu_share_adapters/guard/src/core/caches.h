/* Memory that the driver keeps for reuse: stream-ordered pools and the memory of graphs. What counts is
 * what they have reserved, not what is allocated from them. Every function takes a locked device. */
#pragma once
#include "core/device.h"

Bytes pool_figure(const Pool *pool, int attribute);
/* NULL if the host has no memory for the record. */
Pool *pool_add(Device *device, Handle handle, bool managed);
/* The pool that cuMemAllocAsync uses, or NULL if the device has none. Applies POOL_RETAIN. */
Pool *pool_current(Device *device);
/* Find the current pool again, after the program or the limits changed it. */
void pool_renew(Device *device);
void pool_read(Device *device, Pool *pool);

void graph_memory_read(Device *device);
void caches_read(Device *device);
/* Give back what is not in use. False if that was nothing. */
bool caches_trim(Device *device);
/* What was freed in stream order can be trimmed only once the stream has got that far. Unlocks meanwhile. */
void caches_await(Device *device, Handle stream);
