#include "rstream/stream/overflow.h"

#include "rstream/base/clock.h"
#include "rstream/base/newer_linux.h"
#include "rstream/stream/ready.h"

static const uint64_t LONGEST_WRITE = 20 * MILLISECOND, PAUSE = 250 * MILLISECOND;

static uint64_t total_sent(const struct stream *stream)
{
	return stream->bytes.link[TX] + stream->session.link->written;
}

static void begin_burst(struct stream *stream)
{
	enum { SEND_BUFFER_LOCKED = 1 };
	struct overflow *overflow = &stream->overflow;
	const struct link *link = stream->session.link;

	overflow->delivered = total_sent(stream) - (link->written - link->acked);
	overflow->capacity = anchor_option(stream->anchor.fd, SOL_SOCKET, SO_SNDBUF, 0);
	overflow->chosen |= anchor_option(stream->anchor.fd, SOL_SOCKET, SO_BUF_LOCK, 0) & SEND_BUFFER_LOCKED;
	overflow->cut = false;
}

/* A large write, with nothing unread ahead of it, after the peer has answered. */
static bool is_new_message(const struct stream *stream, struct overflow_write write)
{
	const struct link *link = stream->session.link;
	/* Credit on a fabric is lazy, but an answer brings it up to date. */
	bool alone = link->written - link->acked <= write.done;

	return alone && stream->overflow.received != stream->bytes.link[RX] + link->consumed;
}

static bool would_fit(const struct stream *stream, struct overflow_write write)
{
	const struct overflow *overflow = &stream->overflow;
	/* A small write goes whole or not at all, and only a program that has chosen its buffer can expect which. */
	bool counted_on =
		overflow->chosen || (!write.awaits_room && write.done + write.left > stream->session.link->window / 4);

	return counted_on && !overflow->cut && overflow->capacity > stream->session.link->window &&
	       total_sent(stream) + write.left <= overflow->delivered + overflow->capacity;
}

bool overflow_make_room(struct stream *stream, struct overflow_write write)
{
	struct overflow *overflow = &stream->overflow;
	uint64_t now = clock_now();

	if (now > overflow->last_at + PAUSE || is_new_message(stream, write))
		begin_burst(stream);
	overflow->last_at = now;
	overflow->received = stream->bytes.link[RX] + stream->session.link->consumed;
	if (!would_fit(stream, write)) {
		overflow->cut = true;
		return false;
	}
	*write.deadline = *write.deadline ?: now + LONGEST_WRITE;
	ready_await(stream, TX, *write.deadline);
	if (!stream_is_steady(stream, TX))
		return true;
	stream->session.link->ops->refresh_tx(stream->session.link);
	if (link_room(stream->session.link) < stream->session.link->window / 4)
		stream_hand_back(stream, stream->session.link->failure ?: REASON_SLOW_READER, URGENCY_GENTLE);
	return true;
}
