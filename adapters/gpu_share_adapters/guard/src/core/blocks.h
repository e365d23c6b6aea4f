/* Counting memory that has one size from its allocation to its release. */
#pragma once
#include "core/device.h"
#include "core/table.h"

/* A release under way. The driver may wait for kernels in it, so the device is not locked meanwhile. */
typedef struct { Entry entry; uint64_t measurements; } Release;

/* Count a block of the current context on a locked device. */
void block_add(Device *device, Kind kind, uint64_t key, Bytes size, bool managed);
/* Call these around the driver's call; the second passes on its result. Unknown blocks are ignored. */
Release block_releasing(Kind kind, uint64_t key);
int block_released(const Release *release, int result);
