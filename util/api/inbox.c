#include "util/api/inbox.h"

#include "util/api/address_vector.h"
#include "util/api/counter.h"
#include "util/api/request.h"

enum { MULTI_MINIMUM_DEFAULT = 64 };

struct unexpected_message {
	struct list link, parked;
	struct envelope envelope;
	struct arrival *arrival; /* until the last byte is here */
	void *claim;
	uint8_t *bytes;
	size_t charge;
};

void inbox_init(struct inbox *inbox, size_t posted_limit, size_t buffered_limit)
{
	*inbox = (struct inbox){ .posted_limit = posted_limit,
				 .buffered_limit = buffered_limit,
				 .multi_minimum = MULTI_MINIMUM_DEFAULT };
	for (int tagged = 0; tagged < 2; tagged++) {
		list_init(&inbox->posted[tagged]);
		list_init(&inbox->unexpected[tagged]);
	}
	list_init(&inbox->claimed);
	list_init(&inbox->parked);
}

static bool matches(const struct posted_receive *receive, const struct envelope *envelope)
{
	return !((receive->tag ^ envelope->tag) & ~receive->ignore) &&
	       (!receive->directed || address_equal(&receive->source, &envelope->source));
}

static struct completion describe(const struct posted_receive *receive, const struct envelope *envelope)
{
	struct completion completion = { .source = FI_ADDR_NOTAVAIL };

	completion.entry.op_context = receive->context;
	completion.entry.flags = FI_RECV | (receive->tagged ? FI_TAGGED : FI_MSG);
	if (!envelope)
		return completion;
	completion.entry.flags |= envelope->has_data ? FI_REMOTE_CQ_DATA : 0;
	completion.entry.len = envelope->length;
	completion.entry.tag = envelope->tag;
	completion.entry.data = envelope->data;
	completion.source = endpoint_source(envelope->receiver, &envelope->source);
	return completion;
}

/* With a shared receive context, the queue is that of the endpoint that the message came to, if it has one. */
static void report(const struct posted_receive *receive, const struct provider_endpoint *receiver,
		   const struct completion *completion)
{
	const struct binding *binding = receiver->receive.queue ? &receiver->receive : &receive->poster->receive;
	bool wanted = receive->flags & FI_COMPLETION || !(binding->selective || receive->deferred);

	if (binding->queue && !receive->poster->closing &&
	    (wanted || completion->error || completion->entry.flags & FI_MULTI_RECV))
		completion_add(binding->queue, completion);
}

static void count(const struct posted_receive *receive, const struct provider_endpoint *receiver, int error)
{
	if (!receive->poster->closing)
		counter_complete(receive->deferred ? receive->counter : receiver->counters[COUNT_RECEIVE], error);
}

static void release(struct posted_receive *receive)
{
	if (receive->counter)
		receive->counter->users--;
	receive->poster->inbox->posted_count--;
	buffer_give(&receive->poster->domain->fabric->receives, receive);
}

/* Ends a receive without a message. If one is still on its way in, that one's completion gives the buffer back. */
static void withdraw(struct posted_receive *receive, const struct provider_endpoint *receiver, int error)
{
	struct completion completion = describe(receive, NULL);

	list_remove(&receive->link);
	if (receive->filling)
		return;
	completion.error = error;
	completion.entry.flags = (error ? completion.entry.flags : 0) | (receive->flags & FI_MULTI_RECV);
	report(receive, receiver, &completion);
	if (error)
		count(receive, receiver, error);
	release(receive);
}

/* A message is not cut to fit the rest of a multi-receive buffer: it takes the next. */
static bool is_spent(const struct posted_receive *receive, const struct envelope *envelope)
{
	return receive->used && envelope->length > receive->buffer.length;
}

/* Returns whether the receive stays posted. */
static bool assign(struct posted_receive *receive, struct arrival *arrival)
{
	arrival->receive = receive;
	arrival->sink = receive->buffer;
	arrival->start = receive->buffer.count ? receive->buffer.parts[0].iov_base : NULL;
	vector_truncate(&arrival->sink, arrival->envelope.length);
	arrival->fitted = arrival->sink.length;
	receive->filling++;
	if (receive->flags & FI_MULTI_RECV) {
		receive->used = true;
		vector_consume(&receive->buffer, NULL, arrival->fitted);
		if (receive->buffer.length >= larger(receive->poster->inbox->multi_minimum, 1))
			return true;
	}
	list_remove(&receive->link);
	return false;
}

static void complete(struct arrival *arrival, int error)
{
	struct posted_receive *receive = arrival->receive;
	struct completion completion = describe(receive, &arrival->envelope);
	bool last = !--receive->filling && !list_linked(&receive->link);

	completion.entry.buf = arrival->start;
	completion.entry.len = error ? 0 : arrival->fitted;
	completion.entry.flags |= last ? receive->flags & FI_MULTI_RECV : 0;
	completion.overflow = error ? 0 : arrival->envelope.length - arrival->fitted;
	completion.error = completion.overflow ? FI_ETRUNC : error;
	report(receive, arrival->envelope.receiver, &completion);
	count(receive, arrival->envelope.receiver, completion.error);
	arrival->receive = NULL;
	if (last)
		release(receive);
}

static struct heap *heap_of(const struct unexpected_message *message)
{
	return &message->envelope.receiver->domain->fabric->connections.heap;
}

static bool make_room(struct inbox *inbox, struct unexpected_message *message)
{
	size_t length = message->envelope.length, charge = length + sizeof(*message);

	if (charge > inbox->buffered_limit - inbox->buffered ||
	    (length && !(message->bytes = heap_take(heap_of(message), length))))
		return false;
	message->charge = charge;
	inbox->buffered += charge;
	vector_set(&message->arrival->sink, message->bytes, length);
	return true;
}

static void unpark(struct unexpected_message *message)
{
	if (!list_linked(&message->parked))
		return;
	list_remove(&message->parked);
	task_schedule(&message->envelope.receiver->domain->fabric->loop, message->arrival->resume);
}

/* If it is still arriving, the caller gives the arrival another sink. */
static void drop_message(struct inbox *inbox, struct unexpected_message *message)
{
	if (message->arrival) {
		unpark(message);
		message->arrival->message = NULL;
	}
	list_remove(&message->link);
	inbox->buffered -= message->charge;
	heap_give(heap_of(message), message->bytes);
	free(message);
	list_for_each(node, &inbox->parked) {
		struct unexpected_message *waiting = owner_of(node, struct unexpected_message, parked);

		if (make_room(inbox, waiting))
			unpark(waiting);
	}
}

static enum admission keep_unexpected(struct inbox *inbox, struct arrival *arrival)
{
	struct unexpected_message *message = calloc(1, sizeof(*message));

	if (!message)
		return NO_MEMORY;
	message->envelope = arrival->envelope;
	message->arrival = arrival;
	arrival->message = message;
	list_init(&message->parked);
	list_append(&inbox->unexpected[message->envelope.tagged], &message->link);
	if (make_room(inbox, message))
		return ADMITTED;
	list_append(&inbox->parked, &message->parked);
	return PARKED;
}

enum admission inbox_begin(struct arrival *arrival)
{
	const struct envelope *envelope = &arrival->envelope;
	struct inbox *inbox = envelope->receiver->inbox;

	list_for_each(node, &inbox->posted[envelope->tagged]) {
		struct posted_receive *receive = owner_of(node, struct posted_receive, link);

		if (!matches(receive, envelope))
			continue;
		if (!is_spent(receive, envelope)) {
			assign(receive, arrival);
			return ADMITTED;
		}
		withdraw(receive, envelope->receiver, 0);
	}
	vector_clear(&arrival->sink);
	return keep_unexpected(inbox, arrival);
}

void inbox_finish(struct arrival *arrival, int error)
{
	struct unexpected_message *message = arrival->message;

	if (arrival->receive)
		complete(arrival, error);
	if (!message)
		return;
	arrival->message = NULL;
	message->arrival = NULL;
	list_remove(&message->parked);
	if (error)
		drop_message(arrival->envelope.receiver->inbox, message);
}

/* What has come so far is copied, and the rest goes straight to the receive. Returns whether that stays posted. */
static bool hand_over(struct inbox *inbox, struct unexpected_message *message, struct posted_receive *receive)
{
	struct arrival whole, *arrival = message->arrival ? message->arrival : &whole;
	bool stays;

	if (!message->arrival)
		whole = (struct arrival){ .envelope = message->envelope };
	stays = assign(receive, arrival);
	vector_consume(&arrival->sink, message->bytes, message->envelope.length - arrival->remaining);
	drop_message(inbox, message);
	if (arrival == &whole)
		complete(arrival, 0);
	return stays;
}

static void match_or_post(struct inbox *inbox, struct posted_receive *receive)
{
	list_append(&inbox->posted[receive->tagged], &receive->link);
	list_for_each(node, &inbox->unexpected[receive->tagged]) {
		struct unexpected_message *message = owner_of(node, struct unexpected_message, link);

		if (!matches(receive, &message->envelope))
			continue;
		if (is_spent(receive, &message->envelope)) {
			withdraw(receive, message->envelope.receiver, 0);
			return;
		}
		if (!hand_over(inbox, message, receive))
			return;
	}
}

/* Answers a peek or a discard, neither of which moves data. */
static void inspect(struct inbox *inbox, struct unexpected_message *message, struct posted_receive *receive)
{
	struct completion completion = describe(receive, message ? &message->envelope : NULL);

	completion.error = message ? 0 : FI_ENOMSG;
	receive->flags |= FI_COMPLETION;
	report(receive, message ? message->envelope.receiver : receive->poster, &completion);
	if (message && receive->flags & FI_DISCARD) {
		if (message->arrival)
			vector_clear(&message->arrival->sink);
		drop_message(inbox, message);
	} else if (message && receive->flags & FI_CLAIM) {
		message->claim = receive->context;
		list_remove(&message->link);
		list_append(&inbox->claimed, &message->link);
	}
	release(receive);
}

static void peek_or_claim(struct inbox *inbox, struct posted_receive *receive)
{
	bool peeking = receive->flags & FI_PEEK;
	struct unexpected_message *found = NULL;

	list_for_each(node, peeking ? &inbox->unexpected[receive->tagged] : &inbox->claimed) {
		struct unexpected_message *message = owner_of(node, struct unexpected_message, link);

		if (peeking ? matches(receive, &message->envelope) : message->claim == receive->context) {
			found = message;
			break;
		}
	}
	if (peeking || !found || receive->flags & FI_DISCARD)
		inspect(inbox, found, receive);
	else
		hand_over(inbox, found, receive);
}

static bool flags_agree(const struct transfer_request *request)
{
	uint64_t flags = request->flags;

	if (flags & (FI_PEEK | FI_CLAIM | FI_DISCARD) && (request->frame.type != FRAME_TAGGED || flags & FI_MULTI_RECV))
		return false;
	if (flags & FI_DISCARD && !(flags & (FI_PEEK | FI_CLAIM)))
		return false;
	return !(flags & FI_CLAIM && !request->context) && !(flags & FI_MULTI_RECV && request->local.count > 1);
}

int inbox_post(struct provider_endpoint *poster, const struct transfer_request *request)
{
	struct inbox *inbox = poster->inbox;
	struct address_vector *vector = poster->owner->vector;
	bool directed = poster->caps & FI_DIRECTED_RECV && vector && request->address != FI_ADDR_UNSPEC;
	struct posted_receive *receive;

	if (!flags_agree(request))
		return -FI_EINVAL;
	if (inbox->posted_count >= inbox->posted_limit && !request->triggered &&
	    !(request->flags & (FI_PEEK | FI_CLAIM)))
		return -FI_EAGAIN;
	receive = buffer_take(&poster->domain->fabric->receives);
	if (!receive)
		return -FI_ENOMEM;
	*receive = (struct posted_receive){ .poster = poster,
					    .context = request->context,
					    .flags = request->flags,
					    .tag = request->frame.tag,
					    .ignore = request->ignore,
					    .counter = request->counter,
					    .tagged = request->frame.type == FRAME_TAGGED,
					    .directed = directed,
					    .deferred = request->deferred,
					    .buffer = request->local };
	list_init(&receive->link);
	inbox->posted_count++;
	if (receive->counter)
		receive->counter->users++;
	if (directed && !address_vector_get(vector, request->address, &receive->source, NULL)) {
		release(receive);
		return -FI_EINVAL;
	}
	if (receive->flags & (FI_PEEK | FI_CLAIM))
		peek_or_claim(inbox, receive);
	else
		match_or_post(inbox, receive);
	return 0;
}

bool inbox_cancel(struct inbox *inbox, void *context)
{
	for (int tagged = 0; tagged < 2; tagged++) {
		list_for_each(node, &inbox->posted[tagged]) {
			struct posted_receive *receive = owner_of(node, struct posted_receive, link);

			if (receive->context == context) {
				withdraw(receive, receive->poster, FI_ECANCELED);
				return true;
			}
		}
	}
	return false;
}

void inbox_cancel_all(struct inbox *inbox, int error)
{
	for (int tagged = 0; tagged < 2; tagged++) {
		list_for_each(node, &inbox->posted[tagged]) {
			struct posted_receive *receive = owner_of(node, struct posted_receive, link);

			withdraw(receive, receive->poster, error);
		}
	}
}

void inbox_forget(struct inbox *inbox, const struct provider_endpoint *receiver)
{
	struct list *lists[] = { &inbox->unexpected[0], &inbox->unexpected[1], &inbox->claimed };

	for (size_t i = 0; i < sizeof(lists) / sizeof(void *); i++) {
		list_for_each(node, lists[i]) {
			struct unexpected_message *message = owner_of(node, struct unexpected_message, link);

			if (message->envelope.receiver == receiver)
				drop_message(inbox, message);
		}
	}
}
