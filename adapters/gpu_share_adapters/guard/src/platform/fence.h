/* A memory fence that one thread has the kernel run on all the others (membarrier, from Linux 4.14). */
#pragma once
#include <stdbool.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef SYS_membarrier
#define SYS_membarrier -1 /* headers older than the call */
#endif
enum { PRIVATE_EXPEDITED = 8, REGISTER_PRIVATE_EXPEDITED = 16 };

static inline bool fence_all_threads(void) { return syscall(SYS_membarrier, PRIVATE_EXPEDITED, 0, 0) == 0; }
static inline bool fence_prepare(void) { return syscall(SYS_membarrier, REGISTER_PRIVATE_EXPEDITED, 0, 0) == 0 && fence_all_threads(); }
