#include "platform/program.h"

#include <dlfcn.h>
#include <limits.h>
#include <string.h>
#include <sys/auxv.h>

const char *base_name(const char *path) {
  const char *slash = strrchr(path, '/');
  return slash ? slash + 1 : path;
}

const char *variable_in(char *const *environment, const char *name) {
  size_t length = strlen(name);
  for (; environment && *environment; environment++)
    if (!strncmp(*environment, name, length) && (*environment)[length] == '=') return *environment + length + 1;
  return NULL;
}

bool folder_of(const void *address, char *folder) {
  Dl_info library;
  if (!dladdr(address, &library) || !library.dli_fname) return false;
  size_t length = (size_t)(base_name(library.dli_fname) - library.dli_fname);
  if (!length || length > PATH_MAX / 2) return false; /* room is left for a file's name */
  memcpy(folder, library.dli_fname, length);
  folder[length - 1] = 0;
  return true;
}

static bool is_python(const char *name) {
  size_t stem = !strncmp(name, "python", 6) ? 6 : !strncmp(name, "pypy", 4) ? 4 : 0;
  return stem && !name[stem + strspn(name + stem, "0123456789.t")];
}

/* An interpreter's script or -m module; "" for -c and for stdin. */
static const char *python_target(char *const *rest, bool *is_module) {
  for (const char *word; (word = *rest++) && strcmp(word, "-");) {
    if (*word != '-') return word;
    bool takes_next = !strcmp(word, "--check-hash-based-pycs");
    const char *option = word[1] == '-' ? NULL : strpbrk(word, "cmWX");
    if (option && *option == 'c') break;
    if (option && (*is_module = *option == 'm')) return option[1] ? option + 1 : *rest ? *rest : "";
    if ((takes_next || (option && !option[1])) && !*rest++) break;
  }
  return "";
}

/* Behind a #! line the kernel puts the interpreter first, with one argument at most, and then the script. */
static const char *program_path(char *const *arguments, bool *is_module) {
  const char *started = (const char *)getauxval(AT_EXECFN);
  if (!arguments || !arguments[0]) return "";
  for (int at = 1; started && at <= 2 && arguments[at]; at++)
    if (!strcmp(arguments[at], started)) return started;
  return is_python(base_name(arguments[0])) ? python_target(arguments + 1, is_module) : arguments[0];
}

static size_t own_key(char *const *arguments, char *key) {
  bool is_module = false;
  const char *name = program_path(arguments, &is_module), *end = name + strlen(name);
  while (end > name && end[-1] == '/') end--;
  for (const char *at = name; at < end; at++)
    if (*at == '/') name = at + 1;
  if (!is_module && end - name >= 3 && !strncmp(end - 3, ".py", 3)) end -= 3;
  size_t length = 0;
  for (; name < end && length < NAME_MAX; name++) {
    char c = *name >= 'a' && *name <= 'z' ? (char)(*name - 'a' + 'A') : *name;
    if ((c & 0xc0) == 0x80) continue; /* a character of several bytes is one sign */
    key[length++] = (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ? c : '_';
  }
  return length;
}

int program_position(const char *programs, const char *key, size_t length) {
  for (int position = 0; *programs; position++) {
    size_t size = strcspn(programs, ",");
    if (size == length && !strncmp(programs, key, length)) return position;
    programs += size + (programs[size] == ',');
  }
  return -1;
}

void program_lineage(char *const *arguments, const char *ancestors, char programs[LONGEST_PROGRAMS]) {
  size_t end = own_key(arguments, programs);
  programs[end] = 0;
  for (size_t size; ancestors && *ancestors; ancestors += size + (ancestors[size] == ',')) {
    size = strcspn(ancestors, ",");
    if (!size || end + size + 2 > LONGEST_PROGRAMS || program_position(programs, ancestors, size) >= 0) continue;
    if (end) programs[end++] = ',';
    memcpy(programs + end, ancestors, size);
    programs[end += size] = 0;
  }
}
