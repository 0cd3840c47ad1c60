/* Questions and orders to a stream's kernel socket. None blocks. */
#pragma once

#include <netinet/tcp.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "rstream/base/common.h"
#include "rstream/base/tuple.h"

#define ANCHOR_EVENTS (EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET)

bool anchor_is_tcp(int fd);
/* 0 when it is not a socket. */
uint64_t anchor_inode(int fd);
bool anchor_identify(int fd, struct tuple *tuple);
/* TCP_ESTABLISHED and its kin; TCP_CLOSE on an error. */
int anchor_state(int fd);
/* Whether it has an option, perhaps from its listener, that a link cannot honour. */
bool anchor_has_rare_option(int fd);
/* In nanoseconds; 0 for none. */
uint64_t anchor_timeout(int fd, int option);
bool anchor_resets_on_close(int fd);

/* Bytes that the program has ever read or written, from the kernel's counters. False unless it is established. */
bool anchor_count_read(int fd, uint64_t *count);
bool anchor_count_written(int fd, bool connector, uint64_t *count, uint64_t *queued);
uint64_t anchor_unread(int fd);
unsigned anchor_poll(int fd);

/* Sends as much as the anchor can be made to take, and pushes it out. Returns the count or a negative errno. */
long anchor_replay(int fd, const void *bytes, size_t length);
/* The largest window that anchor_replay can be relied on for, asked of any socket of ours. */
uint32_t anchor_largest_window(int scratch_fd);

/* Resets the connection for every holder. Without `then_end`, no later read shows a clean end. */
void anchor_abort(int fd, bool then_end);
void anchor_reset_on_close(int fd);
/* Sends a delayed acknowledgement now: no reply will carry it once the stream is on a link. */
void anchor_acknowledge(int fd);
/* Drops an SO_LINGER that would make the service thread wait in close. */
void anchor_close_at_once(int fd);
