#include "platform/thunks.h"

#include <link.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "platform/driver.h"
#include "platform/exports.h"

enum { THUNK_SIZE = 32 };

__attribute__((used)) void *_Atomic thunk_routes[MOST_THUNKS];
__attribute__((visibility("hidden"))) extern char thunks[];
__attribute__((visibility("hidden"))) extern const ElfW(Ehdr) __ehdr_start;

/* A thunk begins with the landing mark for indirect jumps (CET, BTI). It then puts its index in the register of a third
 * floating-point argument, which no function of the driver has, and jumps to its route. */
#if defined(__x86_64__)
#define THUNK "endbr64\n movl $thunk_index, %r11d\n movq %r11, %xmm2\n jmp *thunk_routes+8*thunk_index(%rip)\n"
#elif defined(__aarch64__)
#define THUNK \
  "hint 34\n mov x17, thunk_index\n fmov d2, x17\n" \
  "adrp x16, thunk_routes+8*thunk_index\n ldr x16, [x16, :lo12:thunk_routes+8*thunk_index]\n br x16\n"
#else
#error "the guard needs x86-64 or aarch64"
#endif

#define NAMED(symbol) ".globl " #symbol "\n.type " #symbol ", %function\n" #symbol ": one_thunk\n.size " #symbol ", 32\n"
#define NAMED_HOOK(symbol, ...) NAMED(symbol)
__asm__(".pushsection .text\n"
        ".macro one_thunk\n" THUNK ".balign 32\n.set thunk_index, thunk_index+1\n.endm\n"
        ".set thunk_index, 0\n.balign 32\nthunks:\n" HOOKS(NAMED_HOOK) OTHER_EXPORTS(NAMED)
        ".rept 3072-thunk_index\none_thunk\n.endr\n.popsection\n");
_Static_assert(MOST_THUNKS == 3072, "as in the assembly");

void *thunk_address(int index) { return thunks + index * THUNK_SIZE; }
void thunk_lead_to(int index, void *target) { thunk_routes[index] = target; }

static ElfW(Sym) *own_symbols(uintptr_t base) {
  const ElfW(Dyn) *entry = _DYNAMIC;
  while (entry->d_tag != DT_SYMTAB) entry++;
  return (ElfW(Sym) *)(entry->d_un.d_ptr < base ? base + entry->d_un.d_ptr : entry->d_un.d_ptr);
}

/* The loader passes over a symbol whose value is zero. Where the table may not be written, such calls only fail. */
void thunks_hide(void *const *targets, int count) {
  uintptr_t base = (uintptr_t)&__ehdr_start;
  ElfW(Sym) *symbol = own_symbols(base);
  const ElfW(Phdr) *part = (const ElfW(Phdr) *)(base + __ehdr_start.e_phoff);
  while (part->p_type != PT_LOAD || (uintptr_t)symbol - base - part->p_vaddr >= part->p_memsz) part++;
  uintptr_t start = (base + part->p_vaddr) & -(uintptr_t)getpagesize(), size = base + part->p_vaddr + part->p_memsz - start;
  int access = PROT_READ | (part->p_flags & PF_X ? PROT_EXEC : 0) | (part->p_flags & PF_W ? PROT_WRITE : 0);
  if (mprotect((void *)start, size, access | PROT_WRITE)) return;
  for (int seen = 0; seen < count; symbol++) {
    uintptr_t index = (base + symbol->st_value - (uintptr_t)thunks) / THUNK_SIZE;
    if (index >= (uintptr_t)count) continue;
    seen++;
    if (!targets[index]) symbol->st_value = 0;
  }
  mprotect((void *)start, size, access);
}
