/* What the files of the simulated NVML share. A device handle points to the card on the board. */
#pragma once
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../board/board.h"

/* The driver whose calls and structures these are. releases.py builds older ones. */
#ifndef MAJOR
#define MAJOR 580
#define MINOR 95
#endif
#ifndef DRIVER_VERSION
#define DRIVER_VERSION 13000
#endif
#define SINCE(major, minor) (MAJOR * 1000 + MINOR >= (major) * 1000 + (minor))

enum {
  OK = 0,
  INVALID_ARGUMENT = 2,
  NOT_SUPPORTED = 3,
  NO_PERMISSION = 4,
  NOT_FOUND = 6,
  INSUFFICIENT_SIZE = 7,
  DRIVER_NOT_LOADED = 9,
};

#define ALIAS(name, target) extern __typeof(target) name __attribute__((alias(#target)));

static inline int index_of(const Card *card) { return card - board()->cards; }
static inline int in_mig_mode(const Card *card) { return board_instance(index_of(card), 0) >= 0; }
