#include "rstream/stream/unread.h"

#include "rstream/stream/step.h"

static const uint64_t PATIENCE = 450 * MILLISECOND;

static bool has_unread_bytes(struct stream *stream)
{
	struct link *link = stream->session.link;

	if (!link || stream->session.epoch.urgency)
		return false;
	if (!link_has_exact_credit(link))
		return link_unread(link);
	link->ops->refresh_tx(link);
	return !link->tx_frozen && link->written != link->acked;
}

bool unread_look(struct stream *stream, uint64_t now)
{
	struct unread_watch *watch = &stream->unread;

	if (!watch->wanted)
		return false;

	const _Atomic uint64_t *word = watch->progress;
	uint64_t progress = load_relaxed(word);

	if (progress != watch->progress_seen) {
		watch->progress_seen = progress;
		watch->stuck_since = 0;
		return true;
	}
	lock(&stream->lock);
	/* An earlier link's progress may have stopped at the same offset. */
	if (watch->stuck_since < stream->timers.began)
		watch->stuck_since = now;
	if (!has_unread_bytes(stream)) {
		watch->wanted = false;
		watch->stuck_since = 0;
		stream->used_at[TX] |= 1;
	} else if (now - watch->stuck_since >= PATIENCE) {
		stream_hand_back(stream, REASON_UNREAD, URGENCY_GENTLE);
	}
	stream_unlock(stream);
	return true;
}
