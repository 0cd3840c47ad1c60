/*
 * The system calls on an anchor: the program's own TCP socket, which stays connected while its stream is on a link.
 * None blocks, takes a lock or changes errno, and none knows of the stream.
 */
#pragma once

#include <netinet/tcp.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "rstream/base/common.h"
#include "rstream/base/tuple.h"
#include "util/tcp_info.h"

#define ANCHOR_EVENTS (EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET)

/* The kernel socket, and those of its options that a link must honour. */
struct anchor {
	int fd; /* one of its descriptors; -1 once closed */
	bool connector;
	bool lingering; /* the program has no descriptor left, and `fd` is a hidden one */
	_Atomic bool refilled; /* so the kernel no longer knows it by `tuple` */
	bool nonblocking;
	_Atomic bool tells_unread; /* TCP_INQ */
	uint64_t timeout[2], user_timeout;
	uint64_t inode; /* these two are known once it has been busy */
	struct tuple tuple;
};

struct keepalive {
	int on, idle, interval, count, user_timeout;
};

struct anchor_contact {
	uint64_t silence, round_trip; /* since its last packet came; in nanoseconds */
	unsigned unanswered; /* keep-alive probes */
	bool is_sending; /* so the kernel sends no such probe */
};

bool anchor_is_tcp(int fd);
/* 0 when it is not a socket. */
uint64_t anchor_inode(int fd);
bool anchor_identify(int fd, struct tuple *tuple);
/* Its own port or its peer's, or 0. */
uint16_t anchor_port(int fd, bool of_peer);
/* An option whose value is an int, or `otherwise` if the kernel refuses. */
int anchor_option(int fd, int level, int name, int otherwise);
/* The state is TCP_CLOSE on an error. */
struct kernel_tcp_info anchor_info(int fd);
int anchor_state(int fd);
/* Whether the kernel shows the connection with no count of its packets, as gVisor does. */
bool anchor_lacks_counters(int fd);
/* Whether it has an option, perhaps from its listener, that a link cannot honour. */
bool anchor_has_rare_option(int fd);
/* IP_TOS or IPV6_TCLASS, without the bits of ECN. */
uint8_t anchor_traffic_class(int fd, const struct tuple *tuple);
/* In nanoseconds; 0 for none. */
uint64_t anchor_timeout(int fd, int option);
uint64_t anchor_user_timeout(int fd);
/* The window that keeps the bytes in flight near a send buffer that the program has made small. */
uint32_t anchor_fitting_window(int fd);
/* Whether the kernel has given the connection up for want of an answer. */
bool anchor_has_timed_out(int fd);
/* Bytes that the peer's kernel has yet to acknowledge. */
uint64_t anchor_unsent(int fd);
struct linger anchor_linger(int fd);
/* All that the kernel has had for it, with one more for a FIN. False once the connection has ended. */
bool anchor_count_received(int fd, uint64_t *count);

/* Bytes that the program has ever read or written, from the kernel's counters. False unless it is established. */
bool anchor_count_read(int fd, uint64_t *count);
bool anchor_count_written(int fd, bool connector, uint64_t *count, uint64_t *queued);
uint64_t anchor_unread(int fd);
/* These return the count or a negative errno. The first drops up to 64 KiB. */
long anchor_discard(int fd, size_t length);
long anchor_receive(int fd, void *bytes, size_t length, int flags);
long anchor_transfer(int fd, bool sending, const struct iovec *parts, size_t count, int flags);
void anchor_shut_down(int fd, int how);
/* As the kernel does for a write after a shutdown. */
void anchor_raise_sigpipe(void);
void anchor_take_error(int fd);
unsigned anchor_poll(int fd);

/* Sends what Nagle, a cork or MSG_MORE holds back. */
void anchor_push(int fd);
/* Sends as much as the anchor can be made to take, and pushes it unless `more` follows. A count or negative errno. */
long anchor_replay(int fd, const void *bytes, size_t length, bool more);
/* The largest window that anchor_replay can be relied on for, asked of any socket of ours. */
uint32_t anchor_largest_window(int scratch_fd, uint32_t limit);

/* Sends a reset and leaves the socket unconnected. False when the kernel refuses. */
bool anchor_disconnect(int fd);
/*
 * Resets the connection for every holder, which takes up to 3 s where the kernel refuses anchor_disconnect.
 * Without `then_end`, no later read shows a clean end.
 */
void anchor_abort(int fd, bool then_end);
/*
 * Replaces what the anchor holds by these bytes, and then a clean end or a reset. For that it is disconnected, and
 * connected to a listener of ours. It is still the same open file, so every descriptor, relative and epoll set follows.
 * The kernel then shows no peer at all, unless that was at the same address. A fence comes down if `minimum_hops` is
 * given. Failing all else, it resets. It may wait 100 ms for each step on loopback.
 */
void anchor_refill(int fd, const uint8_t *bytes, size_t length, bool clean, const int *minimum_hops);
/* Returns what it was. */
struct linger anchor_set_linger(int fd, struct linger linger);
/* Has the kernel drop all that comes for the anchor, which the peer will send again. */
bool anchor_fence(int fd, int saved[2]);
bool anchor_is_fenced(int fd);
void anchor_unfence(int fd, const int saved[2]);
struct anchor_contact anchor_contact(int fd);
/* The last two fields are read only where keep-alive is on. */
struct keepalive anchor_keepalive(int fd);
void anchor_set_keepalive(int fd, const struct keepalive *keepalive);
/*
 * Has the kernel send one keep-alive probe within a few milliseconds, unless `own` is put back before. It cannot end
 * the connection; for that, `again` must say whether an earlier one is unanswered.
 */
void anchor_probe(int fd, const struct keepalive *own, bool again);
/* Sends a delayed acknowledgement now: no reply will carry it once the stream is on a link. */
void anchor_acknowledge(int fd);
/* Drops an SO_LINGER that would make the service thread wait in close. */
void anchor_close_at_once(int fd);

/* False if the descriptor has been closed past our sight, and may be another file by now. */
static inline bool anchor_is_open(const struct anchor *anchor)
{
	return anchor_inode(anchor->fd) == anchor->inode;
}
