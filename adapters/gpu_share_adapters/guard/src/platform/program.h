/* What a process was started with. Part of both libraries, so nothing here allocates. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

enum { LONGEST_PROGRAMS = 2048 };

const char *base_name(const char *path);
/* The value of a variable in `environment`, or NULL. */
const char *variable_in(char *const *environment, const char *name);
/* The folder of the library that holds `address`, by the path that it was loaded by. `folder` has PATH_MAX bytes. */
bool folder_of(const void *address, char *folder);
/* This program's override key and then those in `ancestors`, with commas between them: `lineage` in _process.py. */
void program_lineage(char *const *arguments, const char *ancestors, char programs[LONGEST_PROGRAMS]);
/* The position of a key among `programs`, or -1. */
int program_position(const char *programs, const char *key, size_t length);
