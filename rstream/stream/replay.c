#include "rstream/stream/replay.h"

#include <errno.h>

#include "rstream/base/clock.h"
#include "rstream/base/sys.h"
#include "rstream/stream/anchor.h"
#include "rstream/stream/epoch.h"

static const uint64_t BACKLOG_PATIENCE = 2 * SECOND;

static void freeze_tx(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;
	struct notice *mine = &epoch->state.mine;
	struct link *link = stream->link;
	bool on_shm = stream_is_on_shm(stream);

	if (on_shm)
		shm_freeze_tx(&stream->shm);
	else
		link->ops->refresh_tx(link);
	mine->from = on_shm ? link->acked : handback_replay_from(&epoch->state, link);
	mine->to = link->written;

	bool residue = mine->from != mine->to;

	/* A dead reader on a fabric may have consumed any part of the residue, for an heir that reads on. */
	if (residue && !on_shm && epoch->orphaned && !epoch_heard(stream, NOTICE_STOP))
		epoch->state.lost = true;
	if (residue)
		epoch_mark_hazard(stream);
	if (link->state == LINK_CORRUPT)
		epoch_distrust(stream);
	/* The descriptor may have been closed past our sight, and be another file by now. */
	if (epoch->state.lost || (residue && anchor_inode(stream->fd) != stream->search.inode)) {
		mine->flags |= NOTICE_GONE;
		return;
	}
	mine->flags |= NOTICE_REPLAYING;
	epoch->replayed = !on_shm || shm_claim_replay(&stream->shm) ? mine->from : mine->to;
}

/* A killed reader's kernel sent a FIN, where with these bytes unread it would have sent a reset. */
static void notice_unread_at_death(struct stream *stream)
{
	if (stream->epoch.reason == REASON_PEER_DIED && anchor_poll(stream->fd) & POLLERR)
		stream->error = ECONNRESET;
}

static void replay(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;
	struct notice *mine = &epoch->state.mine;
	struct link *link = stream->link;

	for (size_t length; (length = mine->to + epoch->unpublished - epoch->replayed);) {
		const uint8_t *bytes = link_span(link, link->tx_ring, epoch->replayed - link->tx_origin, &length);
		long sent = anchor_replay(stream->fd, bytes, length);
		bool retrying = epoch->replay_refused;

		/* The anchor lives on after these, so giving up would leave a hole ahead of the next write. */
		epoch->replay_refused = sent == -ENOBUFS || sent == -ENOMEM;
		if (epoch->replay_refused && !retrying)
			stream_post(stream);
		if (sent == -EAGAIN || epoch->replay_refused)
			return;
		if (sent < 0) {
			epoch_save_error(stream, sent);
			mine->flags |= NOTICE_GONE;
			return;
		}
		epoch->replayed += sent;
	}
	mine->flags |= NOTICE_REPLAYED;
	if (mine->from != mine->to)
		notice_unread_at_death(stream);
}

void replay_send(struct stream *stream)
{
	if (!stream->epoch.tx_leaving || epoch_is_tx_done(stream))
		return;
	if (!epoch_said(stream, NOTICE_REPLAYING))
		freeze_tx(stream);
	if (!epoch_is_tx_done(stream))
		replay(stream);
}

static void discard_overlap(struct stream *stream)
{
	struct handback *state = &stream->epoch.state;

	/* Until the writer has claimed its replay, what the anchor brings may be from the heir of a dead one. */
	if (!epoch_heard(stream, NOTICE_REPLAYING) || stream->epoch.aborted)
		return;
	for (uint64_t overlap; (overlap = handback_overlap(state, stream->link));) {
		long taken = sys(recvfrom, stream->fd, NULL, overlap, MSG_TRUNC | MSG_DONTWAIT, NULL, NULL);

		if (taken == -EAGAIN)
			return;
		/* An anchor that has ended repeats nothing more. */
		epoch_save_error(stream, taken);
		state->anchor_read += taken > 0 ? (uint64_t)taken : overlap;
	}
}

static bool residue_has_landed(const struct stream *stream)
{
	const struct handback *state = &stream->epoch.state;

	return state->anchor_read + anchor_unread(stream->fd) >= state->theirs.start + (state->to - state->from);
}

/* A writer whose replay waits for us to read cannot finish while we wait for it. */
static bool waits_on_backlog(const struct stream *stream)
{
	const struct epoch *epoch = &stream->epoch;

	return epoch->urgency >= URGENCY_QUIET && !epoch->state.lost && epoch_heard(stream, NOTICE_REPLAYING) &&
	       !handback_overlap(&epoch->state, stream->link) && clock_now() - epoch->leaving_since > BACKLOG_PATIENCE;
}

void replay_receive(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;
	struct handback *state = &epoch->state;

	if (epoch->urgency && !epoch_said(stream, NOTICE_STOP)) {
		state->mine.flags |= NOTICE_STOP;
		state->mine.consumed = stream->link->consumed;
	}
	if (epoch->rx_done || (!epoch->urgency && !state->bounded))
		return;
	discard_overlap(stream);
	if (handback_anchor_suffices(state, stream->link))
		epoch->rx_done =
			!link_unread(stream->link) || epoch->urgency >= URGENCY_QUIET || residue_has_landed(stream);
	else
		epoch->rx_done = waits_on_backlog(stream);
}
