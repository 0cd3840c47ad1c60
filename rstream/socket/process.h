/* What happens to the streams when something happens to the whole process. Called outside the guard; errno is kept. */
#pragma once

#include <errno.h>
#include <poll.h>

#include "rstream/socket/files.h"
#include "rstream/socket/fork.h"
#include "rstream/socket/lending.h"

#define PROCESS_GUARDED(action)                                                                                        \
	do {                                                                                                           \
		int guarded_errno = errno;                                                                             \
		guard_enter();                                                                                         \
		action;                                                                                                \
		errno = guarded_errno;                                                                                 \
		guard_leave();                                                                                         \
	} while (0)

/* Set by the preload: why no stream may leave the kernel. Called inside the guard, with no lock, before any does. */
extern enum reason (*process_find_obstacle)(void);

/* The descriptor is about to be used past our sight. */
void process_escape(int fd, enum reason reason);

/* Hands all streams back and joins the service thread, until the resume. With `vacate`, no hidden descriptor is left.
 */
void process_suspend(enum reason reason, bool vacate);
void process_resume(void);
/* As process_suspend, for a process that is about to vanish unseen: its child needs every stream on the kernel. */
void process_bequeath(void);
/* Begins to give up every hidden descriptor, for now. Only `urgently` waits for that, and not for long. */
void process_vacate(bool urgently);
/* Puts every stream, present and future, on the kernel. */
void process_abandon(enum reason reason);
/* The same, for a thread that may hold the dynamic linker's lock. False if this thread is in no state to do so. */
bool process_abandon_amid_loading(enum reason reason);
/* As process_abandon, and the library makes no system call of its own from then on. */
void process_fall_silent(enum reason reason);

/* The process is about to end, or to replace its program. */
void process_exit(void);
void process_exec(struct borrower *successor);
void process_exec_failed(struct borrower *successor);
/* The parent of the coming fork ends at once, past our sight. */
void process_daemonize(bool leaving);
/* It is about to lose the right to start threads. */
void process_keep_thread(void);

/* Takes every socket that it shares from any relative that has it on a link. */
void process_claim_all(void);

/* Inside the guard, for the fork handlers and the exit. */
void process_abandon_guarded(enum reason reason);
void process_leave_relatives(void);
void process_forget_threads(void);

/* Inside the guard: whether a handler that was put off should end a wait with this mask, or NULL. */
bool process_is_interrupted(const sigset_t *mask);
/* Inside the guard: the error of a sleep with this mask, or 0. A signal that the mask keeps out is none. */
long process_error_of_sleep(long result, const sigset_t *mask);
/* Waits for one descriptor as a blocking call on it would, under SA_RESTART too. 0 or a negative errno. */
int process_wait_restartably(struct pollfd *entry);

/* dup with a command of -1, or fcntl's two. */
int descriptors_copy(int fd, int command, int lowest);
