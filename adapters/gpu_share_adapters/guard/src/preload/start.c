/* What is done before main: learn the job and this program's name, and show that the job is alive. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include "preload/preload.h"

char page_folder[PATH_MAX];
char **first_variables;
EXPORT char gpu_share_programs_v1[LONGEST_PROGRAMS];

/* AddressSanitizer ends a program in which it is not the first library, unless it is told this. */
EXPORT const char *__asan_default_options(void);
const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

static bool begins(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

static bool is_kept(const char *variable) {
  if (begins(variable, "_GPU_SHARE_")) return !begins(variable, "_GPU_SHARE_PYTEST_"); /* those are for one process */
  return begins(variable, "GPU_SHARE_") || begins(variable, "CUDA_VISIBLE_DEVICES=") || begins(variable, "CUDA_DEVICE_ORDER=") ||
         begins(variable, "LD_LIBRARY_PATH=");
}

/* A copy, since the program may clear its environment, or overwrite it with its title. */
static void keep_variables(void) {
  size_t count = 1, size = 0;
  for (char **each = environ; each && *each; each++)
    if (is_kept(*each)) count++, size += strlen(*each) + 1;
  char **copy = mmap(NULL, count * sizeof *copy + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copy == MAP_FAILED) return;
  char *text = (char *)(copy + count);
  first_variables = copy;
  for (char **each = environ; each && *each; each++)
    if (is_kept(*each)) text = stpcpy(*copy++ = text, *each) + 1;
}

/* A page that somebody holds is not tidied away. A mapping keeps the lock, through forks, without a descriptor. */
static void hold_page(void) {
  char path[PATH_MAX];
  stpcpy(stpcpy(path, page_folder), "/" MEMBERS_FILE);
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return;
  if (flock(file, LOCK_SH | LOCK_NB) == 0) mmap(NULL, 1, PROT_NONE, MAP_SHARED, file, 0);
  close(file);
}

void preload_ready(void) {
  static bool ready;
  if (ready) return;
  ready = true;
  folder_of((void *)preload_ready, page_folder);
  programs_find_calls();
}

__attribute__((constructor)) static void start(int count, char **arguments) {
  static char variable[sizeof PROGRAMS_VARIABLE + LONGEST_PROGRAMS];
  preload_ready();
#ifdef __GLIBC__ /* only glibc gives a constructor these, and this library may be loaded beside another */
  extern const char *gnu_get_libc_version(void) __attribute__((weak));
  if (!gnu_get_libc_version || !count) arguments = NULL;
#else
  (void)count, arguments = NULL;
#endif
  program_lineage(arguments, variable_in(environ, PROGRAMS_VARIABLE), gpu_share_programs_v1);
  stpcpy(stpcpy(variable, PROGRAMS_VARIABLE "="), gpu_share_programs_v1);
  putenv(variable);
  keep_variables();
  hold_page();
}
