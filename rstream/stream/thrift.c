#include "rstream/stream/thrift.h"

/* In calls. */
enum { SERVICES = 61, PAYING_LIFE = 640, LONGEST_LIFE = 4 * PAYING_LIFE };

/* A moving average for each port, or 0. An update that is lost to another thread does no harm. */
static _Atomic uint32_t lives[SERVICES];

static bool is_dear(const struct stream *stream)
{
	const struct tuple *tuple = &stream->anchor.tuple;

	if (settings.upgrade_after_named || settings.require || stream->policy.eager)
		return false;
	return (meeting_is_wanted() || !settings.transport_named) && tuple->peer_port && !tuple_is_loopback(tuple) &&
	       !IN6_ARE_ADDR_EQUAL(&tuple->peer, &tuple->local);
}

static _Atomic uint32_t *life_of_service(const struct stream *stream)
{
	const struct tuple *tuple = &stream->anchor.tuple;

	return &lives[(stream->anchor.connector ? tuple->peer_port : tuple->local_port) % SERVICES];
}

bool thrift_postpones(const struct stream *stream)
{
	if (!is_dear(stream))
		return false;

	uint64_t life = load_relaxed(life_of_service(stream));

	return life < PAYING_LIFE && stream->heat < 2 * life;
}

bool thrift_hastens(const struct stream *stream)
{
	return is_dear(stream) && load_relaxed(life_of_service(stream)) >= 2 * PAYING_LIFE;
}

void thrift_note_life(const struct stream *stream)
{
	/* One that never began a search cost nothing, and says nothing of those that do. */
	if (!is_dear(stream) || (stream->heat < settings.upgrade_after && !stream->shortcut.searched))
		return;

	uint32_t life = least(stream->heat + most(shortcut_link_calls(stream), stream->link_calls), LONGEST_LIFE);
	uint32_t average = load_relaxed(life_of_service(stream)) ?: life;

	store_relaxed(life_of_service(stream), (3 * average + life) / 4);
}
