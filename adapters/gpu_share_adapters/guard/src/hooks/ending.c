/* For a Python process that has made itself a job. Python's own exit handlers are not told the status. */
#include "platform/ending.h"

#include "platform/driver.h"

EXPORT void gpu_share_note_ending_v1(const char *path);
void gpu_share_note_ending_v1(const char *path) { ending_note_in(path); }
