/* A tenant is alive while its process holds a POSIX lock on byte 1 + slot of the board. The kernel drops that
 * lock on any death and on exec, children do not inherit it, and testing it needs no process ids. */
#include "board.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static Board *mapped;
/* Never closed: closing any descriptor of a file drops all of the process's POSIX locks on it. */
static int board_fd = -1, log_fd = -1;
static int slot = -1;
static char machine[PATH_MAX / 2];

static void forget_slot(void) { slot = -1; }

static int open_in(const char *folder, const char *name, int flags) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  return open(path, flags | O_CLOEXEC);
}

static void map_board(void) {
  const char *folder = getenv("SIMULATED_GPU");
  if (!folder || (board_fd = open_in(folder, "board", O_RDWR)) < 0) return;
  snprintf(machine, sizeof machine, "%s", folder);
  log_fd = open_in(folder, "events", O_WRONLY | O_APPEND);
  void *memory = mmap(NULL, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, board_fd, 0);
  if (memory != MAP_FAILED) mapped = memory;
  pthread_atfork(NULL, NULL, forget_slot);
}

Board *board(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, map_board);
  return mapped;
}

static const char *suspension_mark(char path[PATH_MAX]) {
  snprintf(path, PATH_MAX, "%s/suspended-%d", machine, getpid());
  return path;
}

void board_suspend(int is_suspended) {
  char path[PATH_MAX];
  if (is_suspended) close(creat(suspension_mark(path), 0666));
  else unlink(suspension_mark(path));
}

void board_await_resumption(void) {
  char path[PATH_MAX];
  if (access(suspension_mark(path), F_OK) == 0) board_log("blocked", -1, 0, 0);
  while (access(path, F_OK) == 0) usleep(5000);
}

static int lock_byte(int command, short type, int byte) {
  struct flock range = {.l_type = type, .l_start = byte, .l_len = 1};
  int result;
  while ((result = fcntl(board_fd, command, &range)) < 0 && errno == EINTR) continue;
  return result == 0;
}

int board_alive(int tenant, pid_t *pid) {
  /* The OFD form of the query also sees the caller's own POSIX locks. */
  struct flock range = {.l_type = F_WRLCK, .l_start = 1 + tenant, .l_len = 1};
  if (!mapped->tenants[tenant].taken || fcntl(board_fd, F_OFD_GETLK, &range) < 0) return 0;
  if (pid) *pid = range.l_pid;
  return range.l_type != F_UNLCK;
}

Tenant board_own(void) { return slot < 0 ? (Tenant){0} : mapped->tenants[slot]; }

size_t board_used(int card) {
  size_t used = mapped->cards[card].others;
  for (int tenant = 0; tenant < MAX_TENANTS; tenant++) {
    size_t held = mapped->tenants[tenant].held[card];
    if (held && (tenant == slot || board_alive(tenant, NULL))) used += held;
  }
  return used;
}

size_t board_free(int card) {
  size_t usable = mapped->cards[card].total - mapped->cards[card].reserved, used = board_used(card);
  return used < usable ? usable - used : 0;
}

int board_instance(int card, int rank) {
  for (int index = 0; index < mapped->card_count; index++)
    if (mapped->cards[index].parent == card && rank-- == 0) return index;
  return -1;
}

static int take_slot(void) {
  for (int tenant = 0; tenant < MAX_TENANTS; tenant++) {
    if (board_alive(tenant, NULL)) continue;
    /* Cleared before it is locked, so that no reader counts the dead owner's memory again. */
    memset(&mapped->tenants[tenant], 0, sizeof(Tenant));
    if (!lock_byte(F_SETLK, F_WRLCK, 1 + tenant)) continue;
    mapped->tenants[tenant].taken = 1;
    return tenant;
  }
  return -1;
}

/* Byte 0 orders processes; the driver's own mutex orders the threads of one. */
int board_book(int card, int64_t bytes, int contexts) {
  if (!bytes && !contexts) return 1;
  lock_byte(F_SETLKW, F_WRLCK, 0);
  if (slot < 0) slot = take_slot();
  int fits = slot >= 0 && (bytes <= 0 || (size_t)bytes <= board_free(card));
  if (fits) {
    mapped->tenants[slot].held[card] += bytes;
    mapped->tenants[slot].contexts[card] += contexts;
    board_log("book", card, llabs(bytes), 0);
  }
  lock_byte(F_SETLK, F_UNLCK, 0);
  return fits;
}

int board_log(const char *call, int card, size_t bytes, int result) {
  if (!board() || log_fd < 0) return result;
  size_t held = card >= 0 && slot >= 0 ? mapped->tenants[slot].held[card] : 0;
  size_t used = card >= 0 ? board_used(card) : 0;
  char line[200];
  int length = snprintf(line, sizeof line, "%d %s %d %zu %d %zu %zu\n", getpid(), call, card, bytes, result, held, used);
  if (write(log_fd, line, length) < 0) log_fd = -1;
  return result;
}
