/* Asking a job's other members for memory that they only cache. Their attendants do the freeing. */
#pragma once
#include "core/device.h"

/* Ask, and wait for all that answer in time. Unlocks the device meanwhile. False if nobody was there to ask. */
bool siblings_ask(Device *device);
/* For the attendant: call `give_back` if somebody has asked since the last time. */
void siblings_serve(void (*give_back)(void));
void siblings_after_fork(void);
