#include "rstream/stream/governing.h"

#include "rstream/base/clock.h"
#include "rstream/peer/local.h"

void governing_watch(struct stream *stream, uint64_t now)
{
	stream->metering.watched_since = now;
	stream->metering.counted_heat = stream->heat;
	stream->metering.governed = stream->metering.charged = false;
}

/* Since the last verdict. Heat counts bytes as well as calls. */
static struct traffic kernel_traffic(const struct stream *stream, uint64_t all_bytes)
{
	uint64_t bytes = all_bytes - stream->metering.judged_bytes, heat = stream->heat - stream->metering.judged_heat;

	return (struct traffic){ heat - least(heat, bytes / BYTES_AS_ONE_CALL), bytes };
}

enum reason governing_admit(struct stream *stream, struct peer *peer, const struct transport *transport,
			    const struct message *seek)
{
	struct metering *metering = &stream->metering;

	metering->governed =
		transport_is_bundled(transport) && !stream_is_asked_for(stream) && !(seek->flags & SEEK_INSISTS);
	metering->charged = metering->governed;
	if (!metering->governed)
		return REASON_NONE;

	struct kernel_tcp_info info = anchor_info(stream->anchor.fd);
	uint64_t now = clock_now(), heat = stream->heat, bytes = info.acked + info.received;

	lock(&peer->lock);
	governor_count(&peer->governor, heat - metering->counted_heat, false, now);

	enum reason verdict =
		governor_admit(&peer->governor, kernel_traffic(stream, bytes), info.shortest_round_trip * MICROSECOND,
			       now - metering->watched_since, now);

	unlock(&peer->lock);
	metering->counted_heat = heat;
	if (verdict != REASON_UPGRADING) {
		metering->judged_heat = heat;
		metering->judged_bytes = bytes;
	}
	metering->link_calls = stream->link_calls;
	metering->link_bytes = 0;
	metering->cost = (struct write_cost){ 0 };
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
	governor_count(governor, traffic.calls, true, now);
	return governor_review(governor, traffic);
}

void governing_review(struct stream *stream)
{
	struct peer *peer = stream->attachment.peer;

	if (!stream->metering.charged || !stream->session.link || !peer)
		return;

	uint64_t now = clock_now();

	lock(&peer->lock);

	enum reason verdict = governor_charge(&peer->governor, stream->metering.cost, now);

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

/* A program that has set a size of its own keeps it. */
uint32_t governing_largest_window(const struct stream *stream, uint32_t usual)
{
	return usual == LINK_WINDOW && !stream->options.largest_window ? local_largest_window() : usual;
}

uint32_t governing_window(const struct stream *stream, uint32_t usual, const struct message *seek)
{
	uint64_t theirs = UINT64_C(1) << least(seek->trunk_shift, 32);

	return governor_window(anchor_info(stream->anchor.fd).shortest_round_trip * MICROSECOND, usual,
			       least(governing_largest_window(stream, usual), theirs));
}

bool governing_takes_window(const struct stream *stream, const struct message *offer)
{
	return offer->trunk_shift && offer->number > LINK_WINDOW && !(offer->number & (offer->number - 1)) &&
	       offer->number <= governing_largest_window(stream, LINK_WINDOW);
}
