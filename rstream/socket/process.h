/* What happens to the streams when something happens to the whole process. Called outside the guard; errno is kept. */
#pragma once

#include "rstream/socket/files.h"
#include "rstream/socket/fork.h"
#include "rstream/socket/lending.h"

/* PROCESS_GUARDED with the lock of the descriptor's stream, if it has one. */
#define GUARDED_STREAM(name, fd, action) PROCESS_GUARDED(with_locked_stream(name, fd) { action; })

/* Evaluates it inside the guard, unless the library is inactive, or its memory is a vfork parent's. */
#define IF_ACTIVE(action)                                                                                              \
	do {                                                                                                           \
		if (table_is_active() && !table_in_vfork_child())                                                      \
			PROCESS_GUARDED(action);                                                                       \
	} while (0)

/* Set by the preload: why no stream may leave the kernel. Called inside the guard, with no lock, before any does. */
extern enum reason (*process_find_obstacle)(void);

/* What the process gives up, and for how long. Each hands back every stream, and ends the service thread. */
enum hand_back {
	STREAMS_UNTIL_RESUME,
	STREAMS_FOR_GOOD, /* future ones too */
	STREAMS_FOR_GOOD_AMID_LOADING, /* for a thread that may hold the dynamic linker's lock */
	/* These also close every hidden descriptor. After the first two, a busy stream may upgrade again. */
	DESCRIPTORS_SOON, /* does not wait */
	DESCRIPTORS_NOW, /* waits, but not for long */
	DESCRIPTORS_UNTIL_RESUME,
	EVERYTHING_FOR_GOOD, /* the library makes no system call of its own from then on */
};

/* False if this thread is in no state to do so. */
bool process_hand_back(enum reason reason, enum hand_back extent);
void process_resume(void);
/* Hands back one descriptor for good, as it is about to be used past our sight. */
void process_pin_descriptor(int fd, enum reason reason);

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

/* Inside the guard, for the fork handlers and the exit. The first is STREAMS_FOR_GOOD. */
void process_pin_all(enum reason reason);
void process_leave_relatives(void);

/* The service thread ends with the last counted thread. */
bool process_watch_threads(void);
void process_count_thread(void);
void process_forget_threads(void);

/* These numbers are closing, so what is known of their protocol is stale. */
void descriptors_forget(unsigned first, unsigned last);
/* Set by the preload, if it must hear of that too. */
extern void (*_Atomic descriptors_closing)(unsigned first, unsigned last);
/* dup with a command of -1, or fcntl's two. */
int descriptors_copy(int fd, int command, int lowest);
