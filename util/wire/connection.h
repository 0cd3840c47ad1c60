/* A connection carries frames, in order, over one channel. Errors that end it are positive, as queues report them. */
#pragma once

#include "util/base/heap.h"
#include "util/base/table.h"
#include "util/wire/payload.h"
#include "util/wire/transport.h"

#include <rdma/fi_errno.h>
#include <stdlib.h>

enum connection_state {
	CONNECTION_ANSWERING, /* accepted by the transport; the peer has not said what it wants */
	CONNECTION_REQUESTED, /* the application is to accept or reject it */
	CONNECTION_DIALLING, /* the peer is */
	CONNECTION_OPEN,
	CONNECTION_REJECTING,
	CONNECTION_ENDED,
};

/* A frame to send, which may then wait for its reply. */
struct operation {
	struct list link;
	struct completion_notice notice;
	bool wants_reply, fenced, is_reply;
	struct vector payload; /* what is left of it, beyond `bytes` */
	struct vector result;
	struct grant grant; /* the regions that a reply is read from */
	uint8_t *copy; /* a payload too large for `bytes` that could not be left in place */
	size_t sent, length; /* of `bytes` */
	uint8_t bytes[FRAME_HEADER_LIMIT + INJECT_LIMIT];
};

enum input_phase { INPUT_HEADER, INPUT_STALLED, INPUT_PAYLOAD };

struct input {
	enum input_phase phase;
	unsigned small_run; /* frames since the last large one */
	size_t header_length;
	uint8_t header[FRAME_HEADER_LIMIT];
	struct frame frame;
	struct write_trail trail;
	struct provider_endpoint *receiver;
	enum frame_status status;
	struct arrival arrival;
	struct grant grant;
	uint8_t *collected; /* a payload that is used only once it is whole */
	uint8_t *spill; /* bytes that the transport had read when the channel was paused */
	size_t spill_length;
	struct task resume;
};

enum frame_verdict { VERDICT_GO, VERDICT_PARKED, VERDICT_STALLED, VERDICT_FAILED };

/* How connections report to the layer above. Every call is made under the loop's lock. */
struct connection_callbacks {
	/* A header has come: sets the sink for its payload, or says why it cannot. */
	enum frame_verdict (*begin_frame)(struct connection *connection);
	void (*finish_frame)(struct connection *connection);
	/* The payload that was arriving, if any, will not be finished. */
	void (*abandon_arrival)(struct arrival *arrival, int error);
	/* An operation that was submitted has ended. */
	void (*complete)(const struct completion_notice *notice, int error);
	void (*release_grant)(struct grant *grant);
	/* It will carry nothing more. Its operations are completed next. */
	void (*stopping)(struct connection *connection);
	/* Whether the application holds it as an endpoint, so that it must outlast its end. */
	bool (*is_held)(const struct connection *connection);
	/* For one that is held, once it has stopped. `state` is still the one that it was in. */
	void (*ended)(struct connection *connection, int error);
};

/* The connections of one fabric, and what they share. */
struct connection_set {
	const struct connection_callbacks *callbacks;
	const struct fi_provider *provider; /* for the log */
	struct loop *loop;
	struct heap heap; /* for all that holds a payload */
	struct list members;
};

/* What to send. The vectors may be empty. */
struct submission {
	const struct frame *frame;
	const struct vector *local, *compare, *result;
	bool fenced;
};

struct connection {
	struct fid handle;
	struct connection_set *set;
	struct transport_channel *channel; /* NULL once it is closed */
	struct provider_endpoint *endpoint; /* this and `passive` belong to the layer above */
	struct passive *passive;
	struct list in_set, in_owner;
	struct table_node in_peers;
	union inet_address peer; /* for RDM, where it listens */
	enum connection_state state;
	bool dialled, mapped;
	bool blocked; /* the channel takes no more for now */
	int failure; /* `work` will end the connection with this */
	struct task work;
	struct loop_timer patience;
	struct list held, sending, awaiting; /* operations: behind a fence or the limit, ready, and sent */
	unsigned awaited, replies_queued;
	struct write_trail trail; /* of what has been submitted */
	struct input input;
};

/* Tells the transport whether the peer owes us bytes: a reply, or the rest of a frame. */
static inline void connection_note_debt(const struct connection *connection)
{
	connection->channel->expecting = connection->awaited || connection->input.phase == INPUT_PAYLOAD;
}

static inline void connection_release_grant(const struct connection *connection, struct grant *grant)
{
	if (grant->count)
		connection->set->callbacks->release_grant(grant);
}

/* connection.c */
/* Returns NULL without memory, and leaves the channel alone. */
struct connection *connection_answer(struct connection_set *set, struct transport_channel *channel, struct list *owner);
/* Sends FRAME_CONNECT or FRAME_JOIN. If it fails it closes the channel. */
int connection_dial(struct connection_set *set, struct transport_channel *channel, struct list *owner,
		    enum frame_type type, const void *data, size_t length, struct connection **result);
void connection_reject(struct connection *connection, const void *data, size_t length);
/* Ends it from within a transport's call: it reads nothing more, and is aborted by a task. */
void connection_fail(struct connection *connection, int error);
/* Ends it now and reports that. It is freed unless the application can name it. */
void connection_abort(struct connection *connection, int error);
/* Ends it and frees it. */
void connection_close(struct connection *connection, int error);
/* Takes a command of util/provider_controls.h. */
int connection_control(struct connection *connection, int command, void *argument);
bool connection_uses_region(const struct connection *connection, const struct region *region);
bool connection_serves(const struct connection *connection, const struct provider_endpoint *context);

/* connection_output.c */
int connection_greet(struct connection *connection, enum frame_type type, const void *data, size_t length);
int connection_submit(struct connection *connection, const struct submission *submission,
		      const struct completion_notice *notice);
/* With a grant the reply takes it over and may read `data` later; without, it copies. */
void connection_reply(struct connection *connection, enum frame_status status, const struct vector *data,
		      struct grant *grant);
void connection_flush(struct connection *connection);
/* For FI_MORE on a channel that writes through. */
void connection_flush_unpushed(struct connection *connection);
/* Completes the first operation that is waiting for a reply. */
void connection_replied(struct connection *connection, int error);
void connection_drop_output(struct connection *connection, int error);

/* connection_input.c */
void connection_init_input(struct connection *connection);
void connection_drop_input(struct connection *connection, int error);
