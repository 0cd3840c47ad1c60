/* This process's table of services (policy/lifetimes.h), as its streams see it. With the stream's lock. */
#pragma once

#include "rstream/stream/stream.h"

/* Returns the history of the stream's service, locked. */
struct history *services_lock(const struct stream *stream);
void services_unlock(void);
void services_forget(void);

/* For a stream that leads out of this namespace: when it is busy, when it is young, and at the program's close. */
bool services_postpone(const struct stream *stream);
bool services_hasten(struct stream *stream);
void services_note_remote_life(const struct stream *stream);
