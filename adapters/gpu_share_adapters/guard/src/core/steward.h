/* Reaching the job's steward, the helper that keeps its reservation true (gpu_share/_steward), and the other members. */
#pragma once
#include "core/config.h"

/* The innermost page that has a reservation, or is to get one; or NULL. */
const struct ConfigPage *steward_page(const Config *config);
/* What that page's job was admitted with on a card. */
Bytes steward_room(const struct ConfigPage *page, const char *uuid);
bool steward_has_room(const Config *config, const char *folder);
/* Whether its job has yet to be given a place. */
bool steward_must_place(const struct ConfigPage *page);
/* The fields of the line that names this process's cards, or NULL if it may use all. */
const char *steward_cards(const Config *config);
/* Hold the reservation that the steward has made, for as long as this process or a child lives. */
void steward_share_record(const struct ConfigPage *page);

/* Start the steward unless it runs. False if that fails. */
bool steward_summon(const struct ConfigPage *page);
/* Pass on to stderr what it has to say, unless another member has. */
void steward_relay(const struct ConfigPage *page);

/* One bell, on the outermost page, tells everyone to look at the pages again. */
uint32_t bell_count(void);
void bell_ring(void);
/* Returns when the bell has rung since `count` was read, or the time is up. */
void bell_await(uint32_t count, int64_t nanoseconds);
