/* What a frame does at the end that receives it. */
#include "util/api/serve.h"

#include "util/api/counter.h"
#include "util/api/event_queue.h"
#include "util/api/passive.h"
#include "util/api/region.h"
#include "util/api/request.h"
#include "util/wire/arithmetic.h"

static enum frame_verdict collect(struct connection *connection)
{
	struct input *input = &connection->input;

	input->collected = heap_take(&connection->set->heap, input->frame.length);
	if (!input->collected) {
		connection_fail(connection, FI_ENOMEM);
		return VERDICT_FAILED;
	}
	vector_set(&input->arrival.sink, input->collected, input->frame.length);
	return VERDICT_GO;
}

static enum frame_verdict begin_connect(struct connection *connection)
{
	return connection->passive ? collect(connection) : VERDICT_FAILED;
}

static void finish_connect(struct connection *connection)
{
	timer_stop(connection->set->loop, &connection->patience);
	if (passive_report_request(connection, connection->input.collected, connection->input.frame.length))
		connection_fail(connection, FI_ENOMEM);
}

static enum frame_verdict begin_join(struct connection *connection)
{
	return connection->endpoint ? collect(connection) : VERDICT_FAILED;
}

static void finish_join(struct connection *connection)
{
	timer_stop(connection->set->loop, &connection->patience);
	if (!peers_join(connection, connection->input.collected))
		connection_fail(connection, FI_EIO);
}

static void finish_accept(struct connection *connection)
{
	struct provider_endpoint *endpoint = connection->endpoint;

	connection->state = CONNECTION_OPEN;
	event_report_connection(endpoint->events, FI_CONNECTED, &endpoint->fid.fid, NULL, connection->input.collected,
				connection->input.frame.length);
}

static void finish_reject(struct connection *connection)
{
	struct provider_endpoint *endpoint = connection->endpoint;
	struct fi_eq_entry entry = { &endpoint->fid.fid, endpoint->fid.fid.context, 0 };

	event_report_error(endpoint->events, entry, FI_ECONNREFUSED, connection->input.collected,
			   connection->input.frame.length);
	connection_fail(connection, FI_ECANCELED);
}

static enum frame_verdict stall(struct connection *connection, struct list *waiting)
{
	list_append(waiting, &connection->input.resume.link);
	connection->input.receiver = NULL;
	return VERDICT_STALLED;
}

/* A context that exists but is not enabled yet holds the frame up. Without any, the receiver is left NULL. */
static enum frame_verdict find_receiver(struct connection *connection)
{
	struct provider_endpoint *owner = connection->endpoint;
	struct input *input = &connection->input;
	unsigned index = input->frame.context;

	input->status = index < larger(owner->receive_contexts, 1) ? STATUS_DONE : STATUS_NO_RECEIVER;
	if (input->status != STATUS_DONE)
		return VERDICT_GO;
	input->receiver = owner->contexts ? owner->contexts[index] : owner;
	return input->receiver && input->receiver->enabled ? VERDICT_GO : stall(connection, &owner->stalled);
}

/* A refusal that the sender will not hear of ends a MSG connection. On RDM nobody would be told that later frames are
 * lost. */
static void answer(struct connection *connection, const struct vector *data, struct grant *grant)
{
	const struct input *input = &connection->input;

	if (input->frame.flags & FRAME_WANTS_REPLY)
		connection_reply(connection, input->status, input->status == STATUS_DONE ? data : NULL, grant);
	else if (input->status != STATUS_DONE && connection->endpoint->type == FI_EP_MSG)
		connection_fail(connection, FI_EACCES);
	else if (input->status != STATUS_DONE)
		FI_WARN(connection->set->provider, FI_LOG_EP_DATA, "dropped an operation that was refused\n");
}

static enum frame_verdict begin_message(struct connection *connection)
{
	struct input *input = &connection->input;
	enum frame_verdict verdict = find_receiver(connection);
	enum admission admission;

	if (!input->receiver)
		return verdict;
	arrival_address(&input->arrival, &input->frame, input->receiver, &connection->peer);
	admission = inbox_begin(&input->arrival);
	if (admission == NO_MEMORY) {
		connection_fail(connection, FI_ENOMEM);
		return VERDICT_FAILED;
	}
	return admission == PARKED ? VERDICT_PARKED : VERDICT_GO;
}

static void finish_message(struct connection *connection)
{
	inbox_finish(&connection->input.arrival, 0);
	answer(connection, NULL, NULL);
}

static enum frame_verdict begin_remote(struct connection *connection)
{
	struct input *input = &connection->input;
	enum frame_verdict verdict = find_receiver(connection);
	struct completion_queue *queue = input->receiver ? input->receiver->receive.queue : NULL;

	if (queue && input->frame.flags & FRAME_HAS_DATA && completion_queue_full(queue))
		return stall(connection, &queue->stalled);
	return verdict;
}

static bool take_memory(struct connection *connection, uint64_t interface, uint64_t access, struct vector *memory)
{
	struct input *input = &connection->input;

	if (input->status != STATUS_DONE)
		return false;
	if (input->receiver->caps & interface && input->receiver->caps & access &&
	    grant_take(&input->grant, input->receiver->domain, &input->frame, access, memory))
		return true;
	input->status = STATUS_REFUSED;
	return false;
}

static void report_remote(struct connection *connection, uint64_t interface, uint64_t access)
{
	const struct input *input = &connection->input;
	const struct provider_endpoint *receiver = input->receiver;

	if (input->frame.flags & FRAME_HAS_DATA && receiver->receive.queue) {
		struct completion completion = { .source = endpoint_source(receiver, &connection->peer) };

		completion.entry.flags = interface | access | FI_REMOTE_CQ_DATA;
		completion.entry.len = frame_target_length(&input->frame);
		completion.entry.data = input->frame.data;
		completion_add(receiver->receive.queue, &completion);
	}
	counter_complete(receiver->counters[access == FI_REMOTE_READ ? COUNT_REMOTE_READ : COUNT_REMOTE_WRITE], 0);
}

static enum frame_verdict begin_write(struct connection *connection)
{
	enum frame_verdict verdict = begin_remote(connection);

	if (verdict == VERDICT_GO)
		take_memory(connection, FI_RMA, FI_REMOTE_WRITE, &connection->input.arrival.sink);
	return verdict;
}

static void finish_write(struct connection *connection)
{
	if (connection->input.status == STATUS_DONE) {
		report_remote(connection, FI_RMA, FI_REMOTE_WRITE);
		grant_count_write(&connection->input.grant);
	}
	answer(connection, NULL, NULL);
}

static void finish_read(struct connection *connection)
{
	struct vector memory;

	if (take_memory(connection, FI_RMA, FI_REMOTE_READ, &memory))
		report_remote(connection, FI_RMA, FI_REMOTE_READ);
	answer(connection, &memory, &connection->input.grant);
}

static enum frame_verdict begin_atomic(struct connection *connection)
{
	enum frame_verdict verdict = begin_remote(connection);

	return verdict == VERDICT_GO ? collect(connection) : verdict;
}

static void apply_atomic(const struct input *input, const struct vector *memory)
{
	const uint8_t *operand = input->collected;
	size_t to_compare = input->frame.type == FRAME_COMPARE ? memory->length : 0;

	for (unsigned i = 0; i < memory->count; i++) {
		arithmetic_apply(input->frame.datatype, input->frame.op, memory->parts[i].iov_base, operand,
				 operand + to_compare, memory->parts[i].iov_len);
		operand += memory->parts[i].iov_len;
	}
}

/* The reply copies the old values before they change. */
static void finish_atomic(struct connection *connection)
{
	struct input *input = &connection->input;
	bool fetches = frame_fetches(input->frame.type), changes = arithmetic_operands(input->frame.op);
	struct vector memory;
	bool granted = take_memory(connection, FI_ATOMIC,
				   (fetches ? FI_REMOTE_READ : 0) | (changes ? FI_REMOTE_WRITE : 0), &memory);

	answer(connection, fetches ? &memory : NULL, NULL);
	if (!granted)
		return;
	if (changes) {
		apply_atomic(input, &memory);
		grant_count_write(&input->grant);
	}
	report_remote(connection, FI_ATOMIC, fetches ? FI_REMOTE_READ : FI_REMOTE_WRITE);
}

static enum frame_verdict begin_reply(struct connection *connection)
{
	struct input *input = &connection->input;
	const struct operation *operation;

	if (list_empty(&connection->awaiting))
		return VERDICT_FAILED;
	operation = owner_of(connection->awaiting.next, struct operation, link);
	if (input->frame.status != STATUS_DONE)
		return VERDICT_GO;
	if (input->frame.length != operation->result.length)
		return VERDICT_FAILED;
	if (input->frame.length)
		input->arrival.sink = operation->result;
	return VERDICT_GO;
}

static void finish_reply(struct connection *connection)
{
	static const int errors[STATUS_COUNT] = {
		[STATUS_REFUSED] = FI_EACCES, [STATUS_NO_RECEIVER] = FI_EADDRNOTAVAIL
	};

	connection_replied(connection, errors[connection->input.frame.status]);
}

static const struct {
	enum connection_state state; /* the one in which it may come */
	enum frame_verdict (*begin)(struct connection *connection);
	void (*finish)(struct connection *connection);
} services[FRAME_TYPES] = {
	[FRAME_CONNECT] = { CONNECTION_ANSWERING, begin_connect, finish_connect },
	[FRAME_JOIN] = { CONNECTION_ANSWERING, begin_join, finish_join },
	[FRAME_ACCEPT] = { CONNECTION_DIALLING, collect, finish_accept },
	[FRAME_REJECT] = { CONNECTION_DIALLING, collect, finish_reject },
	[FRAME_MESSAGE] = { CONNECTION_OPEN, begin_message, finish_message },
	[FRAME_TAGGED] = { CONNECTION_OPEN, begin_message, finish_message },
	[FRAME_WRITE] = { CONNECTION_OPEN, begin_write, finish_write },
	[FRAME_READ] = { CONNECTION_OPEN, begin_remote, finish_read },
	[FRAME_ATOMIC] = { CONNECTION_OPEN, begin_atomic, finish_atomic },
	[FRAME_FETCH] = { CONNECTION_OPEN, begin_atomic, finish_atomic },
	[FRAME_COMPARE] = { CONNECTION_OPEN, begin_atomic, finish_atomic },
	[FRAME_REPLY] = { CONNECTION_OPEN, begin_reply, finish_reply },
};

static enum frame_verdict begin_frame(struct connection *connection)
{
	unsigned type = connection->input.frame.type;

	return services[type].state == connection->state ? services[type].begin(connection) : VERDICT_FAILED;
}

static void finish_frame(struct connection *connection)
{
	services[connection->input.frame.type].finish(connection);
}

static bool is_held(const struct connection *connection)
{
	return connection->endpoint && connection->endpoint->type == FI_EP_MSG;
}

static void report_end(struct connection *connection, int error)
{
	struct provider_endpoint *endpoint = connection->endpoint;
	struct fi_eq_entry entry = { &endpoint->fid.fid, endpoint->fid.fid.context, 0 };

	inbox_cancel_all(&endpoint->own_inbox, error == FI_ENOTCONN ? FI_ECANCELED : error);
	if (connection->state == CONNECTION_DIALLING && error != FI_ECANCELED)
		event_report_error(endpoint->events, entry, error == FI_ENOTCONN ? FI_ECONNREFUSED : error, NULL, 0);
	else if (connection->state == CONNECTION_OPEN)
		event_report_connection(endpoint->events, FI_SHUTDOWN, entry.fid, NULL, NULL, 0);
}

const struct connection_callbacks serve_callbacks = {
	.begin_frame = begin_frame,
	.finish_frame = finish_frame,
	.abandon_arrival = inbox_finish,
	.complete = request_complete,
	.release_grant = grant_release,
	.stopping = peers_forget,
	.is_held = is_held,
	.ended = report_end,
};
