/* For the process that `run` has become. */
#include "platform/ending.h"

#include "preload/preload.h"

__attribute__((constructor)) static void note_ending(void) {
  const char *text = variable_in(environ, "_GPU_SHARE_ENDING") ?: "";
  long pid = 0;
  while (*text >= '0' && *text <= '9' && pid < INT_MAX) pid = pid * 10 + (*text++ - '0');
  if (*text == ':' && pid == getpid()) ending_note_in(text + 1);
}
