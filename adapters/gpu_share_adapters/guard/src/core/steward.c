#include "core/steward.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "platform/clock.h"
#include "platform/files.h"

enum { MOST_WORDS = 15 };

const struct ConfigPage *steward_page(const Config *config) {
  for (const struct ConfigPage *page = config->pages; page < config->pages + config->page_count; page++)
    if (page->members && page_line(page->text, "room")) return page;
  return NULL;
}

static bool placing_is(const struct ConfigPage *page, const char *word) {
  return page && !strncmp(field_after(page_line(page->text, "room")), word, strlen(word));
}

Bytes steward_room(const struct ConfigPage *page, const char *uuid) {
  Bytes size = config_limit_for(page_line(page->text, "room"), -1, uuid, 0);
  return size == UNLIMITED ? 0 : size;
}

bool steward_must_place(const struct ConfigPage *page) { return placing_is(page, "pending"); }

bool steward_has_room(const Config *config, const char *folder) {
  for (const struct ConfigPage *page = config->pages; page < config->pages + config->page_count; page++)
    if (page->folder == folder) return page_line(page->text, "room") && !steward_must_place(page);
  return false;
}

/* The pages inside a job that was placed late were copied from it before that. */
const char *steward_cards(const Config *config) {
  const struct ConfigPage *page = steward_page(config);
  return page_line(placing_is(page, "late") ? page->text : config->pages[0].text, "cards");
}

void steward_share_record(const struct ConfigPage *page) {
  const char *about = placing_is(page, "late") ? page_line(page->text, "about") : NULL;
  if (!about) return;
  char path[PATH_MAX];
  const char *record = field_after(field_after(about));
  snprintf(path, sizeof path, "%.*s", (int)field_length(record), record);
  int file = open(path, O_RDONLY | O_NONBLOCK | O_NOFOLLOW);
  if (file >= 0) flock(file, LOCK_SH);
}

static bool is_in_office(const char *folder) { return page_in_folder_is_locked(folder, STEWARD_BYTE); }

/* A helper that carried the job's variables would count as a member, and ours may be for another Python. */
static bool is_for_helpers(const char *entry) {
  static const char *const ours[] = {"GPU_SHARE_", "_GPU_SHARE_", "LD_PRELOAD=", "PYTHON"};
  for (size_t i = 0; i < sizeof ours / sizeof *ours; i++)
    if (!strncmp(entry, ours[i], strlen(ours[i]))) return false;
  return true;
}

/* The first process ends once the steward is in office, and nobody's child. */
static void run_to_its_end(char **words) {
  size_t count = 0, kept = 0;
  while (environ && environ[count]) count++;
  char **variables = calloc(count + 2, sizeof *variables);
  if (!variables) return;
  for (size_t i = 0; i < count; i++)
    if (is_for_helpers(environ[i])) variables[kept++] = environ[i];
  variables[kept] = JOB_VARIABLE "=";
  posix_spawn_file_actions_t streams;
  posix_spawn_file_actions_init(&streams);
  for (int stream = 0; stream < 3; stream++) posix_spawn_file_actions_addopen(&streams, stream, "/dev/null", O_RDWR, 0);
  pid_t child;
  if (posix_spawn(&child, *words, &streams, NULL, words, variables) == 0)
    while (waitpid(child, NULL, 0) < 0 && errno == EINTR) continue;
  posix_spawn_file_actions_destroy(&streams);
  free(variables);
}

bool steward_summon(const struct ConfigPage *page) {
  if (is_in_office(page->folder)) return true;
  const char *line = page_line(page->text, "steward");
  char *command = line ? strndup(line, strcspn(line, "\n")) : NULL, *rest = command, *words[MOST_WORDS + 1] = {0};
  int count = 0;
  while (rest && count < MOST_WORDS - 1) words[count++] = strsep(&rest, "\t");
  words[count] = (char *)page->folder;
  if (command) run_to_its_end(words);
  free(command);
  return is_in_office(page->folder);
}

void steward_relay(const struct ConfigPage *page) {
  Members *members = page ? page->members : NULL;
  for (uint32_t said; members && (said = members->notes_said) != members->notes;)
    if (atomic_compare_exchange_strong(&members->notes_said, &said, said + 1))
      fprintf(stderr, "gpu-share: %.*s\n", NOTE_SIZE, members->note[said % NOTES]);
}

static _Atomic uint32_t *bell(void) {
  static _Atomic uint32_t unshared;
  const Config *config = latest_config;
  Members *members = config->page_count ? config->pages[config->page_count - 1].members : NULL;
  return members ? &members->bell : &unshared;
}

uint32_t bell_count(void) { return *bell(); }

void bell_ring(void) {
  ++*bell();
  syscall(SYS_futex, bell(), FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void bell_await(uint32_t count, int64_t nanoseconds) {
  syscall(SYS_futex, bell(), FUTEX_WAIT, count, &(struct timespec){nanoseconds / SECOND, nanoseconds % SECOND}, NULL, 0);
}
