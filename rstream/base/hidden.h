/* The library's own descriptors: close-on-exec, high, an eighth of the limit at most, and out of the program's way. */
#pragma once

#include "rstream/base/lock.h"

/*
 * A new descriptor has the lowest free number until it is moved. This lock is held for that moment, and by the calls of
 * the program that could hit it.
 */
extern struct lock hidden_lock;

/* Evaluates a call that returns a descriptor or a negative errno, and hides the descriptor. */
#define HIDDEN(call)                                                                                                   \
	({                                                                                                             \
		lock(&hidden_lock);                                                                                    \
		int hidden_fd = hidden_adopt(call);                                                                    \
		unlock(&hidden_lock);                                                                                  \
		hidden_fd;                                                                                             \
	})

/* With hidden_lock: moves fd high and returns its new number, or closes it and returns -EMFILE. Errors pass through. */
int hidden_adopt(long fd);
/* With hidden_lock: hides fd for a moment where it is, for one that must not be closed under the lock. */
int hidden_mark(long fd);
/* A hidden duplicate of a descriptor, or -EMFILE. */
int hidden_copy(int fd);
/* Closes *fd if it is not negative, and sets it to -1. */
void hidden_close(int *fd);
/* Returns fd, unless a call on it has given a negative errno: then it closes fd and returns that. */
int hidden_unless_failed(int fd, long result);
/* With hidden_lock: the program has put a file of its own at this number, which libfabric may have kept for good. */
void hidden_cede(int fd);
/* Since the last call. */
bool hidden_any_ceded(void);

/* Under this RLIMIT_NOFILE they lie from the floor to below the top, where `fabsock status` knows them. */
int hidden_top(uint64_t limit);
int hidden_floor(int top);

/* Whether three quarters of our share are in use. */
bool hidden_are_scarce(void);

bool hidden_is(int fd);
/* The first hidden descriptor from fd on, or -1. */
int hidden_next(unsigned fd);
/* Whether a descriptor that the program was just given shows that it is about to need our numbers. */
bool hidden_crowded_by(int fd);
/* Closes them all, with hidden_lock held or in a fork child. */
void hidden_drop_all(void);
