#include "rstream/stream/pooled.h"

#include "rstream/link/transport.h"

uint32_t pooled_ports(const struct stream *stream)
{
	const struct tuple *tuple = &stream->anchor.tuple;

	return stream->anchor.connector ? request_ports(tuple->local_port, tuple->peer_port)
					: request_ports(tuple->peer_port, tuple->local_port);
}

static void decline(struct peer *peer, uint64_t lender, enum reason reason)
{
	if (lender)
		peer_send(peer,
			  &(struct message){ .type = MESSAGE_DECLINE, .reason = reason, .to = lender, .bytes = { 0 } });
}

struct pooled_link *pooled_take_answer(struct stream *stream, unsigned index, uint64_t *lender)
{
	uint32_t number;
	struct peer *peer = requests_clear(index, pooled_ports(stream), &number);
	struct pooled_link *pooled = peer ? pooled_links_borrow(peer, number, lender) : NULL;

	stream->pooled.requested &= ~(UINT64_C(1) << index);
	if (peer && !pooled) {
		decline(peer, *lender, REASON_MEMORY);
		peer_release(peer);
	}
	return pooled;
}

void pooled_refuse(struct pooled_link *pooled, uint64_t lender, enum reason reason)
{
	struct peer *peer = pooled->peer;

	transport_close(&pooled->shm.link);
	decline(peer, lender, reason);
	peer_release(peer);
}

void pooled_withdraw_proof(struct stream *stream)
{
	bool has_answered = stream_is_engaged(stream) && stream->attachment.header && !stream->attachment.peer_handle;

	if (stream->closed || (stream->phase != PHASE_SEEKING && !stream->pooled.requested && !has_answered))
		proof_withdraw(&stream->search.discovery.shown, stream->anchor.fd);
}

void pooled_withdraw(struct stream *stream, enum reason reason)
{
	while (stream->pooled.requested) {
		uint64_t lender;
		struct pooled_link *pooled =
			pooled_take_answer(stream, __builtin_ctzll(stream->pooled.requested), &lender);

		if (pooled)
			pooled_refuse(pooled, lender, reason);
	}
	pooled_withdraw_proof(stream);
}

void pooled_renew(struct stream *stream)
{
	if (!stream->pooled.identified)
		return;
	store_relaxed(&stream->pooled.look_at, stream->heat + FIRST_COUNT);
	store_relaxed(&stream->pooled.last_look, stream->heat + LOOKING_CALLS);
}

void pooled_leave_link(struct stream *stream)
{
	/* No message is of use any more. */
	if (stream->attachment.header)
		stream->attachment.header->deferred[stream->anchor.connector] = true;
	stream->attachment.header = NULL;
	pooled_withdraw_proof(stream);
}

void pooled_find_handle(struct stream *stream)
{
	struct attachment *attachment = &stream->attachment;

	if (!attachment->header || attachment->peer_handle)
		return;
	attachment->peer_handle = attachment->header->handles[1];
	pooled_withdraw_proof(stream);
}

/* Whether this end can do without an answer, and has left nothing in the anchor for the peer to sort out. */
static bool is_routine(const struct epoch *epoch)
{
	if (!(epoch->mine.flags & ~(NOTICE_READY | NOTICE_STARTED)))
		return true;
	if (epoch->tx != TX_REPLAYED || epoch->rx != RX_DONE || epoch->mine.from != epoch->mine.to ||
	    epoch_is_broken(epoch))
		return false;
	/* A peer that has asked to stop, and waits for our answer, has had itself watched. */
	return epoch->closing == CLOSING_ORDERLY || epoch->theirs.flags & NOTICE_STOP;
}

/* The notice is stored before `deferred` is loaded; the peer clears that before it looks at the notice. */
bool pooled_tell(struct stream *stream)
{
	struct attachment *attachment = &stream->attachment;

	pooled_find_handle(stream);
	if (!attachment->header || !attachment->peer_handle || !is_routine(&stream->session.epoch) ||
	    !attachment->header->deferred[!stream->anchor.connector])
		return false;
	shm_call_readers(stream->session.link);
	stream_ring_peer(stream);
	return true;
}

void pooled_note_watched(struct stream *stream)
{
	if (stream->attachment.header)
		stream->attachment.header->deferred[stream->anchor.connector] = false;
}
