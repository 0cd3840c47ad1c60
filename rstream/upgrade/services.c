/* This process's table of services (policy/lifetimes.h), as its streams see it. With the stream's lock. */
#include "rstream/upgrade/parts.h"

static struct {
	struct lock lock;
	struct services services;
} table = { .lock = LOCK_OF(RANK_HISTORIES) };

struct history *services_lock(const struct stream *stream)
{
	lock(&table.lock);
	return services_find(&table.services, &stream->anchor.tuple, stream->anchor.connector);
}

void services_unlock(void)
{
	unlock(&table.lock);
}

void services_forget(void)
{
	table = (typeof(table)){ .lock = LOCK_OF(RANK_HISTORIES) };
}

void services_note_new_peer(const struct stream *stream)
{
	if (!stream->pooled.identified)
		return;
	history_add_new_peer(services_lock(stream));
	services_unlock();
}

/* False for a stream whose upgrade is cheap, or that the user has asked for. */
static bool describe(const struct stream *stream, struct remote_life *life)
{
	const struct tuple *tuple = &stream->anchor.tuple;

	if (stream_is_asked_for(stream) || !tuple->peer_port || tuple_is_local(tuple))
		return false;
	*life = (struct remote_life){ stream->heat,
				      stream->link_calls,
				      tuple->local_port ^ tuple->peer_port,
				      stream->pooled.ended_before,
				      !meeting_is_wanted(),
				      stream->pooled.searched };
	return true;
}

bool services_postpone(const struct stream *stream)
{
	struct remote_life life;

	if (!describe(stream, &life))
		return false;

	bool postponed = history_postpones(services_lock(stream), &life);

	services_unlock();
	return postponed;
}

bool services_hasten(struct stream *stream)
{
	struct remote_life life;

	if (!describe(stream, &life))
		return false;

	const struct history *history = services_lock(stream);
	bool hastened = history_hastens(history, &life);

	stream->pooled.ended_before = history->ended;
	services_unlock();
	return hastened;
}

void services_note_remote_life(const struct stream *stream)
{
	struct remote_life life;

	/* One that never began a search cost nothing, and says nothing of those that do. */
	if ((stream->heat < settings.upgrade_after && !stream->pooled.searched) || !describe(stream, &life))
		return;
	history_add_remote_life(services_lock(stream), &life, clock_now());
	services_unlock();
}
