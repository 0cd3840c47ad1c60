/* Keeps the probes of stream/probe.h out of the program's sight. Called with no lock, where they are wanted. */
#pragma once

#include "rstream/socket/epoll/set.h"
#include "rstream/socket/poll.h"

/*
 * These take a positive result of the kernel's, drop the errors that were probes, and return what is left or -EAGAIN.
 * The first is called inside the guard.
 */
long cover_poll(struct poll_request *request, long ready);
long cover_epoll(int set_fd, struct epoll_event *events, long count);
/* For select, which does not say why a socket is ready: the events that it may truly have. */
unsigned cover_look(int fd);

/* The calls for TCP_SAVE_SYN and TCP_SAVED_SYN, as if the library had not set the option. */
int cover_set_save_syn(int fd, const void *value, socklen_t length);
int cover_get_syn_option(int fd, int name, void *value, socklen_t *length);

/* These two inside the guard, for a new socket. */
void cover_arm(struct sock *sock);
void cover_inherit(int listener_fd, struct sock *sock);
