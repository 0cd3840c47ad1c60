/*
 * fabsock_rstream: FI_EP_SOCK_STREAM endpoints on the MSG endpoints of another provider, the core. Each fabric has one
 * lock for all its objects. The functions in the operation tables take it, and the ones declared here expect it held.
 */
#pragma once

#include <pthread.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/providers/fi_prov.h>

#include "rstream/link/fabric/endpoint.h"

static inline int no_bind(struct fid *fid, struct fid *other, uint64_t flags)
{
	(void)fid, (void)other, (void)flags;
	return -FI_ENOSYS;
}

static inline int no_control(struct fid *fid, int command, void *argument)
{
	(void)fid, (void)command, (void)argument;
	return -FI_ENOSYS;
}

/* Fills a slot of an operation table, whatever its arguments. */
static inline ssize_t unsupported(void)
{
	return -FI_ENOSYS;
}

#define UNSUPPORTED(table, slot) .slot = (__typeof__(((struct table *)0)->slot))(void (*)(void))unsupported
#define FID_OPERATIONS(closer, binder, controller)                                                                     \
	{                                                                                                              \
		.size = offsetof(struct fi_ops, tostr), .close = (closer), .bind = (binder), .control = (controller),  \
		UNSUPPORTED(fi_ops, ops_open)                                                                          \
	}

/* An open domain of the core. A listener has its own, and shares it with the connections that it accepts. */
struct carrier {
	struct domain domain;
	struct rstream_listener *listener;
	unsigned users;
	TAILQ_ENTRY(carrier) in_fabric;
};

/* A connection request that the program has yet to answer. Its fid is the handle in the event's fi_info. */
struct rstream_request {
	struct fid fid;
	struct carrier *carrier;
	struct fi_info *core_info;
	struct greeting greeting;
	TAILQ_ENTRY(rstream_request) in_fabric;
};

struct rstream_fabric {
	struct fid_fabric fid;
	pthread_mutex_t lock;
	int wait_set; /* of all carriers */
	unsigned users;
	TAILQ_HEAD(, carrier) carriers;
	TAILQ_HEAD(, rstream_request) requests;
};

struct rstream_domain {
	struct fid_domain fid;
	struct rstream_fabric *fabric;
	struct fi_info *info;
	struct carrier *carrier; /* for the connections that it starts */
	unsigned users;
};

/* An object's wait descriptor: the fabric's wait set, and a doorbell for what another thread has already reaped. */
struct rstream_waiter {
	bool open, armed, rung;
	int set, doorbell;
};

struct rstream_event {
	uint32_t kind;
	int error;
	struct fid *fid;
	struct fi_info *info;
	TAILQ_ENTRY(rstream_event) in_queue;
};

struct rstream_event_queue {
	struct fid_eq fid;
	struct rstream_fabric *fabric;
	struct rstream_waiter waiter;
	bool overrun;
	unsigned users;
	TAILQ_HEAD(, rstream_event) events;
};

struct rstream_listener {
	struct fid_pep fid;
	struct rstream_fabric *fabric;
	struct fi_info *info;
	struct rstream_event_queue *events;
	struct carrier *carrier; /* once it listens */
};

struct rstream_connection {
	struct fid_ep fid;
	struct rstream_fabric *fabric;
	struct rstream_domain *domain;
	struct rstream_event_queue *events;
	const struct fid *request; /* that it was made for */
	union address peer;
	struct carrier *carrier; /* once it connects or accepts; only then is `endpoint` open */
	struct endpoint endpoint;
	struct rstream_waiter waiter;
	bool told_up, told_end;
	bool wants_room; /* its last send did not fit */
};

/* info.c */
extern const struct library linked_library;
extern struct fi_ops_ep endpoint_options;
/* Defines its parameters, too. */
struct fi_provider *info_describe_provider(void);
/* The core's fi_info that lies under one of ours, or NULL. */
struct fi_info *info_find_core(const struct fi_info *info);
uint64_t info_linger(void);
/* Answers fi_getname or fi_getpeer. */
int info_copy_address(const union address *address, void *buffer, size_t *length);

/* engine.c */
int carrier_open(struct rstream_fabric *fabric, const struct fi_info *info, struct carrier **carrier);
void carrier_release(struct rstream_fabric *fabric, struct carrier *carrier);
/* The request with this handle, unless it has been answered. */
struct rstream_request *request_find(struct rstream_fabric *fabric, const struct fid *handle);
void request_free(struct rstream_fabric *fabric, struct rstream_request *request);
void request_reject(struct rstream_fabric *fabric, struct rstream_request *request);
void engine_progress(struct rstream_fabric *fabric, bool with_events);
/* Makes progress, and returns whether the wait set will tell of any more. */
bool engine_may_sleep(struct rstream_fabric *fabric);
/* Waits, without the lock, until there may be progress to make. False, without waiting, once the deadline is past. */
bool engine_wait(struct rstream_fabric *fabric, struct rstream_waiter *waiter, uint64_t deadline);
/* Answers fi_control, and takes the lock itself. */
int waiter_control(struct rstream_fabric *fabric, struct rstream_waiter *waiter, int command, int *fd);
void waiter_arm(struct rstream_waiter *waiter);
void waiter_wake(struct rstream_waiter *waiter);
void waiter_close(struct rstream_waiter *waiter);

/* events.c */
int events_open(struct fid_fabric *fabric, struct fi_eq_attr *attributes, struct fid_eq **fid, void *context);
/* Takes the lock itself. */
int events_bind(struct rstream_fabric *fabric, struct rstream_event_queue **slot, struct fid *queue);
/* Also drops the events about the object. The queue may be NULL. */
void events_unbind(struct rstream_event_queue *queue, const struct fid *fid);

/* listener.c */
int listener_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_pep **fid, void *context);

/* connection.c */
int connection_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **fid, void *context);

/* data.c */
extern struct fi_ops_msg data_operations;

static inline size_t data_room(const struct endpoint *endpoint)
{
	return LINK_WINDOW - (endpoint->window.written - endpoint->window.acked);
}

static inline size_t data_unread(const struct endpoint *endpoint)
{
	return endpoint->window.received - endpoint->consumed;
}

/*
 * Whether a receive, or the send that last did not fit, would now return something other than -FI_EAGAIN. With half the
 * window free any fi_inject fits, and a peer that has read everything has credited more than that.
 */
static inline bool data_is_ready(const struct rstream_connection *connection)
{
	const struct endpoint *endpoint = &connection->endpoint;

	if (!connection->carrier || endpoint->state == LINK_CONNECTING)
		return false;
	return endpoint->state > LINK_UP || data_unread(endpoint) ||
	       (connection->wants_room && data_room(endpoint) >= LINK_WINDOW / 2);
}
