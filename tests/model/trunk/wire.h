/*
 * What the real trunk runs on in the model: carriers with the real credit window, whose words arrive when the model
 * says so, and a service thread that runs when the model says so. A link request's anchor names the carrier's end.
 */
#pragma once

#include "rstream/link/link.h"

/* Gives each carrier of this end its next event or word. False if none had one. */
bool wire_step(const struct tuple *end);
/* A loud cut fails this end's carriers, and then their peers. After a silent one nothing arrives at either. */
void wire_cut(const struct tuple *end, bool silent);
/* This end's process dies. Its kernel sends what it has. */
void wire_kill(const struct tuple *end);
bool wire_listens(const struct tuple *end);
/* Whether an eavesdropper could have seen these bytes. */
bool wire_shows(const void *bytes, size_t length);
/* Overwrites what this end is to parse next with the last `length` bytes that it has parsed. */
bool wire_replay(const struct tuple *end, size_t length);
/* Overwrites what this end is to parse next, from `skip` bytes on. False unless the peer has sent that much. */
bool wire_forge(const struct tuple *end, size_t skip, const void *bytes, size_t length);
unsigned wire_count_carriers(void);
/* What this end's newest carrier was opened with. */
const struct queue_limits *wire_limits(const struct tuple *end);

/* False if no job was posted, or no timer set. */
bool wire_run_jobs(void);
bool wire_fire_timers(void);
