/* A process's memory as nvidia-smi shows it. */
#pragma once
#include <sys/types.h>

#include "bytes.h"

/* NVML's handle of the card with this UUID (no prefix), or NULL. Starts NVML at the first call. */
void *nvml_card(const char *uuid);
/* -1 if NVML does not list the process or its size: older drivers in containers, WSL. */
Bytes nvml_use(void *card, pid_t pid);
