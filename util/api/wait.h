/* Sleeping until a queue or counter has news: blocking reads, wait descriptors and wait sets. */
#pragma once

#include "util/api/fabric.h"

#include <rdma/fi_eq.h>

/* Its descriptors are made when they are first needed. */
struct queue_waiter {
	struct provider_fabric *fabric;
	int event_fd; /* readable from the first news until the next arming */
	int epoll_fd; /* the application's: event_fd and the loop */
	bool rung, written; /* event_fd is written only once somebody could notice */
	bool polling; /* one thread sleeps on the descriptors; the others wait for `changed` */
	unsigned followers;
	uint32_t changed; /* a futex, whose timeouts go by the kernel's clock even if the program fakes the time */
	struct list sources;
};

/* The part of a completion queue, event queue or counter that can be waited for. */
struct wait_source {
	struct queue_waiter *waiter; /* `own`, or that of a wait set */
	struct queue_waiter own;
	struct list link;
	enum fi_wait_obj kind;
	bool (*has_news)(struct wait_source *source);
};

/* These three take the lock. */
int source_open(struct wait_source *source, struct provider_fabric *fabric, enum fi_wait_obj kind, struct fid_wait *set,
		bool (*has_news)(struct wait_source *source));
void source_close(struct wait_source *source);
int source_control(struct wait_source *source, int command, void *argument);

void waiter_ring(struct queue_waiter *waiter);
/*
 * Drives progress and sleeps, releasing the lock, until `done`. Returns 0, -FI_ETIMEDOUT or -FI_EINTR. The timeout is
 * in milliseconds; a negative one never ends.
 */
int waiter_block(struct queue_waiter *waiter, int timeout, bool (*done)(void *argument), void *argument);

int wait_set_open(struct fid_fabric *fid, struct fi_wait_attr *attr, struct fid_wait **result);
int wait_try(struct fid_fabric *fid, struct fid **fids, int count);
