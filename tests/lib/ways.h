/* The many ways in which a program writes, reads and waits, behind one signature each. */
#pragma once

#include "tests/lib/lib.h"

enum write_way {
	BY_WRITE,
	BY_SEND,
	BY_SENDTO,
	BY_SENDMSG,
	BY_WRITEV,
	BY_PWRITEV2,
	BY_SYSCALL_WRITE,
	/* From here on, one call may be several writes. */
	BY_SENDMMSG,
	BY_SENDFILE,
	BY_SPLICE_OUT,
	BY_CORK,
	WRITE_WAYS,
};

enum read_way {
	BY_READ,
	BY_RECV,
	BY_RECVFROM,
	BY_RECVMSG,
	BY_READV,
	BY_PREADV2,
	BY_SYSCALL_READ,
	BY_READ_CHK,
	BY_RECV_CHK,
	BY_RECVMMSG,
	BY_PEEK_AND_TRUNC,
	BY_DONTWAIT,
	BY_SPLICE_IN, /* may stop short of what has arrived */
	READ_WAYS,
};

enum wait_way { BY_BLOCKING, BY_POLL, BY_PPOLL, BY_SELECT, BY_PSELECT, BY_LEVEL, BY_EDGE, BY_ONESHOT, WAIT_WAYS };

extern const char *const write_ways[WRITE_WAYS], *const read_ways[READ_WAYS], *const wait_ways[WAIT_WAYS];

/* Sends the pattern from this offset on; length is at most PATTERN_SPAN. */
ssize_t write_by(enum write_way way, int fd, uint64_t offset, size_t length);
/* Any way but BY_SENDFILE. */
ssize_t write_bytes_by(enum write_way way, int fd, const uint8_t *bytes, size_t length);
ssize_t read_by(enum read_way way, int fd, uint8_t *buffer, size_t length);

struct waiter {
	enum wait_way way;
	int fd, set;
	short events;
	bool was_nonblocking;
};

/* Until waiter_close, the descriptor blocks if the way is BY_BLOCKING, and otherwise does not. */
struct waiter waiter_open(enum wait_way way, int fd, short events);
/* False after `timeout` milliseconds. BY_BLOCKING leaves the waiting to the next call. */
bool waiter_wait(struct waiter *waiter, int timeout);
void waiter_close(struct waiter *waiter);
