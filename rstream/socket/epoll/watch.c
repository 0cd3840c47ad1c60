/* A socket's registrations in epoll sets, and their moves between the kernel and us. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "rstream/base/anchor.h"
#include "rstream/base/pool.h"
#include "rstream/base/sys.h"
#include "rstream/peer/fdinfo.h"
#include "rstream/socket/epoll/set.h"
#include "rstream/socket/libc.h"
#include "rstream/stream/claim.h"

static struct pool watches = POOL_OF(struct watch);

static int tell_kernel(struct watch *watch, int operation)
{
	struct set *set = watch->set;

	lock(&set->descriptor_lock);
	int result = sys(epoll_ctl, set->fd, operation, watch->fd, &watch->event);

	unlock(&set->descriptor_lock);
	return result;
}

void watch_heat(struct watch *watch)
{
	struct set *set = watch->set;

	if (set->closed)
		return;
	if (!watch->hot) {
		watch->hot = true;
		watch->next_hot = load_relaxed(&set->incoming);
		while (!atomic_compare_exchange_weak(&set->incoming, &watch->next_hot, watch))
			continue;
	}
	waiter_ring(&set->waiter);
}

static void set_detached(struct watch *watch, bool detached)
{
	if (watch->detached != detached)
		watch->set->detached += detached ? 1 : -1;
	watch->detached = detached;
}

static void set_overlap(struct watch *watch, bool overlaps)
{
	if (watch->overlaps != overlaps)
		watch->set->overlapping += overlaps ? 1 : -1;
	watch->overlaps = overlaps;
}

static void leave_kernel(struct watch *watch)
{
	tell_kernel(watch, EPOLL_CTL_DEL);
	set_overlap(watch, false);
}

void watch_review_overlap(struct watch *watch)
{
	const struct stream *stream = &watch->sock->stream;
	/* The kernel drops an edge that is no longer true of the anchor, though the link may have room. */
	bool full = !(anchor_poll(stream->anchor.fd) & POLLOUT);

	if (full)
		watch->room_edges = stream->waiting.room_edges - 1;
	if (full || (int)(watch->set->drained_at - watch->detached_at) >= 0)
		leave_kernel(watch);
}

/* A change that a hot watch's snapshot must show. */
static void refresh(struct watch *watch)
{
	struct stream *stream = &watch->sock->stream;

	watch->fresh = true;
	watch->spent = false;
	stream->sequence++;
	watch_heat(watch);
}

void watch_free(struct watch *watch)
{
	set_release(watch->set);
	pool_put(&watches, watch);
}

/* The lists change under table_lock too, so that a fork child finds them whole. */
static void unlink_watch(struct watch **at)
{
	struct watch *watch = *at;

	lock(&table_lock);
	*at = watch->next;
	unlock(&table_lock);
	set_detached(watch, false);
	set_overlap(watch, false);
	watch->set->members -= !watch->listens;
	watch->dead = true;
	watch->sock->stream.sequence++;
	if (!watch->hot)
		watch_free(watch);
}

static struct watch **find(struct sock *sock, const struct set *set, int fd)
{
	struct watch **at = &sock->watches;

	while (*at && ((*at)->set != set || (*at)->fd != fd))
		if ((*at)->set->closed)
			unlink_watch(at);
		else
			at = &(*at)->next;
	return at;
}

static bool is_ours(const struct watch *watch)
{
	return !watch->set->closed && !watch->set->inherited;
}

/* The kernel is asked only about a socket that was not accepted, has carried nothing and awaits no connect. */
static bool is_listener(const struct stream *stream, uint32_t events)
{
	int listens = 0;

	if (stream->anchor.connector && !stream_is_engaged(stream) && !load_relaxed(&stream->heat) &&
	    !(events & WRITABLE))
		sys(getsockopt, stream->anchor.fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){ sizeof listens });
	return listens;
}

static struct watch *add(struct sock *sock, struct set *set, int fd, uint32_t events)
{
	struct watch *watch = pool_get(&watches);

	if (!watch)
		return NULL;
	*watch = (struct watch){ .next = sock->watches, .sock = sock, .set = set, .fd = fd };
	set->references++;
	watch->listens = is_listener(&sock->stream, events);
	if (!watch->listens && set->members++ == 0)
		set->lone_fd = fd;
	lock(&table_lock);
	sock->watches = watch;
	unlock(&table_lock);
	return watch;
}

static int control_in_kernel(struct sock *sock, struct set *set, int operation, int fd, struct epoll_event *event)
{
	struct watch **at = find(sock, set, fd), *watch = *at;

	/* A one-shot that had fired when its stream came back was left out, as the kernel cannot be given a spent one.
	 */
	bool left_out = watch && watch->spent;

	if (left_out && operation == EPOLL_CTL_ADD)
		return -EEXIST;

	int saved = errno, result = 0;

	if ((!left_out || operation != EPOLL_CTL_DEL) &&
	    REAL(epoll_ctl)(set->fd, left_out ? EPOLL_CTL_ADD : operation, fd, event))
		result = -errno;
	errno = saved;
	if (result)
		return result;
	if (operation == EPOLL_CTL_DEL) {
		if (watch)
			unlink_watch(at);
		return 0;
	}
	watch = watch ?: add(sock, set, fd, event->events);
	if (!watch) {
		stream_pin(&sock->stream, REASON_MEMORY);
		return 0;
	}
	watch->event = *event;
	watch->spent = false;
	return 0;
}

/* A line is "tfd: 5 events: 40000019 data: ... ino:INODE". A shot clears the events, which always include EPOLLERR. */
static void note_shot(void *pointer, char *text)
{
	struct watch *watch = pointer;

	for (char *at = text; (at = strstr(at, "tfd:"));) {
		long fd = strtol(at + strlen("tfd:"), &at, 10);
		const char *events = strstr(at, "events:"), *inode = strstr(at, " ino:");

		if (fd == watch->fd && events && inode &&
		    strtoull(inode + strlen(" ino:"), NULL, 16) == watch->sock->stream.anchor.inode)
			watch->spent = !(strtoul(events + strlen("events:"), NULL, 16) & EPOLLERR);
	}
}

/* A socket that has moved on to another set may never be armed in the first again, so the kernel is asked. */
static bool detach_spent_shots(struct sock *sock)
{
	bool any = false;

	for (struct watch *watch = sock->watches; watch && sock->watches->next; watch = watch->next) {
		if (!is_ours(watch) || watch->detached || watch->spent || !(watch->event.events & EPOLLONESHOT))
			continue;
		lock(&watch->set->descriptor_lock);
		fdinfo_read(watch->set->fd, note_shot, watch);
		fdinfo_drop(watch->set->fd);
		unlock(&watch->set->descriptor_lock);
		if (watch->spent) {
			leave_kernel(watch);
			set_detached(watch, true);
		}
		any |= watch->spent;
	}
	return any;
}

static int control_detached(struct sock *sock, struct set *set, int operation, int fd, const struct epoll_event *event)
{
	struct watch **at = find(sock, set, fd), *watch = *at;

	if (!watch != (operation == EPOLL_CTL_ADD))
		return watch ? -EEXIST : -ENOENT;

	bool in_kernel = watch && !watch->detached && !watch->spent;

	if (in_kernel || (watch && watch->overlaps))
		leave_kernel(watch);
	if (operation == EPOLL_CTL_DEL) {
		unlink_watch(at);
	} else {
		watch = watch ?: add(sock, set, fd, event->events);
		if (!watch)
			return -ENOMEM;
		watch->event = *event;
		if (load_relaxed(&set->ordered))
			order_note_control(watch);
		set_detached(watch, true);
		refresh(watch);
	}
	if (in_kernel || (operation == EPOLL_CTL_ADD && detach_spent_shots(sock)))
		stream_step(&sock->stream);
	return 0;
}

static bool can_serve(struct set *set)
{
	return set_is_private(set) && waiter_open(&set->waiter);
}

int watch_control(struct sock *sock, struct set *set, int operation, int fd, struct epoll_event *event)
{
	struct stream *stream = &sock->stream;
	bool changes = operation == EPOLL_CTL_ADD || operation == EPOLL_CTL_MOD;

	if (changes ? !event : operation != EPOLL_CTL_DEL)
		return event ? -EINVAL : -EFAULT;
	if (changes)
		claim_briefly(stream);
	/* The set's other users would not know of this watch, and would leave it in the kernel at an upgrade. */
	if (operation == EPOLL_CTL_ADD && (set->made_elsewhere || share_is_contested(&set->share)) &&
	    stream->share.cell)
		stream_pin(stream, REASON_EPOLL);
	if (changes && event->events & EPOLLEXCLUSIVE) {
		stream->exclusive = true;
		stream_hand_back(stream, REASON_FEATURE, URGENCY_FORCED);
		stream_await_release(stream, NEVER);
	} else if (changes && stream_is_engaged(stream) && !can_serve(set)) {
		stream_hand_back(stream, set_is_private(set) ? REASON_DESCRIPTORS : REASON_EPOLL, URGENCY_FORCED);
		stream_await_release(stream, NEVER);
	}
	if (stream->closed)
		return -EBADF;

	int result = stream_is_engaged(stream) ? control_detached(sock, set, operation, fd, event)
					       : control_in_kernel(sock, set, operation, fd, event);

	if (!result && set->share.cell) {
		set->share.cell->version++;
		set->version++;
	}
	return result;
}

static bool has_room(const struct watch *watch)
{
	int anchor = watch->sock->stream.anchor.fd;

	if (!(anchor_poll(anchor) & POLLOUT))
		return false;
	/* This takes the socket's lock, so the acknowledgement that made the room has also made its event. */
	anchor_unread(anchor);
	return true;
}

static bool is_quiet(struct set *set)
{
	lock(&set->descriptor_lock);
	bool quiet = sys(ppoll, (&(struct pollfd){ .fd = set->fd, .events = POLLIN }), 1, &(struct timespec){ 0 }) == 0;

	unlock(&set->descriptor_lock);
	return quiet;
}

/*
 * An anchor that has room may have an edge for it waiting in the kernel, which tells only whether the whole set has
 * any. If so the registration stays there too, until a wait has taken all that the kernel has.
 */
static void detach(struct watch *watch)
{
	bool had_room = watch->event.events & EPOLLET && watch->event.events & WRITABLE && has_room(watch);

	set_overlap(watch, had_room && !is_quiet(watch->set));
	/* In this order, a thread that enters epoll_wait now misses the socket in neither place. */
	watch->detached_at = ++watch->set->moves;
	watch->times = (struct watch_times){ 0 };
	set_detached(watch, true);
	refresh(watch);
	watch->fresh = !had_room;
	watch->received = 0;
	watch->edges = watch->sock->stream.waiting.edges;
	watch->room_edges = watch->sock->stream.waiting.room_edges;
	if (!watch->overlaps)
		tell_kernel(watch, EPOLL_CTL_DEL);
}

enum reason watches_engage(struct stream *stream)
{
	struct sock *sock = sock_of(stream);

	if (stream->exclusive)
		return REASON_FEATURE;
	for (struct watch *watch = sock->watches; watch; watch = watch->next)
		if (is_ours(watch) && !can_serve(watch->set))
			return set_is_private(watch->set) ? REASON_DESCRIPTORS : REASON_EPOLL;
	/* From here on a write that finds no room is counted. */
	stream->kernel_calls |= CALLS_ENGAGED;
	/* Only the kernel knows whether a one-shot has fired, so that waits until the program arms it again. */
	for (struct watch *watch = sock->watches; watch; watch = watch->next)
		if (is_ours(watch) && !(watch->event.events & EPOLLONESHOT))
			detach(watch);
	detach_spent_shots(sock);
	return REASON_NONE;
}

bool watches_wait_on_anchor(struct stream *stream)
{
	for (struct watch *watch = sock_of(stream)->watches; watch; watch = watch->next)
		if (is_ours(watch) && !watch->detached && !watch->spent)
			return true;
	return false;
}

bool watches_are_contested(struct stream *stream)
{
	for (struct watch *watch = sock_of(stream)->watches; watch; watch = watch->next)
		if (watch->detached && is_ours(watch) &&
		    (watch->set->exposed || share_is_contested(&watch->set->share)))
			return true;
	return false;
}

void watches_disengage(struct stream *stream)
{
	for (struct watch *watch = sock_of(stream)->watches; watch; watch = watch->next) {
		watch->set->moves++;
		if (watch->detached && !watch->spent)
			tell_kernel(watch, watch->overlaps ? EPOLL_CTL_MOD : EPOLL_CTL_ADD);
		set_detached(watch, false);
		set_overlap(watch, false);
	}
}

void watches_notify(struct stream *stream)
{
	struct sock *sock = sock_of(stream);

	for (struct watch *watch = sock->watches; watch; watch = watch->next) {
		if (!watch->detached || watch->spent)
			continue;
		if (load_relaxed(&watch->set->ordered))
			order_note_news(watch);
		watch_heat(watch);
	}
	for (struct poller *poller = sock->pollers; poller; poller = poller->next)
		waiter_ring(poller->waiter);
}

void watches_note_no_room(struct sock *sock)
{
	struct stream *stream = &sock->stream;

	/* Until then the watches are the kernel's, which keeps its own account. */
	if (!(stream->kernel_calls & CALLS_ENGAGED))
		return;
	guard_enter();
	lock(&stream->lock);
	stream->waiting.room_edges++;
	stream->sequence++;
	watches_notify(stream);
	unlock(&stream->lock);
	guard_leave();
}

bool watches_use_descriptor(const struct sock *sock, int fd)
{
	for (const struct watch *watch = sock->watches; watch; watch = watch->next)
		if (watch->fd == fd && is_ours(watch))
			return true;
	return false;
}

bool watches_owed_to_relative(const struct sock *sock)
{
	for (const struct watch *watch = sock->watches; watch; watch = watch->next)
		if (watch->detached && watch->set->share.cell && sock->stream.share.cell && is_ours(watch))
			return true;
	return false;
}

void watches_restore(struct sock *sock, const struct set *set)
{
	for (struct watch *watch = sock->watches; watch; watch = watch->next)
		if (watch->set == set && !watch->detached && !watch->spent)
			tell_kernel(watch, EPOLL_CTL_ADD);
}

bool watches_include(const struct sock *sock, const struct set *set)
{
	for (const struct watch *watch = sock->watches; watch; watch = watch->next)
		if (watch->set == set)
			return true;
	return false;
}

/* The kernel keeps a registration while any descriptor of the socket is open, here or in a relative. */
static bool outlasts_descriptor(const struct watch *watch)
{
	lock(&table_lock);
	bool open_here = watch->sock->file.descriptors;

	unlock(&table_lock);
	return open_here || (watch->detached && watch->set->share.cell && watch->sock->stream.share.cell);
}

/* A lasting watch finds its stream engaged only if the hand-back has given up waiting for the peer. */
static void settle_with_kernel(struct watch *watch)
{
	bool in_kernel = !watch->detached || watch->overlaps;

	if (!outlasts_descriptor(watch)) {
		/* A hidden copy may keep the anchor open, and with it a registration. */
		if (in_kernel)
			tell_kernel(watch, EPOLL_CTL_DEL);
	} else if (watch->detached && !watch->spent) {
		tell_kernel(watch, in_kernel ? EPOLL_CTL_MOD : EPOLL_CTL_ADD);
		watch->set->moves++;
	}
}

void watches_drop(struct sock *sock, int fd)
{
	for (struct watch **at = &sock->watches; *at;) {
		struct watch *watch = *at;

		if (watch->fd != fd) {
			at = &watch->next;
			continue;
		}
		if (stream_is_engaged(&sock->stream) && is_ours(watch))
			settle_with_kernel(watch);
		unlink_watch(at);
	}
}

void watches_forget(struct sock *sock)
{
	sock->pollers = NULL;
	for (struct watch *watch = sock->watches; watch; watch = watch->next)
		watch->detached = watch->overlaps = watch->hot = false;
}

void watches_forget_pool(void)
{
	watches = (struct pool)POOL_OF(struct watch);
}
