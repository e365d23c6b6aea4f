/* A job's first process that has no launcher notes its own exit status, for the history: _history/spool.py. */
#pragma once
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#pragma weak on_exit /* only glibc has it */

static struct { pid_t pid; char path[PATH_MAX]; } ending;

static void ending_write(int status, void *unused) {
  (void)unused;
  if (getpid() != ending.pid) return; /* a forked child */
  struct rusage own = {0}, children = {0};
  getrusage(RUSAGE_SELF, &own);
  getrusage(RUSAGE_CHILDREN, &children);
  int file = open(ending.path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (file < 0) return;
  dprintf(file, "%d %ld\n", status & 255, own.ru_maxrss > children.ru_maxrss ? own.ru_maxrss : children.ru_maxrss);
  close(file);
}

static void ending_note_in(const char *path) {
  if (!on_exit || strlen(path) >= sizeof ending.path) return;
  if (!ending.pid) on_exit(ending_write, NULL);
  ending.pid = getpid();
  strcpy(ending.path, path);
}
