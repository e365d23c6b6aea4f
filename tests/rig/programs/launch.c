/* Starts a program with nothing of the environment but the simulated machine and the variables named.
 *
 *   launch HOW KEPT PROGRAM [ARGUMENT [ARGUMENT]]     HOW is a call of the C library; KEPT is one name, or -
 */
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define IS(name) !strcmp(how, #name)

int main(int count, char **arguments) {
  static char *kept[3];
  char *how = arguments[1], **command = arguments + 3, line[64];
  size_t length = strlen(arguments[2]), found = 0;
  for (char **each = environ; *each; each++)
    if (!strncmp(*each, "SIMULATED_GPU=", 14) || (!strncmp(*each, arguments[2], length) && (*each)[length] == '='))
      kept[found++] = *each;
  environ = kept;
  pid_t child;
  int status = 127 << 8;
  if (IS(execve)) execve(*command, command, kept);
  if (IS(execv)) execv(*command, command);
  if (IS(execvp)) execvp(*command, command);
  if (IS(execvpe)) execvpe(*command, command, kept);
  if (IS(execl)) execl(*command, *command, "libcuda.so.1", NULL);
  if (IS(execlp)) execlp(*command, *command, NULL);
  if (IS(execle)) execle(*command, *command, "libcuda.so.1", NULL, kept);
  if (IS(fexecve)) fexecve(open(*command, O_RDONLY), command, kept);
  if (IS(posix_spawn) && !posix_spawn(&child, *command, NULL, NULL, command, kept)) wait(&status);
  if (IS(posix_spawnp) && !posix_spawnp(&child, *command, NULL, NULL, command, kept)) wait(&status);
  if (IS(system)) status = system(*command);
  if (IS(popen) && fgets(line, sizeof line, popen(*command, "r"))) status = fputs(line, stdout) < 0;
  return count < 4 || status;
}
