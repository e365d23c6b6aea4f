/* What a library that is about to be opened is linked to. */
#include <elf.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "preload/preload.h"

enum { MOST_PARTS = 32, MOST_ENTRIES = 128 };

static size_t read_at(int file, void *items, size_t size, size_t count, uint64_t offset) {
  ssize_t got = pread(file, items, size * count, (off_t)offset);
  return got > 0 ? (size_t)got / size : 0;
}

static uint64_t offset_of(const Elf64_Phdr *parts, size_t count, uint64_t address) {
  for (size_t i = 0; i < count; i++)
    if (parts[i].p_type == PT_LOAD && address - parts[i].p_vaddr < parts[i].p_filesz) return address - parts[i].p_vaddr + parts[i].p_offset;
  return 0;
}

static bool names_driver_in(int file) {
  Elf64_Ehdr header;
  Elf64_Phdr parts[MOST_PARTS];
  Elf64_Dyn entries[MOST_ENTRIES];
  if (!read_at(file, &header, sizeof header, 1, 0) || memcmp(header.e_ident, ELFMAG, SELFMAG)) return false;
  size_t part_count = read_at(file, parts, sizeof *parts, header.e_phnum < MOST_PARTS ? header.e_phnum : MOST_PARTS, header.e_phoff), count = 0;
  for (size_t i = 0; i < part_count; i++)
    if (parts[i].p_type == PT_DYNAMIC) count = read_at(file, entries, sizeof *entries, MOST_ENTRIES, parts[i].p_offset);
  uint64_t names = 0;
  for (size_t i = 0; i < count && entries[i].d_tag != DT_NULL; i++)
    if (entries[i].d_tag == DT_STRTAB) names = offset_of(parts, part_count, entries[i].d_un.d_ptr);
  for (size_t i = 0; names && i < count && entries[i].d_tag != DT_NULL; i++) {
    char name[16] = "";
    if (entries[i].d_tag == DT_NEEDED && read_at(file, name, 1, sizeof name - 1, names + entries[i].d_un.d_val) && names_driver(name)) return true;
  }
  return false;
}

bool links_to_driver(const char *path) {
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return false;
  bool found = names_driver_in(file);
  close(file);
  return found;
}
