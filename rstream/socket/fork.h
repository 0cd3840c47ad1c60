/* What the library does around a fork. */
#pragma once

#include <stdbool.h>

/* Registers the fork handlers. */
bool process_watch_forks(void);
/* Whether this thread is inside the guard only because it is forking. */
bool process_is_forking(void);
/* Around a fork that runs no handlers. */
void process_before_fork(void);
void process_after_fork_in_parent(void);
void process_after_fork_in_child(void);
