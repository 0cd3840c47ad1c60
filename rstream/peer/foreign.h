/*
 * Descriptors that another process sends, and the Unix sockets in which they may wait. Closing one can block for as
 * long as its sender likes (SO_LINGER, FUSE), and so can a read or a close that drops one. Nothing here does.
 *
 * Service thread only. All descriptors are hidden ones, and those that are closed become -1.
 */
#pragma once

#include "rstream/base/common.h"

/* The stand-in is any socket of ours that stays open while the service runs. */
void foreign_open(int stand_in);
void foreign_forget(void);

/*
 * One message, as recv gives it. *fd is -1 unless it brought a descriptor, and -EMFILE if there was no room for that. A
 * message with several gives -EPROTO, and stays where it is.
 */
long foreign_receive(int from, void *bytes, size_t size, int *fd);
/* A descriptor or a negative errno. `turn_away` closes a call for which there is no room. */
int foreign_accept(int listener, void (*turn_away)(int *fd));

/* For what foreign_receive has given, or anything else that may hold the worst. True if that took a thread. */
bool foreign_close(int *fd);
/* So many threads are stuck in a close that no new channel may be opened on this host. */
bool foreign_is_overwhelmed(void);
/* For a connected socket that only this process reads. */
void foreign_hang_up(int *fd);
/* Any thread: has the kernel refuse descriptors that are sent to this socket, if it can (Linux 6.16). */
void foreign_refuse_descriptors(int fd);
bool foreign_is_epoll_set(int fd);
