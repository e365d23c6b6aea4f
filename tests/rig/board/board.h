/* The board: one mapped file that describes the cards and says which process holds what on them.
 * board.py mirrors these structures. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define MIB ((size_t)1 << 20)
enum { MAX_CARDS = 32, MAX_TENANTS = 256 };
enum { NVML_WORKS, NVML_MISSING, NVML_DENIED, NVML_FOREIGN, NVML_UNLISTED, NVML_UNSIZED, NVML_ZERO };

/* A physical card or a MIG instance. Physical cards come first, in PCI order. */
typedef struct {
  char uuid[48], name[64];
  uint8_t uuid_bytes[16];
  uint64_t total, reserved, others;
  int32_t parent; /* the card that a MIG instance is cut from, else -1 */
  int32_t capability, multiprocessors, oversubscribes, pools, integrated, virtual_memory, exclusive;
} Card;

typedef struct {
  uint64_t held[MAX_CARDS];
  int32_t contexts[MAX_CARDS];
  int64_t taken;
} Tenant;

typedef struct {
  int32_t card_count, nvml;
  uint64_t context_cost, module_cost;
  /* The checkpoint calls: their cost, and a bit for each that hangs or fails. */
  uint64_t transfer_ns_per_mib, ram_per_mille;
  volatile uint32_t hanging, failing;
  /* One call that is to fail once, with this code, after so many have succeeded. */
  char faulty_call[40];
  _Atomic int32_t fault_after, fault_code;
  Card cards[MAX_CARDS];
  Tenant tenants[MAX_TENANTS];
} Board;

#pragma GCC visibility push(hidden)
/* The board of the machine named by SIMULATED_GPU, or NULL when there is none. */
Board *board(void);
/* Whether a tenant's process lives. Its pid is as the caller's namespace sees it, and 0 when out of sight. */
int board_alive(int tenant, pid_t *pid);
/* What this process holds. */
Tenant board_own(void);
size_t board_used(int card);
size_t board_free(int card);
/* The card's MIG instance of that rank, or -1. */
int board_instance(int card, int rank);
/* Changes what this process holds on a card. Returns 0 when the card has no room. */
int board_book(int card, int64_t bytes, int contexts);
/* A checkpoint suspends the NVML in its process too. The two libraries share only the machine's folder. */
void board_suspend(int is_suspended);
void board_await_resumption(void);
/* Appends to the event log and returns `result`. `card` may be -1. */
int board_log(const char *call, int card, size_t bytes, int result);
#pragma GCC visibility pop
