#include <endian.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdlib.h>

#include "rstream/link/fabric/endpoint.h"

enum { BATCH = 64 };

_Static_assert((int)WINDOW_MOST_RECEIVES < (int)RINGS_WORDS, "a word's credit is back before its slot is used again");

static bool has_ended(const struct endpoint *endpoint)
{
	return load_relaxed(&endpoint->state) > LINK_UP;
}

static void mark_changed(struct endpoint *endpoint)
{
	if (!endpoint->is_changed)
		TAILQ_INSERT_TAIL(&endpoint->domain->changed, endpoint, in_changed);
	endpoint->is_changed = true;
}

static void unmark_changed(struct endpoint *endpoint)
{
	if (endpoint->is_changed)
		TAILQ_REMOVE(&endpoint->domain->changed, endpoint, in_changed);
	endpoint->is_changed = false;
}

static void set_refused(struct endpoint *endpoint, bool refused)
{
	if (refused && !endpoint->is_refused)
		TAILQ_INSERT_TAIL(&endpoint->domain->refused, endpoint, in_refused);
	else if (!refused && endpoint->is_refused)
		TAILQ_REMOVE(&endpoint->domain->refused, endpoint, in_refused);
	endpoint->is_refused = refused;
}

struct endpoint *transfer_next_changed(struct domain *domain)
{
	struct endpoint *endpoint = TAILQ_FIRST(&domain->changed);

	if (endpoint)
		unmark_changed(endpoint);
	return endpoint;
}

void transfer_start(struct endpoint *endpoint)
{
	store_release(&endpoint->state, LINK_UP);
	mark_changed(endpoint);
	transfer_flush(endpoint);
}

void transfer_stop(struct endpoint *endpoint, int error)
{
	if (has_ended(endpoint))
		return;
	endpoint->error = error;
	/* Nothing more will be sent, so the peer must not take a later FIN for the end of all our bytes. */
	if (endpoint->own.one_way && endpoint->out)
		fi_control(&endpoint->out->fid, CONTROL_NEVER_END_IN_ORDER, NULL);
	store_release(&endpoint->state, error == -EPROTO ? LINK_CORRUPT : LINK_DOWN);
	set_refused(endpoint, false);
	mark_changed(endpoint);
}

void transfer_abandon(struct endpoint *endpoint)
{
	transfer_stop(endpoint, -FI_ECANCELED);
	unmark_changed(endpoint);
}

static uint64_t inject_flag(const struct endpoint *endpoint, size_t length)
{
	return length <= endpoint->limits.inline_size ? FI_INJECT : 0;
}

static int post_word(struct endpoint *endpoint, uint32_t word)
{
	uint32_t *slot = &endpoint->rings->sent_words[endpoint->words_sent % RINGS_WORDS];
	struct iovec vector = { slot, sizeof *slot };
	struct fi_msg message = { .msg_iov = &vector, .desc = &endpoint->rings->descriptor, .iov_count = 1 };

	*slot = htobe32(word);

	int error = fi_sendmsg(endpoint->out, &message, inject_flag(endpoint, sizeof *slot));

	endpoint->words_sent += !error;
	return error;
}

static int post_write(struct endpoint *endpoint, const struct window_message *next)
{
	const struct greeting *peer = &endpoint->peer;
	struct iovec vector = { endpoint->rings->tx + next->position, next->length };
	struct fi_rma_iov target = { peer->ring_address + next->position, next->length, peer->ring_key };
	struct fi_msg_rma message = {
		.msg_iov = &vector,
		.desc = &endpoint->rings->descriptor,
		.iov_count = 1,
		.rma_iov = &target,
		.rma_iov_count = 1,
		.data = next->word | (endpoint->domain->writes_use_receives ? 0 : (uint64_t)peer->tag << 32),
	};
	uint64_t flags = endpoint->own.trailing_send ? FI_MORE : FI_REMOTE_CQ_DATA | (endpoint->more ? FI_MORE : 0);
	int error = fi_writemsg(endpoint->out, &message, flags | inject_flag(endpoint, next->length));

	if (!error && endpoint->own.trailing_send)
		endpoint->trailer = next->word;
	return error;
}

/* A word's lowest bits are its length. */
static int post_message(struct endpoint *endpoint, struct window_message *next)
{
	uint32_t excess = next->length - least(next->length, rdm_longest(endpoint->rdm));

	next->length -= excess;
	next->word -= excess;
	return rdm_send(endpoint->rdm,
			&(struct rdm_message){ next->word, endpoint->rings->tx + next->position, next->length });
}

static int post_next(struct endpoint *endpoint, struct window_message *next)
{
	if (endpoint->rdm)
		return post_message(endpoint, next);
	return next->length ? post_write(endpoint, next) : post_word(endpoint, next->word);
}

static int post_all(struct endpoint *endpoint)
{
	struct window *window = &endpoint->window;
	struct window_message next;
	int error;

	if (endpoint->rdm && (error = rdm_post_receives(endpoint->rdm)))
		return error;
	for (;;) {
		if (endpoint->trailer && (error = post_word(endpoint, endpoint->trailer)))
			return error;
		endpoint->trailer = 0;
		window->consumed = load_acquire(&endpoint->consumed);
		if (!window_next(window, &next))
			return 0;
		if ((error = post_next(endpoint, &next)))
			return error;
		window_commit(window, &next);
		store_release(&endpoint->credited, window->credited);
	}
}

static size_t reap(struct domain *domain, struct queue *queue, bool answer);

/* A polled provider may hold a send, or refuse it, until its queue is read, and this process may be stopped next. */
static int post_and_poll(struct endpoint *endpoint)
{
	enum { MOST_ROUNDS = 4 };

	for (int round = 0; round < MOST_ROUNDS; round++) {
		bool has_bytes = endpoint->window.sent != endpoint->window.written;
		int error = post_all(endpoint);

		if (error ? error != -FI_EAGAIN : !has_bytes)
			return error;
		if (!reap(endpoint->domain, endpoint->queue, false) && !error)
			return 0;
		if (has_ended(endpoint))
			return 0;
	}
	return -FI_EAGAIN;
}

void transfer_flush(struct endpoint *endpoint)
{
	if (endpoint->rdm ? has_ended(endpoint) : load_relaxed(&endpoint->state) != LINK_UP)
		return;

	int error = endpoint->cannot_send ? 0 : endpoint->domain->polled ? post_and_poll(endpoint) : post_all(endpoint);

	set_refused(endpoint, (error == -FI_EAGAIN || endpoint->wants_room) && !has_ended(endpoint));
	if (error == -FI_ENOTCONN && endpoint->own.one_way) {
		endpoint->cannot_send = true;
	} else if (error && error != -FI_EAGAIN) {
		/* The provider may have seen the connection's end already, with its last messages still queued. */
		transfer_drain(endpoint->domain, endpoint->queue);
		transfer_stop(endpoint, error);
	}
}

/* Credits are few, so a burst of small writes would else get EAGAIN. But a one-way link's bytes must outlive us. */
static bool may_wait_in_ring(const struct endpoint *endpoint)
{
	return !endpoint->window.free_writes && !endpoint->own.one_way;
}

bool transfer_measure_room(struct endpoint *endpoint, struct kernel_room *room)
{
	*room = (struct kernel_room){ INT32_MAX, INT32_MAX };
	if (load_relaxed(&endpoint->state) != LINK_UP)
		return false;
	if (endpoint->own.one_way && !endpoint->cannot_send)
		endpoint->cannot_send = fi_control(&endpoint->out->fid, CONTROL_ROOM, room);
	if (!may_wait_in_ring(endpoint) && (!window_is_clear(&endpoint->window) || endpoint->trailer))
		room->free = 0;
	return !endpoint->cannot_send;
}

void transfer_watch_room(struct endpoint *endpoint, bool wanted)
{
	endpoint->wants_room = wanted;
	if (wanted && !has_ended(endpoint))
		set_refused(endpoint, true);
}

static uint32_t *word_of(struct receive *receive)
{
	return &receive->endpoint->rings->received_words[receive - receive->endpoint->receives];
}

static int post_receive(struct receive *receive)
{
	struct endpoint *endpoint = receive->endpoint;

	return fi_recv(endpoint->in, word_of(receive), sizeof(uint32_t), endpoint->rings->descriptor, FI_ADDR_UNSPEC,
		       &receive->context);
}

int transfer_post_receives(struct endpoint *endpoint)
{
	int error = 0;

	for (uint32_t i = 0; i < endpoint->window.receives && !error; i++) {
		endpoint->receives[i].endpoint = endpoint;
		error = post_receive(&endpoint->receives[i]);
	}
	return error;
}

static void show_window(struct endpoint *endpoint)
{
	const struct window *window = &endpoint->window;

	if (window->peer_has_left) {
		transfer_stop(endpoint, -FI_ESHUTDOWN);
	} else if (window->acked != load_relaxed(&endpoint->acked) ||
		   window->received != load_relaxed(&endpoint->received)) {
		store_release(&endpoint->acked, window->acked);
		store_release(&endpoint->received, window->received);
		mark_changed(endpoint);
	}
}

static void take_word(struct endpoint *endpoint, uint32_t word)
{
	if (window_accept(&endpoint->window, word))
		show_window(endpoint);
	else
		transfer_stop(endpoint, -EPROTO);
}

void transfer_take_messages(struct endpoint *endpoint)
{
	struct window *window = &endpoint->window;
	struct rdm_message message;

	while (!has_ended(endpoint) && rdm_take(endpoint->rdm, &message)) {
		uint64_t offset = window->received;

		if (!window_accept(window, message.word) || window->received - offset != message.length) {
			transfer_stop(endpoint, -EPROTO);
			return;
		}
		memcpy(endpoint->rings->rx + (offset & (window->size - 1)), message.bytes, message.length);
		if (load_relaxed(&endpoint->state) == LINK_CONNECTING) {
			store_release(&endpoint->state, LINK_UP);
			mark_changed(endpoint);
		}
		show_window(endpoint);
	}
}

static struct endpoint *take_sole(struct endpoint *endpoint, void *context, size_t length, int error)
{
	if (has_ended(endpoint))
		return NULL;
	endpoint->domain->was_busy = true;
	if ((error = rdm_complete(endpoint->rdm, context, length, error)))
		transfer_stop(endpoint, error);
	transfer_take_messages(endpoint);
	return endpoint;
}

static struct endpoint *take_receive(const struct fi_cq_data_entry *entry)
{
	struct receive *receive = entry->op_context;
	struct endpoint *endpoint = receive->endpoint;

	if (has_ended(endpoint))
		return NULL;
	if (entry->flags & FI_REMOTE_CQ_DATA)
		take_word(endpoint, entry->data);
	else if (entry->len == sizeof(uint32_t))
		take_word(endpoint, be32toh(*word_of(receive)));
	else
		transfer_stop(endpoint, -EPROTO);

	/* A connection that has ended takes no receive, and its event comes after the completions that are left. */
	int error = post_receive(receive);

	if (error == -FI_EAGAIN || error == -FI_ENOMEM)
		transfer_stop(endpoint, error);
	return endpoint;
}

static struct endpoint *take_tagged(struct domain *domain, uint64_t data)
{
	uint32_t tag = data >> 32;
	struct endpoint *endpoint = domain->tag_slots ? domain->by_tag[tag & (domain->tag_slots - 1)] : NULL;

	if (!endpoint || endpoint->own.tag != tag || has_ended(endpoint))
		return NULL;
	take_word(endpoint, data);
	return endpoint;
}

/* Returns the endpoint that got a message, if any did. */
static struct endpoint *take_completion(struct domain *domain, const struct fi_cq_data_entry *entry)
{
	bool has_data = entry->flags & FI_REMOTE_CQ_DATA;

	if (has_data && entry->flags & FI_REMOTE_WRITE && !domain->writes_use_receives)
		return take_tagged(domain, entry->data);
	return entry->op_context && (has_data || entry->flags & FI_RECV) ? take_receive(entry) : NULL;
}

/* On a connection only receives have a context. A send that fails ends it, and the receives or an event say so. */
static void take_error(struct queue *queue)
{
	struct fi_cq_err_entry entry = { 0 };

	if (fi_cq_readerr(queue->cq, &entry, 0) <= 0)
		return;
	if (queue->sole && take_sole(queue->sole, entry.op_context, 0, abs(entry.err) ?: FI_EIO))
		set_refused(queue->sole, !has_ended(queue->sole));
	if (queue->sole || !entry.op_context || entry.flags & (FI_SEND | FI_WRITE))
		return;

	struct endpoint *endpoint = ((struct receive *)entry.op_context)->endpoint;

	/* Where it matters how the connection has ended, that is left to its event. */
	if (entry.err == FI_ETRUNC || !endpoint->own.one_way)
		transfer_stop(endpoint, entry.err == FI_ETRUNC ? -EPROTO : -FI_ECONNRESET);
}

/* Returns how many entries it took. Without `answer`, what they make due waits for the next transfer_progress. */
static size_t reap(struct domain *domain, struct queue *queue, bool answer)
{
	struct fi_cq_data_entry entries[BATCH];
	struct endpoint *touched[BATCH];
	ssize_t count = domain->broken ? 0 : fi_cq_read(queue->cq, entries, BATCH);

	if (count == -FI_EAVAIL) {
		take_error(queue);
		return BATCH;
	}
	if (count < 0 && count != -FI_EAGAIN && count != -FI_EINTR)
		domain_break(domain);
	for (ssize_t i = 0; i < count; i++)
		touched[i] = queue->sole ? take_sole(queue->sole, entries[i].op_context, entries[i].len, 0)
					 : take_completion(domain, &entries[i]);
	for (ssize_t i = 0; i < count; i++) {
		if (touched[i] && answer)
			transfer_flush(touched[i]);
		else if (touched[i] && !has_ended(touched[i]))
			set_refused(touched[i], true);
	}
	return count > 0 ? count : 0;
}

/* It ends because no credit goes out meanwhile. */
void transfer_drain(struct domain *domain, struct queue *queue)
{
	while (reap(domain, queue, false))
		;
}

bool transfer_progress(struct domain *domain)
{
	enum { MOST_BATCHES = 16 };
	struct endpoint *endpoint, *next;
	size_t reaped = 0;

	for (struct queue *queue = domain->queues; queue; queue = queue->next) {
		size_t count = BATCH;

		for (int i = 0; i < MOST_BATCHES && count == BATCH; i++)
			reaped += count = reap(domain, queue, true);
	}
	if (unlikely(domain->broken))
		TAILQ_FOREACH(endpoint, &domain->endpoints, in_domain)
			transfer_stop(endpoint, -FI_ENODEV);
	for (endpoint = TAILQ_FIRST(&domain->refused); endpoint; endpoint = next) {
		next = TAILQ_NEXT(endpoint, in_refused);
		if (endpoint->wants_room)
			mark_changed(endpoint);
		transfer_flush(endpoint);
	}
	return reaped;
}
