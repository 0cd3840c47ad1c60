/* One structure serves endpoints of every type, their aliases, scalable endpoints, and all kinds of context. */
#pragma once

#include "util/api/completion_queue.h"
#include "util/api/inbox.h"

#include <rdma/fi_cm.h>

enum counted { COUNT_SEND, COUNT_RECEIVE, COUNT_READ, COUNT_WRITE, COUNT_REMOTE_READ, COUNT_REMOTE_WRITE, COUNT_KINDS };

struct binding {
	struct completion_queue *queue;
	bool selective;
};

struct provider_endpoint {
	struct fid_ep fid;
	struct provider_domain *domain;
	struct provider_endpoint *real; /* what an alias stands for; else itself */
	struct provider_endpoint *owner; /* a context's scalable endpoint; else itself */
	enum fi_ep_type type;
	uint64_t caps, transmit_flags, receive_flags;
	unsigned users;
	bool enabled, closing;

	struct binding transmit, receive;
	struct counter *counters[COUNT_KINDS];
	struct provider_endpoint *transmitter; /* whose queue limit counts: a shared context, or itself */
	size_t transmit_count, transmit_limit;
	struct inbox *inbox; /* a shared context's, or `own_inbox` */
	struct inbox own_inbox;

	/* The rest is an owner's. */
	struct event_queue *events;
	struct address_vector *vector;
	union inet_address local, peer;
	struct connection *connection; /* MSG */
	struct transport_mailbox *mailbox; /* DGRAM */
	struct transport_listener *listener; /* RDM */
	struct list connections;
	struct table peers; /* the connection that sends to each address */
	struct provider_endpoint **contexts; /* scalable: the receive contexts, then the transmit contexts */
	unsigned receive_contexts, transmit_contexts;
	struct list stalled; /* the tasks of connections that wait for a receive context */
};

static inline struct provider_endpoint *endpoint_of(struct fid_ep *fid)
{
	return owner_of(fid, struct provider_endpoint, fid);
}

static inline struct loop *endpoint_loop(const struct provider_endpoint *endpoint)
{
	return &endpoint->domain->fabric->loop;
}

/* endpoint.c */
int endpoint_open(struct fid_domain *fid, struct fi_info *info, struct fid_ep **result, void *context);
int endpoint_open_scalable(struct fid_domain *fid, struct fi_info *info, struct fid_ep **result, void *context);
int endpoint_open_shared_transmit(struct fid_domain *fid, struct fi_tx_attr *attr, struct fid_stx **result,
				  void *context);
int endpoint_open_shared_receive(struct fid_domain *fid, struct fi_rx_attr *attr, struct fid_ep **result,
				 void *context);
int endpoint_open_transmit_context(struct fid_ep *fid, int index, struct fi_tx_attr *attr, struct fid_ep **result,
				   void *context);
int endpoint_open_receive_context(struct fid_ep *fid, int index, struct fi_rx_attr *attr, struct fid_ep **result,
				  void *context);
int endpoint_open_alias(struct provider_endpoint *endpoint, const struct fi_alias *alias);

/* endpoint_setup.c */
extern struct fi_ops_ep endpoint_option_ops;
int endpoint_bind(struct fid *fid, struct fid *other, uint64_t flags);
void endpoint_unbind(struct provider_endpoint *endpoint);
int endpoint_control(struct fid *fid, int command, void *argument);
int endpoint_enable(struct provider_endpoint *endpoint);
/* Sets the default flags of the direction that `flags` names. */
int endpoint_set_flags(struct provider_endpoint *endpoint, uint64_t flags);
/* Writes the value of a size_t option. */
int endpoint_give_option(size_t value, void *result, size_t *length);

/* endpoint_connect.c */
extern struct fi_ops_cm endpoint_connect_ops;
/* connection_dial, for a connection that belongs to the endpoint. */
int endpoint_dial(struct provider_endpoint *endpoint, struct transport_channel *channel, enum frame_type type,
		  const void *data, size_t length, struct connection **result);

/* peers.c: the sockets of RDM and DGRAM endpoints, and the connections that RDM makes on demand */
int peers_bind(struct provider_endpoint *endpoint);
int peers_start(struct provider_endpoint *endpoint);
void peers_stop(struct provider_endpoint *endpoint);
int peers_connection(struct provider_endpoint *endpoint, const union inet_address *peer,
		     struct connection **connection);
bool peers_join(struct connection *connection, const uint8_t name[ADDRESS_WIRE_SIZE]);
void peers_forget(struct connection *connection);
/* The handle to report for a sender, which is FI_ADDR_NOTAVAIL without FI_SOURCE. */
fi_addr_t endpoint_source(const struct provider_endpoint *receiver, const union inet_address *source);
