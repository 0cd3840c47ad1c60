#include "rstream/session/refill.h"

#include "rstream/base/secret.h"
#include "util/payload_copy.h"

struct remains {
	uint8_t *bytes;
	size_t length, size;
};

static void copy_from_anchor(int fd, struct remains *remains, uint64_t limit)
{
	size_t length = least(least(limit, remains->size - remains->length), anchor_unread(fd));
	long taken = length ? anchor_receive(fd, remains->bytes + remains->length, length, 0) : 0;

	remains->length += taken > 0 ? taken : 0;
}

static void copy_from_link(struct link *link, struct remains *remains)
{
	for (size_t length; (length = link_unread(link)); link->consumed += length) {
		const uint8_t *span = link_rx_span(link, link->consumed, &length);

		payload_copy(remains->bytes + remains->length, span, length);
		remains->length += length;
	}
}

static bool reserve(int fd, const struct link *link, struct remains *remains)
{
	remains->size = anchor_unread(fd) + link_unread(link) + 1;
	remains->bytes = secret_pages_get(remains->size);
	return remains->bytes;
}

/* All that is certain, in its order. False when bytes are missing. */
static bool gather(struct session *session, struct remains *remains)
{
	const struct epoch *epoch = &session->epoch;
	struct read_plan plan = session_plan(session);
	bool before_start = plan.source == READ_ANCHOR && plan.limit != UINT64_MAX;

	if (!reserve(session->anchor->fd, session->link, remains))
		return false;
	if (plan.source == READ_ANCHOR)
		copy_from_anchor(session->anchor->fd, remains,
				 least(plan.limit, remains->size - 1 - link_unread(session->link)));
	if (before_start && remains->length < plan.limit)
		return false;
	if (before_start || plan.source == READ_LINK)
		copy_from_link(session->link, remains);
	if (epoch->rx >= RX_SALVAGING && !epoch_is_broken(epoch))
		copy_from_anchor(session->anchor->fd, remains, UINT64_MAX);
	return true;
}

static void refill_fenced(const struct fenced_anchor *anchor, struct link *link)
{
	struct remains remains = { 0 };
	uint64_t received;

	if (reserve(anchor->fd, link, &remains)) {
		copy_from_anchor(anchor->fd, &remains, remains.size - 1 - link_unread(link));
		if (anchor_count_received(anchor->fd, &received) && received == anchor->start)
			copy_from_link(link, &remains);
	}
	anchor_refill(anchor->fd, remains.bytes, remains.length, false, anchor->minimum_hops);
	pages_put(remains.bytes, remains.size);
}

struct fenced_anchor refill_describe(const struct session *session)
{
	return (struct fenced_anchor){ session->anchor->fd,
				       { session->minimum_hops[0], session->minimum_hops[1] },
				       session->epoch.theirs.start,
				       -1,
				       !session->anchor->connector };
}

bool refill_anchor(struct session *session)
{
	const struct epoch *epoch = &session->epoch;
	struct fenced_anchor anchor = refill_describe(session);
	unsigned events = anchor_poll(anchor.fd);
	bool whole = !epoch_is_broken(epoch) && !epoch->error && !(events & POLLERR);

	/* A killed process's FIN may be a moment behind the end of its channel. A relative of it may never send one. */
	if (whole && !(events & POLLRDHUP) && !epoch->patience)
		return false;
	session->anchor->refilled = true;
	if (epoch->done.fence) {
		refill_fenced(&anchor, session->link);
	} else {
		struct remains remains = { 0 };
		bool clean = gather(session, &remains) && whole && events & POLLRDHUP;

		anchor_refill(anchor.fd, remains.bytes, remains.length, clean, NULL);
		pages_put(remains.bytes, remains.size);
	}
	if (epoch->done.shutdowns & 1 << TX)
		anchor_shut_down(anchor.fd, SHUT_WR);
	return true;
}

static bool replay_for_writer(const struct fenced_anchor *anchor, struct link *link)
{
	int fd = anchor->writers_socket;
	uint64_t written;

	/* An heir of the writer may have written since. */
	if (fd < 0 || !anchor_count_written(fd, anchor->writer_connected, &written, &(uint64_t){ 0 }) ||
	    written != anchor->start)
		return false;
	for (size_t length; (length = link_unread(link)); link->consumed += length) {
		const uint8_t *span = link_rx_span(link, link->consumed, &length);

		if (anchor_replay(fd, span, length, false) != (long)length) {
			anchor_abort(anchor->fd, false);
			break;
		}
	}
	anchor_unfence(anchor->fd, anchor->minimum_hops);
	return true;
}

void refill_salvage(const struct fenced_anchor *anchor, struct link *link)
{
	uint64_t consumed = link->ops->freeze_rx(link);

	if (consumed < link->consumed || consumed > link->received || !link_claim(link, RX)) {
		anchor_abort(anchor->fd, false);
		return;
	}
	link->consumed = consumed;
	if (!replay_for_writer(anchor, link))
		refill_fenced(anchor, link);
}
