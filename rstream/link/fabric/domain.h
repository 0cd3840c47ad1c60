/*
 * What the links of one provider and local address share: the domain, its queues, registered memory and a passive
 * endpoint. Nothing here locks; the caller lets one thread at a time use a domain and its endpoints.
 */
#pragma once

#include <rdma/fi_endpoint.h>
#include <sys/queue.h>

#include "rstream/link/fabric/address.h"
#include "rstream/link/fabric/library.h"
#include "rstream/link/fabric/rings.h"

struct queue {
	struct queue *next;
	struct fid_cq *cq;
	int fd;
	unsigned users;
	struct endpoint *sole; /* its one user, if the domain is connectionless */
};

TAILQ_HEAD(endpoint_list, endpoint);

struct domain {
	struct library library;
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *fid;
	struct fid_eq *eq;
	struct fid_wait *wait; /* of all its queues, or NULL when each has its own */
	struct fid_pep *passive;
	struct queue *queues;
	struct rings_pool pool;
	union address local; /* with the passive endpoint's port, once it listens */
	int wait_set, eq_fd;

	uint32_t receives, sends; /* the depths of each endpoint's queues */
	uint64_t last_key;
	bool connectionless; /* FI_EP_RDM: it has no event queue and no passive endpoint */
	bool polled; /* its queues have no descriptor */
	bool was_busy; /* since whoever polls it last looked */
	bool pins_memory;
	bool writes_use_receives; /* FI_RX_CQ_DATA */
	bool trailing_send; /* CQ data is missing, or cannot say which endpoint it came to */
	bool broken; /* its device has gone */

	struct endpoint_list endpoints;
	struct endpoint_list changed; /* for the owners to look at */
	struct endpoint_list refused; /* the provider had no room for what they have to send */
	struct endpoint **by_tag; /* indexed by a tag's low bits */
	uint32_t tag_slots, endpoint_count;
};

enum { DOMAIN_EVENT_DATA = 256 };

struct domain_event {
	enum { DOMAIN_REQUEST, DOMAIN_CONNECTED, DOMAIN_ENDED } kind;
	const struct fid *fid; /* it may have been closed */
	struct fi_info *request; /* which the caller frees */
	int error; /* negative, of DOMAIN_ENDED */
	size_t length;
	uint8_t data[DOMAIN_EVENT_DATA];
};

/* Takes over `info`, also when it fails. The queues' descriptors join the epoll set `wait_set`. */
int domain_open(struct domain *domain, const struct library *library, struct fi_info *info, int wait_set);
/* With no endpoint left. */
void domain_close(struct domain *domain);
/* Marks it broken, and takes its descriptors, which may stay readable for ever, out of the wait set. */
void domain_break(struct domain *domain);

/* Opens the passive endpoint on the first free port of the range, or on any for 0, unless it is open. */
int domain_listen(struct domain *domain, uint16_t first_port, uint16_t last_port);
/* A completion queue with room for one more endpoint, which the caller counts in `users`. */
int domain_find_queue(struct domain *domain, struct queue **queue);
void domain_drop_queue(struct domain *domain, struct queue *queue);
bool domain_next_event(struct domain *domain, struct domain_event *event);
/* Whether the wait set will tell of the next completion or event. A polled domain leaves that to a timer. */
bool domain_may_sleep(struct domain *domain);
