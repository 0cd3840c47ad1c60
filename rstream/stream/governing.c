#include "rstream/stream/governing.h"

#include "rstream/base/clock.h"

void governing_watch(struct stream *stream, uint64_t now)
{
	stream->metering.watched_since = now;
	stream->metering.counted_heat = stream->heat;
	stream->metering.first_at = 0;
	stream->metering.comparison = comparison_begin(stream->heat + stream->link_calls, now);
	stream->metering.governed = stream->metering.charged = false;
}

/* Heat counts bytes as well as calls. */
static struct traffic kernel_traffic(uint64_t heat, uint64_t bytes)
{
	return (struct traffic){ heat - least(heat, bytes / BYTES_AS_ONE_CALL), bytes };
}

static bool is_left_to_governor(const struct stream *stream, const struct message *seek)
{
	return !stream_is_asked_for(stream) && !(seek->flags & SEEK_INSISTS);
}

static void begin_metering_link(struct stream *stream)
{
	stream->metering.link_calls = stream->link_calls;
	stream->metering.link_bytes = 0;
	stream->metering.cost = (struct write_cost){ 0 };
}

enum reason governing_admit(struct stream *stream, struct peer *peer, const struct transport *transport,
			    const struct message *seek)
{
	struct metering *metering = &stream->metering;

	metering->governed = metering->charged = transport_is_bundled(transport) && is_left_to_governor(stream, seek);
	metering->pace = (struct pace){ 0 };
	if (!metering->governed)
		return REASON_NONE;

	struct kernel_tcp_info info = anchor_info(stream->anchor.fd);
	uint64_t now = clock_now(), heat = stream->heat, bytes = info.acked + info.received;

	lock(&peer->lock);
	governor_count(&peer->governor, heat - metering->counted_heat, false, now);

	enum reason verdict = governor_admit(
		&peer->governor, kernel_traffic(heat - metering->judged_heat, bytes - metering->judged_bytes),
		info.shortest_round_trip * MICROSECOND, now - metering->watched_since, now);

	unlock(&peer->lock);
	metering->counted_heat = heat;
	if (verdict != REASON_UPGRADING) {
		metering->judged_heat = heat;
		metering->judged_bytes = bytes;
	}
	begin_metering_link(stream);
	return verdict;
}

bool governing_judges_nic(const struct stream *stream, const struct transport *transport, const struct message *seek)
{
	return transport->path == PATH_HARDWARE && is_left_to_governor(stream, seek);
}

enum reason governing_admit_to_nic(struct stream *stream, struct peer *peer, uint32_t window)
{
	struct metering *metering = &stream->metering;
	struct kernel_tcp_info info = anchor_info(stream->anchor.fd);
	uint64_t sealing_rate = trunk_keys_rate(&peer->trunks.keying);
	uint64_t now = clock_now(), heat = stream->heat, bytes = info.acked + info.received;
	struct traffic traffic = kernel_traffic(heat - metering->judged_heat, bytes - metering->judged_bytes);

	if (!metering->first_at) {
		metering->first_bytes = bytes;
		metering->first_at = now;
	}
	metering->pace = (struct pace){ .ceiling = governor_ceiling(sealing_rate, window,
								    info.shortest_round_trip * MICROSECOND) };
	lock(&peer->lock);

	struct sample watched = { bytes - metering->first_bytes, now - metering->first_at };
	enum reason verdict = governor_admit_to_nic(&peer->governor, &metering->pace, traffic, watched, now);

	unlock(&peer->lock);
	if (verdict != REASON_UPGRADING) {
		metering->judged_heat = heat;
		metering->judged_bytes = bytes;
	}
	metering->governed = true;
	begin_metering_link(stream);
	return verdict;
}

void governing_follow(struct stream *stream, const struct message *offer)
{
	stream->metering.governed = false;
	stream->metering.charged = offer->flags & OFFER_GOVERNED && !stream_is_asked_for(stream);
	stream->metering.cost = (struct write_cost){ 0 };
}

static enum reason review_traffic(struct stream *stream, struct governor *governor, uint64_t now)
{
	uint64_t bytes = stream->session.link->written + stream->session.link->consumed;
	struct traffic traffic = { stream->link_calls - stream->metering.link_calls,
				   bytes - stream->metering.link_bytes };

	stream->metering.link_calls = stream->link_calls;
	stream->metering.link_bytes = bytes;
	if (stream->metering.pace.ceiling)
		return governor_review_on_nic(governor, &stream->metering.pace, traffic, now);
	governor_count(governor, traffic.calls, true, now);
	return governor_review(governor, traffic);
}

static enum reason review_cost(struct stream *stream, struct peer *peer, uint64_t now)
{
	struct metering *metering = &stream->metering;

	if (comparison_is_lost(&metering->comparison, stream->heat + stream->link_calls, metering->cost, peer->streams,
			       now))
		return REASON_UNBATCHED;
	return governor_charge(&peer->governor, metering->cost, now);
}

void governing_review(struct stream *stream)
{
	struct peer *peer = stream->attachment.peer;

	if (!(stream->metering.charged || stream->metering.governed) || !stream->session.link || !peer)
		return;

	uint64_t now = clock_now();

	lock(&peer->lock);

	enum reason verdict = stream->metering.charged ? review_cost(stream, peer, now) : REASON_NONE;

	if (stream->metering.governed)
		verdict = review_traffic(stream, &peer->governor, now) ?: verdict;
	unlock(&peer->lock);
	stream->metering.cost = (struct write_cost){ 0 };
	if (!verdict || stream->session.epoch.urgency)
		return;
	session_record_leave(&stream->session, verdict);
	stream_post(stream);
}

void governing_conclude(struct stream *stream, enum reason reason)
{
	struct peer *peer = stream->attachment.peer;

	governing_review(stream);
	if (reason != REASON_UNBATCHED || !peer)
		return;
	lock(&peer->lock);
	governor_ban(&peer->governor, clock_now());
	unlock(&peer->lock);
}
