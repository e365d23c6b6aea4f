/* Being a client of the Multi-Process Service. mps/control.py is the daemon, and describes the files that we share. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "driver.h"

enum { SERVER_MEBIBYTES = 66, SERVER_NOT_READY = 807 };
static struct { _Atomic int64_t busy_until; _Atomic int32_t error, has_exited; } *client;
static pid_t client_pid;

static const char *inside(const char *folder, const char *name) {
  static char path[4096];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  return path;
}

/* The error that a test wants newcomers to get: the file has the code, and perhaps how often to give it. */
static int refusal(void) {
  static int given;
  int code = OK, times = INT32_MAX;
  FILE *file = fopen(inside(getenv("SIMULATED_GPU"), "mps-refuses"), "r");
  if (file && fscanf(file, "%d %d", &code, &times) < 1) code = OK;
  if (file) fclose(file);
  return given++ < times ? code : OK;
}

/* A server that was given a card renumbers it, so a client finds it only as 0 or by its UUID. */
static int finds_card(const char *served) {
  const char *asked = getenv("CUDA_VISIBLE_DEVICES");
  return !asked || !strcmp(served, "-") || !strcmp(asked, "0") || !strcmp(asked, served);
}

int sim_mps_connect(void) {
  static const char *folder; /* as the real driver, it reads the variable only once */
  if (!folder) folder = strdup(getenv("CUDA_MPS_PIPE_DIRECTORY") ?: "");
  if (!*folder || getenv("SIMULATED_MPS_SERVER") || access(inside(folder, "nvidia-cuda-mps-control.pid"), F_OK)) return OK;
  for (int waits = 0; waits < 1000 && access(inside(folder, "serving"), F_OK); waits++) sim_pause(); /* the server is starting */
  FILE *file = fopen(inside(folder, "serving"), "r");
  if (!file) return OK;
  char served[64], name[32];
  int server, is_there = fscanf(file, "%d %63s", &server, served) == 2 && !kill(server, 0);
  fclose(file);
  if (!is_there || !access(inside(getenv("SIMULATED_GPU"), "mps-ignored"), F_OK)) return OK;
  int result = !access(inside(folder, "faulted"), F_OK) ? SERVER_NOT_READY : !finds_card(served) ? NO_DEVICE : refusal();
  if (result) return board_log("mpsConnect", -1, 0, result);
  snprintf(name, sizeof name, "clients/%d", client_pid = getpid());
  int descriptor = open(inside(folder, name), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (descriptor < 0 || ftruncate(descriptor, sizeof *client)) abort();
  client = mmap(NULL, sizeof *client, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  close(descriptor);
  return board_log("mpsConnect", -1, 0, OK);
}

int sim_mps_serve(void) {
  return getenv("SIMULATED_MPS_SERVER") && !board_book(sim_card(0), SERVER_MEBIBYTES * MIB, 1) ? OUT_OF_MEMORY : OK;
}

int sim_mps_is_client(void) { return client != NULL; }
int sim_mps_error(void) { return client ? client->error : OK; }

void sim_mps_note_work(int64_t until) {
  if (client) client->busy_until = until;
}

UNCOUNTED __attribute__((destructor)) static void note_exit(void) {
  if (client && getpid() == client_pid) client->has_exited = 1;
}
