/* What the hooks need of each other, beside the driver's own calls. */
#pragma once
#include "platform/driver.h"

/* Lead the exported names to the hooks and the driver. */
void gate_open(void);
/* Begin to count calls if the limits let the process rest. That is never undone. */
void gate_count_if_wanted(void);
/* What to hand to the program in place of a function that it has looked up. */
void *gate_before(const char *name, void *function);
void gate_after_fork(void);

void virtual_after_fork(void);
/* Examine every kernel again: handles may be given out anew, or the stacks have shrunk. */
void launches_forget(void);
void launches_note_context(void);
/* Load a kernel, and raise `*stack` to the bytes that each of its threads needs. Returns a driver's code. */
int launches_examine(Handle kernel, int *stack);
