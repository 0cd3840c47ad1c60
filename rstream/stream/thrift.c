#include "rstream/stream/thrift.h"

/* In calls. */
enum { PAYING_LIFE = 640, PAYING_LIFE_IN_COMPANY = 320, LONGEST_LIFE = 4 * PAYING_LIFE };
enum { SERVICES = 61, COMPANY = 12, LARGEST_COMPANY = 4 * COMPANY, MOST_MISSES = 64, RETRY_ONE_IN = 31 };

/* By port. An update that is lost to another thread does no harm. */
static struct service_record {
	_Atomic uint32_t life, company; /* moving averages, or 0; the company is how many others end during a life */
	_Atomic uint32_t ended;
	_Atomic uint32_t misses; /* early searches in a row that led to no link */
} services[SERVICES];

static bool is_dear(const struct stream *stream)
{
	const struct tuple *tuple = &stream->anchor.tuple;

	if (settings.upgrade_after_named || settings.require || stream->policy.eager)
		return false;
	return (meeting_is_wanted() || !settings.transport_named) && tuple->peer_port && !tuple_is_loopback(tuple) &&
	       !IN6_ARE_ADDR_EQUAL(&tuple->peer, &tuple->local);
}

static struct service_record *service_of(const struct stream *stream)
{
	const struct tuple *tuple = &stream->anchor.tuple;

	return &services[(stream->anchor.connector ? tuple->peer_port : tuple->local_port) % SERVICES];
}

/* The peer may see less company, as each of many clients does. Both ends then draw the same few streams to try. */
static bool pays_in_company(const struct stream *stream)
{
	const struct service_record *service = service_of(stream);
	const struct tuple *tuple = &stream->anchor.tuple;

	return !meeting_is_wanted() && load_relaxed(&service->life) >= PAYING_LIFE_IN_COMPANY &&
	       load_relaxed(&service->company) >= COMPANY &&
	       (load_relaxed(&service->misses) < MOST_MISSES ||
		(tuple->local_port ^ tuple->peer_port) % RETRY_ONE_IN == 0);
}

static void average_in(_Atomic uint32_t *average, uint32_t value)
{
	store_relaxed(average, (3 * (load_relaxed(average) ?: value) + value + 2) / 4);
}

bool thrift_postpones(const struct stream *stream)
{
	if (!is_dear(stream))
		return false;

	uint64_t life = load_relaxed(&service_of(stream)->life);

	return life < PAYING_LIFE && stream->heat < 2 * life && !pays_in_company(stream);
}

bool thrift_hastens(struct stream *stream)
{
	if (!is_dear(stream))
		return false;

	struct service_record *service = service_of(stream);

	stream->shortcut.ended_before = load_relaxed(&service->ended);
	return load_relaxed(&service->life) >= 2 * PAYING_LIFE || pays_in_company(stream);
}

void thrift_note_life(const struct stream *stream)
{
	/* One that never began a search cost nothing, and says nothing of those that do. */
	if (!is_dear(stream) || (stream->heat < settings.upgrade_after && !stream->shortcut.searched))
		return;

	struct service_record *service = service_of(stream);
	uint64_t link_calls = stream->link_calls;
	uint32_t ended = service->ended++;

	average_in(&service->life, least(stream->heat + link_calls, LONGEST_LIFE));
	average_in(&service->company, least(ended - stream->shortcut.ended_before, LARGEST_COMPANY));
	if (stream->shortcut.searched)
		store_relaxed(&service->misses,
			      link_calls ? 0 : least(load_relaxed(&service->misses) + 1, MOST_MISSES));
}
