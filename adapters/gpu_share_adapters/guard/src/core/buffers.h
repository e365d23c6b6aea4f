/* The buffers behind printf and assert, which come with the first code that needs them. The device is locked. */
#pragma once
#include "core/device.h"

/* What the next code that needs them is expected to take. */
Bytes buffers_cost(const Device *device);
/* Whether PyTorch is about to cache `size` of the room that its first kernel will need, whichever that is. */
bool buffers_are_due(const Device *device, Bytes size, Bytes room);
/* Have the driver take them now, by loading a kernel that asserts. */
void buffers_take(void);
