#include "core/mps.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/context.h"
#include "core/supervisor.h"
#include "platform/clock.h"
#include "platform/driver.h"
#include "platform/files.h"
#include "platform/python.h"

#define PIPE_VARIABLE "CUDA_MPS_PIPE_DIRECTORY"
/* A server turns newcomers away while it ends another client. */
#define NOT_READY_WAIT (5 * SECOND)
enum { MPS_ENABLED = 133, CONNECTION_FAILED = 805, SERVER_NOT_READY = 807, TOO_MANY_CLIENTS = 808, TOO_MANY_CONNECTIONS = 809 };

static const int ENDING_SIGNALS[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};
static pid_t client;
static HelperCall ending;

static int open_in(const char *folder, const char *name, int flags) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  return open(path, flags | O_CLOEXEC);
}

/* The signal would kill the process with its work in flight. A helper first has the server take that work away. */
static void end_client_and_die(int number) {
  if (getpid() == client) { /* a forked child is no client */
    pid_t helper = vfork();
    if (!helper) {
      execve(*ending.words, ending.words, ending.variables);
      _exit(127);
    }
    while (helper > 0 && waitpid(helper, NULL, 0) < 0 && errno == EINTR) continue;
  }
  signal(number, SIG_DFL);
  raise(number);
}

/* A program's own handlers stay. A container's first process does not die of a signal that it does not handle. */
static void catch_fatal_signals(void) {
  struct sigaction ours = {.sa_handler = end_client_and_die, .sa_flags = SA_RESTART}, theirs;
  size_t count = sizeof ENDING_SIGNALS / sizeof *ENDING_SIGNALS;
  for (size_t i = 0; i < count; i++) sigaddset(&ours.sa_mask, ENDING_SIGNALS[i]);
  for (size_t i = 0; i < count && ending.variables && client != 1; i++)
    if (!sigaction(ENDING_SIGNALS[i], NULL, &theirs) && theirs.sa_handler == SIG_DFL) sigaction(ENDING_SIGNALS[i], &ours, NULL);
}

/* After Ctrl-C, Python ends by killing itself, which runs none of the driver's exit handlers. So the client is made
 * idle first. Python has dropped its own handler by now, and a second Ctrl-C ends the wait safely. */
static void finish_work(void) {
  if (getpid() != client) return;
  catch_fatal_signals();
  contexts_synchronize();
}

static int open_socket_file(void) { return open_in(getenv(PIPE_VARIABLE) ?: "/tmp/nvidia-mps", "control", O_PATH); }

static void prepare_safe_end(void) {
  static char pid[16];
  client = getpid();
  snprintf(pid, sizeof pid, "%d", client);
  open_socket_file(); /* never closed: _os/mps.py finds the client's daemon among its open files */
  ending = supervisor_helper_call(config_now(), "end-mps-client", pid);
  catch_fatal_signals();
  python_at_exit(finish_work);
}

/* A server takes only so many clients, so each locks a byte of `seats` for its life. See _mps/daemon.py.
 * Returns why there is no seat, or NULL. A daemon that is not ours has no such file. */
static const char *take_seat(const char *folder, int *seats) {
  if (!strstr(folder, ROOT_MARK)) return NULL;
  int fault = open_in(folder, "fault", O_PATH);
  if (fault >= 0) return close(fault), "its job's MPS server has had a fault";
  if ((*seats = open_in(folder, "seats", O_RDWR)) < 0) return "its job's MPS daemon is out of its reach";
  for (off_t seat = 0, count = lseek(*seats, 0, SEEK_END); seat < count; seat++)
    if (!fcntl(*seats, F_SETLK, &(struct flock){.l_type = F_WRLCK, .l_start = seat, .l_len = 1})) return NULL;
  return "the MPS server has as many clients as it can take";
}

static const char *refusal_of(int result) {
  if (result == TOO_MANY_CLIENTS || result == TOO_MANY_CONNECTIONS) return "the MPS server has as many clients as it can take";
  return result >= CONNECTION_FAILED && result <= SERVER_NOT_READY ? "the MPS server does not accept it" : NULL;
}

/* The driver reads the variable only in the first cuInit, even if that fails. So it is given the folder through a
 * descriptor. After a refusal that leads nowhere, and the next cuInit finds no daemon. */
static int start_as_client(const char *folder, unsigned flags) {
  char path[32];
  int result, way = open(folder, O_PATH | O_CLOEXEC); /* never closed, since the driver may connect again */
  snprintf(path, sizeof path, "/proc/self/fd/%d", way);
  setenv(PIPE_VARIABLE, access(path, F_OK) ? folder : path, true);
  for (int64_t start = now(); (result = real.cuInit(flags)) == SERVER_NOT_READY && now() - start < NOT_READY_WAIT;) usleep(100000);
  setenv(PIPE_VARIABLE, folder, true);
  if (refusal_of(result)) {
    int nowhere = open("/dev/null", O_PATH | O_CLOEXEC);
    dup3(nowhere, way, O_CLOEXEC);
    close(nowhere);
  }
  return result;
}

/* 1 or 0, or -1 where the driver is too old to tell. */
static int is_client(void) {
  int enabled = 0;
  return real.cuDeviceGetAttribute(&enabled, MPS_ENABLED, 0) == SUCCESS ? enabled != 0 : -1;
}

static int start_under(const char *folder, unsigned flags) {
  int seats = -1, result = SUCCESS;
  const char *reason = take_seat(folder, &seats);
  if (!reason) reason = refusal_of(result = start_as_client(folder, flags));
  if (reason) {
    setenv(PIPE_VARIABLE, "/dev/null", true);
    result = real.cuInit(flags);
  } else if (result == SUCCESS && !is_client()) { /* without a daemon the driver goes on in silence */
    reason = "the driver has not connected it to the MPS daemon";
  }
  if (reason && seats >= 0) close(seats);
  if (reason && result == SUCCESS) fprintf(stderr, "gpu-share: process %d runs with time slices, not MPS: %s\n", getpid(), reason);
  else if (reason) fprintf(stderr, "gpu-share: CUDA does not start in process %d: %s; start the job again\n", getpid(), reason);
  return result;
}

int mps_start_driver(unsigned flags) {
  const char *folder = getenv(MPS_VARIABLE);
  /* A client's children inherit the variable, but one that is outside --mps must not be drawn in. */
  if (!(folder && *folder) && strstr(getenv(PIPE_VARIABLE) ?: "", ROOT_MARK)) unsetenv(PIPE_VARIABLE);
  int result = folder && *folder ? start_under(folder, flags) : real.cuInit(flags);
  if (result != SUCCESS || client) return result;
  int answer = is_client();
  if (answer < 0) {
    int socket = open_socket_file();
    if ((answer = socket >= 0)) close(socket);
  }
  if (answer) prepare_safe_end();
  return result;
}
