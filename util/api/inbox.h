/* Matches arriving messages with posted receives, and keeps the unexpected ones within a budget. */
#pragma once

#include "util/wire/payload.h"

struct provider_endpoint;
struct transfer_request;

struct posted_receive {
	struct list link;
	struct provider_endpoint *poster;
	void *context;
	uint64_t flags, tag, ignore;
	struct counter *counter; /* of deferred work, in place of the endpoint's */
	bool tagged, directed, deferred;
	bool used; /* a multi-receive buffer has taken a message */
	unsigned filling; /* messages that are on their way into it */
	union inet_address source;
	struct vector buffer; /* what is left of it */
};

struct inbox {
	struct list posted[2], unexpected[2]; /* plain and tagged */
	struct list claimed, parked;
	size_t posted_count, posted_limit;
	size_t buffered, buffered_limit;
	size_t multi_minimum;
};

enum admission { ADMITTED, PARKED, NO_MEMORY };

static inline void arrival_address(struct arrival *arrival, const struct frame *frame,
				   struct provider_endpoint *receiver, const union inet_address *source)
{
	bool tagged = frame->type == FRAME_TAGGED, has_data = frame->flags & FRAME_HAS_DATA;

	arrival->envelope = (struct envelope){
		receiver, *source, frame->length, tagged ? frame->tag : 0, has_data ? frame->data : 0, tagged, has_data
	};
}

void inbox_init(struct inbox *inbox, size_t posted_limit, size_t buffered_limit);
/*
 * Finds a sink for the message in `arrival->envelope`. If there is none, the message is parked: peeks see it, but its
 * bytes must stay with the sender until `resume` runs.
 */
enum admission inbox_begin(struct arrival *arrival);
/* Ends what inbox_begin began; `error` is positive or 0. */
void inbox_finish(struct arrival *arrival, int error);
int inbox_post(struct provider_endpoint *poster, const struct transfer_request *request);
bool inbox_cancel(struct inbox *inbox, void *context);
void inbox_cancel_all(struct inbox *inbox, int error);
/* Drops the unexpected messages of an endpoint that has no arrival left. */
void inbox_forget(struct inbox *inbox, const struct provider_endpoint *receiver);
