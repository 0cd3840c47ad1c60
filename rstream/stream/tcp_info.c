/* What the kernel's counters would say if it carried the link's bytes too. */
#include <string.h>

#include "rstream/base/clock.h"
#include "rstream/stream/usage.h"

/* TCP does not count what the peer's receive buffer holds, for which half of the window stands. */
uint64_t tcp_info_queued(struct stream *stream)
{
	const struct epoch *epoch = &stream->session.epoch;
	struct link *link = stream->session.link;

	if (!link || epoch_is_tx_done(epoch))
		return 0;
	if (epoch->tx >= TX_FROZEN)
		return epoch->replay_end - epoch->replayed;
	link->ops->refresh_tx(link);
	return most(link->written - link->acked, link->window / 2) - link->window / 2;
}

/* Bytes that only the link has carried to the peer. */
static uint64_t sent_on_link(struct stream *stream)
{
	const struct epoch *epoch = &stream->session.epoch;
	uint64_t past = stream->bytes.link[TX];

	if (!stream->session.link)
		return past;
	if (epoch->tx < TX_FROZEN)
		return past + stream->session.link->written - tcp_info_queued(stream);
	return past + epoch_sent_apart(epoch);
}

/* Bytes that only the link has brought. A replay may reach the anchor ahead of its notice, or behind it. */
static uint64_t received_on_link(const struct stream *stream, uint64_t on_anchor)
{
	const struct epoch *epoch = &stream->session.epoch;
	uint64_t past = stream->bytes.link[RX];

	if (!stream->session.link)
		return past;

	struct link_view view = link_view(stream->session.link);
	uint64_t replayed = most(on_anchor, epoch->theirs.start) - epoch->theirs.start;
	int64_t ahead = (int64_t)(view.received - replayed);
	int64_t apart =
		epoch->incoming.known && epoch->rx != RX_SALVAGING ? (int64_t)epoch_received_apart(epoch, &view) : 0;

	return past + (ahead > apart ? ahead : apart);
}

static uint32_t idle_time(uint32_t on_anchor, uint64_t used_at)
{
	return used_at <= 1 ? on_anchor : least(on_anchor, (clock_now() - (used_at & ~UINT64_C(1))) / MILLISECOND);
}

void tcp_info_add_link(struct stream *stream, void *answer, size_t length)
{
	struct kernel_tcp_info info = { 0 };

	length = least(length, sizeof info);
	memcpy(&info, answer, length);
	if (stream->session.link) {
		uint64_t known = stream->session.link->received;

		stream->session.link->ops->refresh_rx(stream->session.link);
		if (stream->session.link->received != known)
			usage_note_use(stream, RX);
	}
	info.acked = stream->bytes.shown[TX] = most(info.acked + sent_on_link(stream), stream->bytes.shown[TX]);
	info.received = stream->bytes.shown[RX] =
		most(info.received + received_on_link(stream, info.received), stream->bytes.shown[RX]);
	info.sent += sent_on_link(stream);
	info.not_sent += tcp_info_queued(stream);
	info.last_data_sent = idle_time(info.last_data_sent, stream->used_at[TX]);
	info.last_data_received = idle_time(info.last_data_received, stream->used_at[RX]);
	info.last_ack_received = idle_time(info.last_ack_received, most(stream->used_at[RX], stream->used_at[TX]));
	/* The answer to one of the lease's probes is no traffic of the program's. */
	if (stream->lease.probed_at)
		info.last_ack_received =
			most(info.last_ack_received, least(info.last_data_sent, info.last_data_received));
	memcpy(answer, &info, length);
}
