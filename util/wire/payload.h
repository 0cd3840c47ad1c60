/*
 * What a connection keeps with a frame for the layer above: where a payload goes, which memory it uses, and whom to
 * tell of its end. The objects that these point to are opaque here; a connection only compares them and hands them
 * back.
 */
#pragma once

#include "util/base/address.h"
#include "util/base/loop.h"
#include "util/base/vector.h"
#include "util/wire/frame.h"

struct counter;
struct provider_endpoint;
struct unexpected_message;
struct posted_receive;
struct region;

struct envelope {
	struct provider_endpoint *receiver;
	union inet_address source;
	uint64_t length, tag, data;
	bool tagged, has_data;
};

/* A payload on its way in. Bytes beyond the sink are dropped. */
struct arrival {
	struct vector sink;
	uint64_t remaining;
	/* The rest is for messages. */
	struct envelope envelope;
	struct posted_receive *receive;
	void *start;
	size_t fitted;
	struct unexpected_message *message; /* while it is unexpected */
	struct task *resume; /* scheduled when a parked message may go on */
};

/* How an operation's end is made known. */
struct completion_notice {
	struct provider_endpoint *endpoint; /* NULL for the frames that we send of our own accord */
	void *context;
	uint64_t flags;
	size_t length;
	struct counter *counter;
	bool on_success;
};

/* The regions that one remote operation is using. Closing one of them fails that operation's connection. */
struct grant {
	struct region *regions[TARGET_LIMIT];
	unsigned count;
};

static inline bool grant_covers(const struct grant *grant, const struct region *region)
{
	for (unsigned i = 0; i < grant->count; i++)
		if (grant->regions[i] == region)
			return true;
	return false;
}
