#include "platform/image.h"

#include <dlfcn.h>
#include <elf.h>
#include <stdint.h>
#include <string.h>

enum { LONGEST_SEARCH = 1 << 20 };
typedef struct { uint32_t magic, version; const char *content; } Wrapper;
typedef struct { uint32_t magic; uint16_t version, header_size; uint64_t size; } FatBinary;

static size_t size_of(const char *image) {
  if (!strncmp(image, "\x50\xed\x55\xba", 4)) return ((const FatBinary *)image)->header_size + ((const FatBinary *)image)->size;
  if (!strncmp(image, ELFMAG, SELFMAG)) return ((const Elf64_Ehdr *)image)->e_shoff;
  return strlen(image);
}

/* Compressed code hides its names. PyTorch's is known to assert throughout. */
static bool is_pytorchs(const void *image) {
  Dl_info library;
  return dladdr(image, &library) && library.dli_fname && strstr(library.dli_fname, "libtorch");
}

bool image_needs_buffers(const void *image) {
  static const char *const names[] = {"vprintf", "__assertfail", "malloc"};
  if (!image) return false;
  const char *content = strncmp(image, "\xb1\x43\x62\x46", 4) ? image : ((const Wrapper *)image)->content;
  size_t size = size_of(content);
  for (size_t i = 0; i < sizeof names / sizeof *names; i++)
    if (memmem(content, size < LONGEST_SEARCH ? size : LONGEST_SEARCH, names[i], strlen(names[i]))) return true;
  return is_pytorchs(content);
}
