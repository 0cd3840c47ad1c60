#include "rstream/stream/handback.h"

static bool said(const struct handback *state, uint32_t flags)
{
	return state->mine.flags & flags;
}

static bool heard(const struct handback *state, uint32_t flags)
{
	return state->theirs.flags & flags;
}

static bool is_past_start(const struct handback *state)
{
	return heard(state, NOTICE_STARTED) && state->anchor_read >= state->theirs.start;
}

/*
 * The link offset at which the anchor stands. A read may overtake the news of a whole epoch and take replayed bytes
 * unawares; nothing was consumed from the link then, so `from` is 0 even before it is stated.
 */
static uint64_t anchor_position(const struct handback *state)
{
	return is_past_start(state) ? state->from + (state->anchor_read - state->theirs.start) : 0;
}

bool handback_bound(struct handback *state, uint64_t from, uint64_t to, const struct link *link)
{
	if (state->bounded)
		return from == state->from && to == state->to;
	if (from > link->consumed || to < link->received || to - from > link->window)
		return false;
	if (to && !heard(state, NOTICE_STARTED))
		return false;
	state->from = from;
	state->to = to;
	state->bounded = true;
	return true;
}

static bool is_consistent(const struct handback *state, const struct notice *notice, const struct link *link)
{
	const struct notice *old = &state->theirs;

	if (notice->flags & ~NOTICE_ALL || old->flags & ~notice->flags)
		return false;
	if (notice->flags & NOTICE_STARTED && !said(state, NOTICE_READY))
		return false;
	if (heard(state, NOTICE_STARTED) && notice->start != old->start)
		return false;
	if (notice->flags & NOTICE_STOP && notice->consumed > link->written)
		return false;
	return !(notice->flags & NOTICE_REPLAYED) || notice->flags & NOTICE_REPLAYING;
}

bool handback_hear(struct handback *state, const struct notice *notice, const struct link *link)
{
	struct handback next = *state;

	if (!is_consistent(state, notice, link))
		return false;
	next.theirs = *notice;
	if (notice->flags & NOTICE_REPLAYING && !handback_bound(&next, notice->from, notice->to, link))
		return false;
	*state = next;
	return true;
}

void handback_orphan(struct handback *state, bool salvaged)
{
	if (handback_fate_known(state))
		return;
	state->salvaging = salvaged;
	state->lost |= !salvaged;
}

bool handback_fate_known(const struct handback *state)
{
	return !said(state, NOTICE_READY) || heard(state, NOTICE_REPLAYED) || state->salvaging ||
	       (state->bounded && state->from == state->to);
}

uint64_t handback_overlap(const struct handback *state, const struct link *link)
{
	uint64_t position = anchor_position(state);

	return state->bounded && !state->salvaging && link->consumed > position ? link->consumed - position : 0;
}

struct read_plan handback_plan(const struct handback *state, const struct link *link)
{
	uint64_t position = anchor_position(state), overlap = handback_overlap(state, link);

	if (!heard(state, NOTICE_STARTED))
		return (struct read_plan){ READ_ANCHOR, UINT64_MAX };
	if (!is_past_start(state))
		return (struct read_plan){ READ_ANCHOR, state->theirs.start - state->anchor_read };
	if (link_unread(link) && position <= link->consumed)
		return (struct read_plan){ READ_LINK, link_unread(link) };
	if (overlap)
		return (struct read_plan){ READ_DISCARD, overlap };
	if (state->bounded || state->salvaging || position > link->consumed)
		return (struct read_plan){ READ_ANCHOR, UINT64_MAX };
	return (struct read_plan){ READ_NOTHING, 0 };
}

bool handback_anchor_suffices(const struct handback *state, const struct link *link)
{
	if (state->lost || !handback_fate_known(state))
		return false;
	return state->salvaging ? !link_unread(link) : !handback_overlap(state, link);
}

bool handback_may_start(const struct handback *state)
{
	return heard(state, NOTICE_READY) && !heard(state, NOTICE_STOP) &&
	       !said(state, NOTICE_STARTED | NOTICE_REPLAYING | NOTICE_GONE);
}

bool handback_may_publish(const struct handback *state)
{
	return said(state, NOTICE_STARTED) && !said(state, NOTICE_REPLAYING | NOTICE_GONE) && !state->lost &&
	       (!said(state, NOTICE_HOLDING) || heard(state, NOTICE_ARRIVED));
}

bool handback_owes_arrival(const struct handback *state)
{
	return heard(state, NOTICE_HOLDING) && !said(state, NOTICE_ARRIVED) && is_past_start(state);
}

uint64_t handback_replay_from(const struct handback *state, const struct link *link)
{
	return heard(state, NOTICE_STOP) ? most(link->acked, state->theirs.consumed) : link->acked;
}
