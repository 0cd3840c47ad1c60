/* Keeps the SYN capture of upgrade/syn_capture.h out of the program's sight. Called with no lock, where it is wanted.
 */
#pragma once

#include "rstream/socket/epoll/set.h"
#include "rstream/socket/poll.h"

/*
 * These take a positive result of the kernel's, drop the errors of captures, and return what is left or -EAGAIN.
 * The first is called inside the guard.
 */
long syn_filter_poll(struct poll_request *request, long ready);
long syn_filter_epoll(int set_fd, struct epoll_event *events, long count);
/* For select, which does not say why a socket is ready: the events that it may truly have. */
unsigned syn_filter_events(int fd);

/* The calls for TCP_SAVE_SYN and TCP_SAVED_SYN, as if the library had not set the option. */
int syn_filter_set_option(int fd, const void *value, socklen_t length);
int syn_filter_get_option(int fd, int name, void *value, socklen_t *length);

/* These two inside the guard, for a new socket. */
void syn_filter_arm(struct sock *sock);
void syn_filter_inherit(int listener_fd, struct sock *sock);
