/*
 * What /proc says about a descriptor of ours. One file stays open, for one number, and the descriptor is copied to that
 * number. So a reading takes one or two system calls, and goes on working after a chroot. Any thread.
 */
#pragma once

#include "rstream/base/common.h"

enum { FDINFO_LONGEST = 256 << 10 };

/* 0 or a negative errno. */
int fdinfo_open(void);
/* Returns the text's length, or 0. `take` gets the text unless that is FDINFO_LONGEST, and so may be cut short. */
size_t fdinfo_read(int fd, void (*take)(void *context, char *text), void *context);
/* Before a descriptor that has been read is closed. */
void fdinfo_drop(int fd);
void fdinfo_close(void);

/* Before /proc goes out of reach: opens the file, which then outlasts fdinfo_close. It leads to no other file. */
void fdinfo_keep(void);
/* Closes it even so, as the program needs our descriptors. */
void fdinfo_give_up(void);
/* In a fork child. */
void fdinfo_forget(void);
