#include "rstream/socket/epoll/order.h"

#include "rstream/link/ticks.h"
#include "rstream/socket/epoll/set.h"

void order_note_news(struct watch *watch)
{
	struct link *link = watch->sock->stream.session.link;
	struct watch_times *times = &watch->times;

	if (link && !link_ask_for_times(link) && link->received != watch->received && !times->delivered)
		times->delivered = ticks_next();
	if (!times->touched)
		times->touched = times->delivered ?: ticks_next();
}

void order_note_control(struct watch *watch)
{
	struct stream *stream = &watch->sock->stream;
	struct link *link = stream->session.link;

	link_ask_for_times(link);
	/* Bytes that are there already make a new watch ready now, and not when they were written. */
	if (!watch->detached || watch->spent) {
		link->ops->refresh_rx(link);
		watch->received = link->received;
		watch->times = (struct watch_times){ 0 };
	}
	if (!watch->times.touched &&
	    (watch->event.events & WRITABLE || link_unread(link) || !stream_is_steady(stream, RX)))
		watch->times.touched = ticks_next();
}

/* Whether it reports something that it would have reported without new bytes. */
static bool was_ready(const struct watch *watch, const struct link *link, unsigned ready)
{
	return (ready & ~(READABLE | EPOLLRDHUP) || link->consumed < watch->received) &&
	       (watch->fresh || !(watch->event.events & EPOLLET));
}

/* Of the first bytes, or the end, that the watch has not seen; 0 if that is not known. */
static struct write_time time_of_news(const struct watch *watch, struct link *link)
{
	uint64_t offset = most(link->consumed, watch->received);

	if (!link_ask_for_times(link))
		return (struct write_time){ .at = watch->times.delivered };
	return link->received > offset || link->rx_sealed ? link->ops->time_of(link, offset) : (struct write_time){ 0 };
}

void order_date(struct watch *watch, unsigned ready)
{
	struct link *link = watch->sock->stream.session.link;
	uint64_t touched = watch->times.touched;
	struct write_time time = { 0 };

	if (link && ready & (READABLE | EPOLLRDHUP))
		time = time_of_news(watch, link);
	if (!time.at || (was_ready(watch, link, ready) && touched && touched < time.at))
		time = (struct write_time){ .at = touched ?: ticks_next() };
	watch->ready_at = time.at;
	watch->kernel_write = time.kernel_write;
}

/* Takes off the list's first watches, as far as they are in order. */
static struct watch_list take_run(struct watch **rest)
{
	struct watch *first = *rest, *last = first;

	while (last->next_hot && last->ready_at <= last->next_hot->ready_at)
		last = last->next_hot;
	*rest = last->next_hot;
	last->next_hot = NULL;
	return (struct watch_list){ first, &last->next_hot };
}

/* Neither is empty. */
static struct watch_list merge(struct watch_list older, struct watch_list newer)
{
	struct watch *first, **end = &first;

	while (older.first && newer.first) {
		if (older.first->ready_at <= newer.first->ready_at) {
			*end = older.first;
			older.first = older.first->next_hot;
		} else {
			*end = newer.first;
			newer.first = newer.first->next_hot;
		}
		end = &(*end)->next_hot;
	}
	*end = older.first ?: newer.first;
	return (struct watch_list){ first, older.first ? older.end : newer.end };
}

/* Takes off and sorts up to 2 to the power of `depth` runs. */
static struct watch_list take_sorted(struct watch **rest, unsigned depth)
{
	struct watch_list sorted = take_run(rest);

	for (unsigned level = 0; level < depth && *rest; level++)
		sorted = merge(sorted, take_sorted(rest, level));
	return sorted;
}

/* Peers tend to answer in the order in which they were served, so there is mostly one run. */
void order_sort(struct watch_list *list)
{
	struct watch *rest = list->first;

	if (rest)
		*list = take_sorted(&rest, 32);
}

static void reverse(struct epoll_event *events, int from, int to)
{
	for (; from < --to; from++) {
		struct epoll_event event = events[from];

		events[from] = events[to];
		events[to] = event;
	}
}

/* Swaps the events before the middle with those after it. */
static void rotate(struct epoll_event *events, int from, int middle, int to)
{
	if (from >= middle || middle >= to)
		return;
	reverse(events, from, middle);
	reverse(events, middle, to);
	reverse(events, from, to);
}

void order_merge(struct epoll_event *events, int count, const struct kernel_events *kernel)
{
	int late = kernel->at + kernel->early;

	rotate(events, 0, kernel->at, late);
	rotate(events, late, kernel->at + kernel->count, least(kernel->followed_at, count));
}
