/* What poll and FIONREAD say where the epoch has a word in it. */
#include "rstream/session/io.h"

uint64_t session_unread(const struct session *session, enum route rx)
{
	if (rx == ROUTE_LINK)
		return link_unread(session->link);
	if (rx == ROUTE_KERNEL || session->epoch.rx == RX_DONE)
		return anchor_unread(session->anchor->fd);

	struct read_plan plan = session_plan(session);
	uint64_t queued = anchor_unread(session->anchor->fd), unread = link_unread(session->link);

	if (plan.source == READ_NOTHING)
		return 0;
	if (plan.source == READ_ANCHOR && queued < plan.limit)
		return queued;
	if (session->epoch.rx == RX_SALVAGING)
		return queued + unread;
	return plan.source == READ_ANCHOR ? plan.limit + unread : unread;
}

static unsigned careful_rx_events(const struct session *session, unsigned anchor)
{
	const struct epoch *epoch = &session->epoch;

	if (epoch_is_broken(epoch))
		return READABLE | WRITABLE | ENDED;
	if (epoch->rx == RX_DONE)
		return READABLE | ENDED; /* only a saved error keeps it from the kernel */

	struct read_plan plan = session_plan(session);
	unsigned ready = 0;

	if (epoch_knows_end(epoch))
		ready = epoch->error ? ENDED : anchor & ENDED;
	if (epoch_is_shut(epoch, RX))
		ready |= POLLRDHUP | (epoch->tx == TX_REPLAYED && epoch_is_shut(epoch, TX) ? POLLHUP : 0);
	if (ready || plan.source == READ_LINK ||
	    (plan.source == READ_ANCHOR && anchor & POLLIN && session_unread(session, ROUTE_CAREFUL)))
		ready |= READABLE;
	return ready;
}

bool session_is_about_to_freeze(const struct session *session, enum route tx)
{
	return tx == ROUTE_CAREFUL && session->epoch.tx == TX_ON_LINK && link_is_writable(session->link);
}

unsigned session_events(const struct session *session, enum route rx, enum route tx, unsigned anchor)
{
	const struct epoch *epoch = &session->epoch;
	unsigned ready = 0;

	if (rx == ROUTE_KERNEL)
		ready |= anchor & (READABLE | POLLPRI | ENDED);
	else if (rx == ROUTE_CAREFUL)
		ready |= careful_rx_events(session, anchor);
	if (tx == ROUTE_KERNEL)
		ready |= anchor & WRITABLE;
	else if (tx == ROUTE_CAREFUL &&
		 (epoch->error || epoch_is_shut(epoch, TX) || session_is_about_to_freeze(session, tx)))
		ready |= WRITABLE;
	return ready;
}
