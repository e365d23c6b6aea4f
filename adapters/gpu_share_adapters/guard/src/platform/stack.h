/* Whose code a thread is in. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

enum { MOST_FRAMES = 64, MOST_THREADS_IN_DRIVER = 128 };
typedef struct { void *frames[MOST_FRAMES]; int depth; } Stack;

/* This thread's. The first call loads a library. */
Stack stack_now(void);
/* Whether it holds code of a library that has `name` in its path. */
bool stack_has(const Stack *stack, const char *name);

/* Threads that sleep in the kernel, straight from the driver's code or NVML's. */
typedef struct { int count, ids[MOST_THREADS_IN_DRIVER]; } Sleepers;
Sleepers stack_sleepers(void);
bool sleepers_have(const Sleepers *sleepers, int id);
