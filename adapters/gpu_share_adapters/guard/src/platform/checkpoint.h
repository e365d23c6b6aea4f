/* Moving this process's contexts and memory to host RAM and back. Between the two, every driver call blocks,
 * and the NVML in this process is suspended as well. */
#pragma once
#include <stdbool.h>

bool checkpoint_is_offered(void);
/* These return the driver's code. NOT_READY means that the process is busy. */
int checkpoint_park(void);
/* Without room on the card this fails, and so does every later try. */
int checkpoint_restore(void);
