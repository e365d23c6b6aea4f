#include "platform/stack.h"

#include <dirent.h>
#include <execinfo.h>
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "platform/driver.h"
#include "platform/nvml.h"

enum { NEAREST_WORDS = 40 }; /* the C library's own frames, between the driver and the kernel */

Stack stack_now(void) {
  Stack stack;
  stack.depth = backtrace(stack.frames, MOST_FRAMES);
  return stack;
}

static bool has_code_at(const struct dl_phdr_info *library, const void *address) {
  for (const ElfW(Phdr) *part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++)
    if (part->p_type == PT_LOAD && part->p_flags & PF_X && (uintptr_t)address - library->dlpi_addr - part->p_vaddr < part->p_memsz) return true;
  return false;
}

static bool is_on_stack(const struct dl_phdr_info *library, const Stack *stack) {
  for (int i = 0; i < stack->depth; i++)
    if (has_code_at(library, stack->frames[i])) return true;
  return false;
}

typedef struct { const Stack *stack; const char *name; } Search;

static int matches(struct dl_phdr_info *library, size_t size, void *argument) {
  const Search *search = argument;
  return size && strstr(library->dlpi_name, search->name) && is_on_stack(library, search->stack);
}

bool stack_has(const Stack *stack, const char *name) { return dl_iterate_phdr(matches, &(Search){stack, name}); }

typedef struct { int count; struct dl_phdr_info each[2]; } Libraries;

static int find_drivers(struct dl_phdr_info *library, size_t size, void *argument) {
  Libraries *found = argument;
  if (size && (has_code_at(library, (void *)real.cuInit) || has_code_at(library, nvml_code())))
    memcpy(&found->each[found->count++], library, offsetof(struct dl_phdr_info, dlpi_phnum) + sizeof library->dlpi_phnum);
  return found->count == 2;
}

/* The kernel tells a sleeping thread's stack pointer, as the eighth word of a file. */
static bool sleeps_in(const Libraries *libraries, int tasks, const char *id) {
  char text[320];
  snprintf(text, sizeof text, "%s/syscall", id);
  int file = openat(tasks, text, O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  ssize_t length = read(file, text, sizeof text - 1);
  close(file);
  text[length > 0 ? length : 0] = 0;
  Stack stack = {.depth = NEAREST_WORDS};
  struct iovec ours = {stack.frames, NEAREST_WORDS * sizeof(void *)}, theirs = {NULL, ours.iov_len};
  return sscanf(text, "%*s %*s %*s %*s %*s %*s %*s %p", &theirs.iov_base) == 1 &&
         process_vm_readv(getpid(), &ours, 1, &theirs, 1, 0) > 0 &&
         (is_on_stack(libraries->each, &stack) || is_on_stack(libraries->each + 1, &stack));
}

Sleepers stack_sleepers(void) {
  Sleepers found = {0};
  Libraries drivers = {0};
  dl_iterate_phdr(find_drivers, &drivers);
  DIR *tasks = opendir("/proc/self/task");
  for (struct dirent *task; tasks && found.count < MOST_THREADS_IN_DRIVER && (task = readdir(tasks));)
    if (*task->d_name != '.' && atoi(task->d_name) != syscall(SYS_gettid) && sleeps_in(&drivers, dirfd(tasks), task->d_name))
      found.ids[found.count++] = atoi(task->d_name);
  if (tasks) closedir(tasks);
  return found;
}

bool sleepers_have(const Sleepers *sleepers, int id) {
  for (int i = 0; i < sleepers->count; i++)
    if (sleepers->ids[i] == id) return true;
  return false;
}
