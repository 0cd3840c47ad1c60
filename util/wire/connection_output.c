/* The sending half of a connection. */
#include "util/wire/connection.h"

enum { GATHER_LIMIT = 128 };

static struct operation *first_of(const struct list *operations)
{
	return owner_of(operations->next, struct operation, link);
}

static struct operation *create(struct connection *connection, const struct frame *frame)
{
	struct operation *operation = heap_take(&connection->set->heap, sizeof(*operation));

	if (!operation)
		return NULL;
	list_init(&operation->link);
	operation->notice.endpoint = NULL;
	operation->wants_reply = frame->flags & FRAME_WANTS_REPLY;
	operation->is_reply = frame->type == FRAME_REPLY;
	operation->fenced = false;
	vector_clear(&operation->payload);
	vector_clear(&operation->result);
	operation->grant.count = 0;
	operation->copy = NULL;
	operation->sent = 0;
	/* Where each small write is a system call, the kernel sends a packet as soon as one is full. */
	if (connection->channel->writes_through && frame_is_sequel(&connection->trail, frame))
		operation->length = frame_encode_sequel(frame, operation->bytes);
	else
		operation->length = frame_encode(frame, operation->bytes);
	return operation;
}

static void destroy(struct connection *connection, struct operation *operation)
{
	list_remove(&operation->link);
	connection_release_grant(connection, &operation->grant);
	heap_give(&connection->set->heap, operation->copy);
	heap_give(&connection->set->heap, operation);
}

/* Returns where `length` bytes of payload are to be copied, or NULL. */
static uint8_t *reserve(struct heap *heap, struct operation *operation, size_t length)
{
	if (length <= INJECT_LIMIT) {
		operation->length += length;
		return operation->bytes + operation->length - length;
	}
	operation->copy = heap_take(heap, length);
	vector_set(&operation->payload, operation->copy, length);
	return operation->copy;
}

/* A small payload always goes behind the header, since one piece is the quickest to send. */
static bool attach(struct heap *heap, struct operation *operation, const struct vector *first,
		   const struct vector *second, bool must_copy)
{
	size_t length = first->length + (second ? second->length : 0);
	uint8_t *place;

	if (length > INJECT_LIMIT && !must_copy) {
		operation->payload = *first;
		return true;
	}
	place = reserve(heap, operation, length);
	if (!place)
		return false;
	place = vector_gather(first, place);
	if (second)
		vector_gather(second, place);
	return true;
}

static void finish(struct connection *connection, struct operation *operation, int error)
{
	if (operation->notice.endpoint)
		connection->set->callbacks->complete(&operation->notice, error);
	connection->replies_queued -= operation->is_reply;
	destroy(connection, operation);
}

static void make_ready(struct connection *connection, struct operation *operation)
{
	list_append(&connection->sending, &operation->link);
	connection->awaited += operation->wants_reply;
	connection_note_debt(connection);
	if (!connection->blocked)
		task_schedule(connection->set->loop, &connection->work);
}

/* The peer serves frames in order, so a fence need only wait for the replies that are due. */
static void release_held(struct connection *connection)
{
	while (!list_empty(&connection->held)) {
		struct operation *operation = first_of(&connection->held);

		if (operation->fenced ? connection->awaited : connection->awaited >= AWAITED_LIMIT)
			return;
		list_remove(&operation->link);
		make_ready(connection, operation);
	}
}

int connection_greet(struct connection *connection, enum frame_type type, const void *data, size_t length)
{
	struct frame frame = { .type = type, .tag = FRAME_MAGIC };
	struct operation *operation;

	_Static_assert((int)CONNECTION_DATA_LIMIT <= (int)INJECT_LIMIT, "connection data fits behind the header");
	frame.length = data ? smaller(length, CONNECTION_DATA_LIMIT) : 0;
	operation = create(connection, &frame);
	if (!operation)
		return -FI_ENOMEM;
	if (frame.length)
		memcpy(operation->bytes + operation->length, data, frame.length);
	operation->length += frame.length;
	make_ready(connection, operation);
	return 0;
}

int connection_submit(struct connection *connection, const struct submission *submission,
		      const struct completion_notice *notice)
{
	struct operation *operation = create(connection, submission->frame);

	if (!operation)
		return -FI_ENOMEM;
	if (!attach(&connection->set->heap, operation, submission->local, submission->compare,
		    submission->compare->length)) {
		destroy(connection, operation);
		return -FI_ENOMEM;
	}
	if (submission->result->length)
		operation->result = *submission->result;
	frame_leave_trail(&connection->trail, submission->frame);
	operation->fenced = submission->fenced;
	operation->notice = *notice;
	list_append(&connection->held, &operation->link);
	release_held(connection);
	return 0;
}

void connection_reply(struct connection *connection, enum frame_status status, const struct vector *data,
		      struct grant *grant)
{
	struct frame frame = { .type = FRAME_REPLY, .status = status, .length = data ? data->length : 0 };
	struct operation *operation;

	if (connection->replies_queued >= AWAITED_LIMIT) {
		connection_fail(connection, FI_EOVERRUN);
		return;
	}
	operation = create(connection, &frame);
	if (!operation || (data && !attach(&connection->set->heap, operation, data, NULL, !grant))) {
		if (operation)
			destroy(connection, operation);
		connection_fail(connection, FI_ENOMEM);
		return;
	}
	if (grant && operation->payload.length) {
		operation->grant = *grant;
		grant->count = 0;
	}
	connection->replies_queued++;
	make_ready(connection, operation);
}

void connection_replied(struct connection *connection, int error)
{
	finish(connection, first_of(&connection->awaiting), error);
	connection->awaited--;
	release_held(connection);
}

static unsigned gather(const struct connection *connection, struct iovec parts[GATHER_LIMIT], size_t *length)
{
	unsigned count = 0;

	*length = 0;
	list_for_each(node, &connection->sending) {
		struct operation *operation = owner_of(node, struct operation, link);

		if (count + 1 + VECTOR_LIMIT > GATHER_LIMIT || *length > INT32_MAX)
			break;
		if (operation->sent < operation->length)
			parts[count++] = (struct iovec){ operation->bytes + operation->sent,
							 operation->length - operation->sent };
		for (unsigned i = 0; i < operation->payload.count; i++)
			parts[count++] = operation->payload.parts[i];
		*length += operation->length - operation->sent + operation->payload.length;
	}
	return count;
}

static void advance(struct connection *connection, size_t length)
{
	list_for_each(node, &connection->sending) {
		struct operation *operation = owner_of(node, struct operation, link);
		size_t head = smaller(length, operation->length - operation->sent);
		size_t body = smaller(length - head, operation->payload.length);

		operation->sent += head;
		vector_consume(&operation->payload, NULL, body);
		length -= head + body;
		if (operation->sent < operation->length || operation->payload.length)
			return;
		list_remove(node);
		if (operation->wants_reply)
			list_append(&connection->awaiting, node);
		else
			finish(connection, operation, 0);
	}
}

void connection_flush(struct connection *connection)
{
	while (!connection->blocked && !list_empty(&connection->sending)) {
		struct iovec parts[GATHER_LIMIT];
		size_t length;
		unsigned count = gather(connection, parts, &length);
		ssize_t taken = connection->channel->ops->send(connection->channel, parts, count);

		if (taken < 0) {
			connection_fail(connection, -taken);
			return;
		}
		connection->blocked = (size_t)taken < length;
		advance(connection, taken);
	}
}

void connection_flush_unpushed(struct connection *connection)
{
	connection->channel->more = true;
	connection_flush(connection);
	connection->channel->more = false;
}

void connection_drop_output(struct connection *connection, int error)
{
	struct list *lists[] = { &connection->awaiting, &connection->sending, &connection->held };

	for (size_t i = 0; i < sizeof(lists) / sizeof(void *); i++)
		list_for_each(node, lists[i])
			finish(connection, owner_of(node, struct operation, link), error);
	connection->awaited = 0;
}
