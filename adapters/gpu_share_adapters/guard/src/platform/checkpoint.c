#include "platform/checkpoint.h"

#include <unistd.h>

#include "platform/driver.h"

enum { LOCK_MILLISECONDS = 1000 };

bool checkpoint_is_offered(void) { return (void *)real.cuCheckpointProcessRestore != (void *)driver_lacks_it; }

int checkpoint_park(void) {
  int result = real.cuCheckpointProcessLock(getpid(), &(CheckpointOptions){.milliseconds = LOCK_MILLISECONDS});
  if (result != SUCCESS) return result;
  result = real.cuCheckpointProcessCheckpoint(getpid(), &(CheckpointOptions){0});
  if (result != SUCCESS) real.cuCheckpointProcessUnlock(getpid(), &(CheckpointOptions){0});
  return result;
}

int checkpoint_restore(void) {
  return real.cuCheckpointProcessRestore(getpid(), &(CheckpointOptions){0}) ?: real.cuCheckpointProcessUnlock(getpid(), &(CheckpointOptions){0});
}
