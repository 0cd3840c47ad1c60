/* What the library does around a fork. */
#pragma once

#include <stdbool.h>

/*
 * Registers the fork handlers, once. Registered before all others, they run closest to the fork itself, so that the
 * program's handlers find the library in working order.
 */
bool process_watch_forks(void);
/* Before any handler has taken a lock that loading libfabric needs: lets a load end, if it does so soon. */
void process_expect_fork(void);
/*
 * Inside the guard: around a use of a lock of libc's that a fork child would find held for ever, such as that of
 * dl_iterate_phdr. Each side waits a second at most for the other.
 */
void process_hold_off_forks(void);
void process_allow_forks(void);
/* Whether this thread is inside the guard only because it is forking. */
bool process_is_forking(void);
/* Around a fork that runs no handlers. */
void process_before_fork(void);
void process_after_fork_in_parent(void);
void process_after_fork_in_child(void);
