/* However a program reaches for the driver, by any name, by its full path or by linking, it gets the guard. */
#include <dlfcn.h>
#include <errno.h>
#include <inttypes.h>
#include <link.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "preload/preload.h"

typedef void *Open(const char *, int);
typedef struct { const char *guard, *driver; } Loaded;

static Open *next_dlopen(void) {
  static Open *_Atomic next;
  if (!next) next = dlsym(RTLD_NEXT, "dlopen");
  return next;
}

bool names_driver(const char *path) {
  const char *name = base_name(path);
  return !strncmp(name, "libcuda.so", 10) && (!name[10] || name[10] == '.');
}

static bool is_guards(const char *path) { return strstr(path, ROOT_MARK) || strstr(path, RELEASED_MARK); }

static int note_library(struct dl_phdr_info *library, size_t size, void *result) {
  Loaded *found = result;
  const char **place = is_guards(library->dlpi_name) ? &found->guard : &found->driver;
  if (size && !*place && names_driver(library->dlpi_name)) *place = library->dlpi_name;
  return 0;
}

static Loaded loaded(void) {
  Loaded found = {NULL, NULL};
  dl_iterate_phdr(note_library, &found);
  return found;
}

const char *bare_driver(void) {
  Loaded found = loaded();
  return found.guard ? NULL : found.driver;
}

const char *driver_on(const char *search, char path[PATH_MAX]) {
  for (size_t length; search && *search; search += length + (search[length] != 0)) {
    length = strcspn(search, ":;");
    snprintf(path, PATH_MAX, "%.*s/" GUARD_FILE, (int)length, search);
    if (length && !is_guards(path) && access(path, F_OK) == 0) return path;
  }
  return NULL;
}

static bool make_link(const char *folder, const char *name, const char *target) {
  char path[PATH_MAX];
  stpcpy(stpcpy(stpcpy(path, folder), "/"), name);
  return symlink(target, path) == 0 || errno == EEXIST;
}

/* The view, before the NVML that lies beside `driver` or else the job's. Where neither is in reach it could not load. */
static void link_view(const char *folder, const char *driver) {
  char nvml[PATH_MAX + sizeof NVML_FILE + sizeof VIEW_FILE];
  stpcpy(stpncpy(nvml, driver, (size_t)(base_name(driver) - driver)), VIEW_FILE);
  if (access(nvml, F_OK)) stpcpy(stpcpy(nvml, page_folder), "/" NVML_FILE);
  if (access(nvml, F_OK) == 0 && make_link(folder, NVML_FILE, nvml)) make_link(folder, VIEW_FILE, "../" VIEW_FILE);
}

/* A driver that is not the job's, as in a container or a compatibility package, gets links of its own. */
bool folder_for(const char *driver, char folder[PATH_MAX]) {
  char wanted[PATH_MAX], usual[PATH_MAX];
  stpcpy(stpcpy(folder, page_folder), "/" DRIVER_FILE);
  bool is_usual = !driver || !realpath(driver, wanted) || (realpath(folder, usual) && !strcmp(wanted, usual));
  char *end = stpcpy(folder, page_folder);
  if (is_usual) return true;
  uint64_t hash = 0;
  for (const char *at = wanted; *at; at++) hash = (hash ^ (uint8_t)*at) * 0x100000001b3;
  sprintf(end, "/%016" PRIx64, hash);
  if (mkdir(folder, 0755) == 0) chmod(folder, 0755); /* whatever the umask */
  link_view(folder, wanted);
  return make_link(folder, DRIVER_FILE, wanted) && make_link(folder, "libcuda.so", "../" GUARD_FILE) &&
         make_link(folder, GUARD_FILE, "../" GUARD_FILE);
}

static bool load_guard(const char *driver) {
  char path[PATH_MAX];
  return folder_for(driver, path) && next_dlopen()(strcat(path, "/" GUARD_FILE), RTLD_LAZY);
}

/* The path to open in place of `path`, which names the driver. The guard is never unloaded, so its name stays. */
__attribute__((noinline)) static const char *in_front_of(const char *path, int mode) {
  static atomic_bool said;
  char found[PATH_MAX];
  bool has_folder = strchr(path, '/');
  Loaded before = loaded();
  if (strstr(path, RELEASED_MARK) || (has_folder && access(path, F_OK))) return path;
  if (before.guard) return before.guard;
  if (is_guards(path) || (mode & RTLD_NOLOAD && !before.driver)) return path;
  preload_ready();
  /* Two drivers in one process would not work, so only one that is not loaded yet can yield to the job's. */
  const char *search = variable_in(first_variables, "LD_LIBRARY_PATH");
  if (load_guard(before.driver ?: has_folder ? path : driver_on(search, found)) || (!before.driver && load_guard(NULL)))
    return loaded().guard;
  const char *reason = dlerror();
  if (!atomic_exchange(&said, true))
    dprintf(2, "gpu-share: process %d is not capped: the guard in %s cannot be loaded (%s); start it with gpu-share run from where it runs\n",
            getpid(), page_folder, reason ? reason : "its folder cannot be written");
  return path;
}

/* The job's NVML by its full path, or by the name without a version, would lead past the view. */
static const char *view_for(const char *path) {
  static char kept[PATH_MAX + sizeof NVML_FILE];
  char asked[PATH_MAX], file[sizeof kept], usual[PATH_MAX];
  preload_ready();
  char *name = stpcpy(stpcpy(file, page_folder), "/");
  stpcpy(name, NVML_FILE);
  if (!strcmp(path, VIEW_FILE) || !realpath(file, usual)) return path;
  if (strchr(path, '/') && !(realpath(path, asked) && !strcmp(asked, usual))) return path;
  stpcpy(name, VIEW_FILE);
  return strcpy(kept, file); /* every thread writes the same */
}

/* A library's RPATH may lead to the driver's folder, unless the guard already answers to that name. */
__attribute__((noinline)) static const char *prepared(const char *path, int mode) {
  if (names_driver(path)) return in_front_of(path, mode);
  if (!strncmp(base_name(path), VIEW_FILE, strlen(VIEW_FILE) - 2)) return view_for(path);
  if (strchr(path, '/') && !(mode & RTLD_NOLOAD) && links_to_driver(path)) in_front_of(GUARD_FILE, mode);
  return path;
}

/* This must stay a tail call: the loader finds RUNPATH and $ORIGIN by the address that called it. */
EXPORT void *dlopen(const char *path, int mode) {
  return next_dlopen()(path ? prepared(path, mode) : path, mode);
}
