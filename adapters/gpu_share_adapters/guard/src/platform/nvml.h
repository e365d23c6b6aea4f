/* A process's memory as nvidia-smi shows it. */
#pragma once
#include <stdbool.h>
#include <sys/types.h>

#include "platform/bytes.h"

/* Begin to start NVML and to find a card, whose `uuid` must last. Each takes 6 ms, which can pass while the driver
 * makes a context. */
void nvml_start(const char *uuid);
/* Find NVML's handle of the card with this UUID (no prefix), or NULL. False if NVML is still starting. */
bool nvml_card(const char *uuid, void **card);
/* -1 if NVML does not list the process or its size: older drivers in containers, WSL. */
Bytes nvml_use(void *card, pid_t pid);
/* An address in the real library, or NULL. */
const void *nvml_code(void);
