/* A thunk stands before each of the driver's functions. It is one jump, whose target can be changed at any time. */
#pragma once
#include <stdint.h>

enum { MOST_THUNKS = 3072 };

/* No call has more than 15 integers or two floats, so these carry the arguments of every one. */
#define ANY_INTEGERS(X) X(0), X(1), X(2), X(3), X(4), X(5), X(6), X(7), X(8), X(9), X(10), X(11), X(12), X(13), X(14), X(15)
#define AS_PARAMETER(n) uintptr_t word##n
#define AS_ARGUMENT(n) word##n
#define ANY_PARAMETERS ANY_INTEGERS(AS_PARAMETER), double real0, double real1
#define ANY_ARGUMENTS ANY_INTEGERS(AS_ARGUMENT), real0, real1

/* The first thunks are exported under the driver's names, in the order of HOOKS and OTHER_EXPORTS. */
void *thunk_address(int index);
/* A target that serves many thunks can take (ANY_PARAMETERS, double). The bits of that last argument are `index`. */
void thunk_lead_to(int index, void *target);
/* Make the first `count` thunks that have no target unknown to dlsym, as they are in the driver behind. */
void thunks_hide(void *const *targets, int count);
