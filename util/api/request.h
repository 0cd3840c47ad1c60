/* Every data transfer call becomes a request, and all of them take one path from there. */
#pragma once

#include "util/api/endpoint.h"
#include "util/api/info.h"
#include "util/wire/frame.h"

#include <rdma/fi_atomic.h>
#include <rdma/fi_tagged.h>

struct transfer_request {
	struct frame frame; /* as it will be sent, but for what the flags and the address decide */
	bool receiving;
	bool silent; /* one of the inject calls: success is not reported */
	bool triggered; /* it was accepted earlier, so no queue limit holds it back */
	bool deferred; /* it reports to `counter`, which may be NULL, instead of to the endpoint's */
	struct counter *counter;
	uint64_t flags, ignore;
	fi_addr_t address;
	void *context;
	struct vector local, compare, result;
};

/* Takes the lock. */
ssize_t request_post(struct fid_ep *fid, struct transfer_request *request);
int request_check(const struct provider_endpoint *endpoint, const struct transfer_request *request);
/* Starts a request that has passed the check. */
int request_start(struct provider_endpoint *endpoint, struct transfer_request *request);
/* Reports that a triggered request will not run. Errors are positive here. */
void request_fail(struct provider_endpoint *endpoint, const struct transfer_request *request, int error);
void notice_give(const struct completion_notice *notice, int error);
/* Ends a request that was submitted to a connection. */
void request_complete(const struct completion_notice *notice, int error);

/* datagram.c */
void datagram_receive(struct transport_mailbox *mailbox, const union inet_address *peer, const uint8_t *bytes,
		      size_t length);
int datagram_send(struct provider_endpoint *endpoint, const union inet_address *peer,
		  const struct transfer_request *request);

/* The calls, and the builders that deferred work shares with them. A builder fails on a list that is too long. */
extern struct fi_ops_msg message_ops;
extern struct fi_ops_tagged tagged_ops;
extern struct fi_ops_rma rma_ops;
extern struct fi_ops_atomic atomic_ops;
bool request_take_vector(struct vector *vector, const struct iovec *parts, size_t count);
bool request_for_message(struct transfer_request *request, const struct fi_msg *message, uint64_t flags,
			 bool receiving);
bool request_for_tagged(struct transfer_request *request, const struct fi_msg_tagged *message, uint64_t flags,
			bool receiving);
bool request_for_rma(struct transfer_request *request, const struct fi_msg_rma *message, uint64_t flags,
		     enum frame_type type);
/* `fetch` and `compare` may be NULL; which are given decides the kind. */
bool request_for_atomic(struct transfer_request *request, const struct fi_msg_atomic *message,
			const struct fi_msg_fetch *fetch, const struct fi_msg_compare *compare, uint64_t flags);
int atomic_query(struct fid_domain *fid, enum fi_datatype datatype, enum fi_op op, struct fi_atomic_attr *attr,
		 uint64_t flags);
