#include "rstream/socket/syn_capture_filter.h"

#include <errno.h>
#include <string.h>

#include "rstream/base/sys.h"
#include "rstream/socket/libc.h"
#include "rstream/socket/process.h"

_Static_assert((int)POLLERR == (int)EPOLLERR && (int)POLLHUP == (int)EPOLLHUP, "the two are tested alike");

/* A connection's own errors come with a hang-up. */
static bool may_be_capture(unsigned events)
{
	return (events & (POLLERR | POLLHUP)) == POLLERR;
}

static bool is_capturing(const struct sock *sock)
{
	return sock && sock->stream.capture.owns_errors;
}

/* The lock is held during a capture, so this waits for one that is under way. */
static bool clears_up(struct stream *stream)
{
	return stream->capture.owns_errors && !(stream_poll_anchor(stream) & POLLERR);
}

static bool was_capture(int fd)
{
	bool cleared = false;

	with_locked_stream(stream, fd)
		cleared = clears_up(stream);
	return cleared;
}

unsigned syn_filter_events(int fd)
{
	unsigned events = ~0U;

	if (is_capturing(as_sock(table_peek(fd))))
		GUARDED_STREAM(stream, fd, events = stream_is_engaged(stream) ? ~0U : stream_poll_anchor(stream));
	return events;
}

long syn_filter_poll(struct poll_request *request, long ready)
{
	for (nfds_t i = 0; i < request->count; i++) {
		struct pollfd *entry = &request->entries[i];

		if (may_be_capture(entry->revents) && is_capturing(as_sock(table_peek(entry->fd))) &&
		    was_capture(entry->fd)) {
			entry->revents &= ~POLLERR;
			ready -= !entry->revents;
		}
	}
	return ready ?: -EAGAIN;
}

static struct watch *watch_with(const struct sock *sock, const struct set *set, uint64_t data)
{
	struct watch *watch = is_capturing(sock) ? sock->watches : NULL;

	while (watch && (watch->set != set || watch->event.data.u64 != data))
		watch = watch->next;
	return watch;
}

/* An event names only the program's data. SYNs are captured on new descriptors, so the search starts at the top. */
static int find_watched(const struct set *set, uint64_t data)
{
	lock(&table_lock);
	int fd = table_end - 1;

	while (fd >= 0 && !watch_with(as_sock(table_peek(fd)), set, data))
		fd--;
	unlock(&table_lock);
	return fd;
}

static void filter_event(int set_fd, struct epoll_event *event)
{
	const struct set *set = as_set(table_peek(set_fd));

	with_locked_stream(stream, find_watched(set, event->data.u64)) {
		struct watch *watch = watch_with(sock_of(stream), set, event->data.u64);

		if (!watch || !clears_up(stream))
			continue;
		event->events &= ~EPOLLERR;
		/* The program does not know that its one shot has gone. */
		if (!event->events && watch->event.events & EPOLLONESHOT)
			sys(epoll_ctl, set_fd, EPOLL_CTL_MOD, watch->fd, &watch->event);
	}
}

long syn_filter_epoll(int set_fd, struct epoll_event *events, long count)
{
	long kept = 0;

	for (long i = 0; i < count; i++) {
		if (may_be_capture(events[i].events))
			PROCESS_GUARDED(filter_event(set_fd, &events[i]));
		if (events[i].events)
			events[kept++] = events[i];
	}
	return kept ?: -EAGAIN;
}

void syn_filter_arm(struct sock *sock)
{
	if (!sock || !syn_capture_is_wanted())
		return;
	lock(&sock->stream.lock);
	syn_capture_arm(&sock->stream);
	unlock(&sock->stream.lock);
}

/* A listener that was inherited past exec is asked to save SYNs from its first connection on. */
static void adopt_listener(int fd)
{
	int saving = 1;

	sys(getsockopt, fd, IPPROTO_TCP, TCP_SAVE_SYN, &saving, &(socklen_t){ sizeof saving });
	if (!saving)
		sys(setsockopt, fd, IPPROTO_TCP, TCP_SAVE_SYN, &(int){ 1 }, sizeof(int));
}

void syn_filter_inherit(int listener_fd, struct sock *sock)
{
	if (!sock || !syn_capture_is_wanted())
		return;

	enum syn_saver saver = SAVER_UNKNOWN;

	with_locked_stream(listener, listener_fd)
		saver = listener->capture.saver;
	if (saver == SAVER_UNKNOWN && syn_capture_saves_syns())
		adopt_listener(listener_fd);
	lock(&sock->stream.lock);
	sock->stream.capture.saver = saver;
	unlock(&sock->stream.lock);
}

static void note_saver(struct stream *stream, int fd, bool program)
{
	if (!program)
		sys(setsockopt, fd, IPPROTO_TCP, TCP_SAVE_SYN, &(int){ 1 }, sizeof(int));
	stream->capture.saver = program ? SAVER_PROGRAM : SAVER_LIBRARY;
}

int syn_filter_set_option(int fd, const void *value, socklen_t length)
{
	int result = REAL(setsockopt)(fd, IPPROTO_TCP, TCP_SAVE_SYN, value, length), wanted;

	if (result == 0) {
		memcpy(&wanted, value, sizeof wanted);
		GUARDED_STREAM(stream, fd, note_saver(stream, fd, wanted));
	}
	return result;
}

static long get_syn_option(struct stream *stream, int fd, int name, void *value, socklen_t *length)
{
	bool ours = stream->capture.saver == SAVER_LIBRARY;

	/* Once the library has taken the SYN, the kernel answers that there is none. */
	if (ours && name == TCP_SAVED_SYN && !stream->anchor.connector)
		syn_capture_marks(stream);

	long result = sys(getsockopt, fd, IPPROTO_TCP, name, value, length);

	if (!result && name == TCP_SAVED_SYN)
		syn_capture_learn(stream, value, *length);
	else if (!result && ours)
		memset(value, 0, *length);
	return result;
}

int syn_filter_get_option(int fd, int name, void *value, socklen_t *length)
{
	long result = 1;

	GUARDED_STREAM(stream, fd, result = get_syn_option(stream, fd, name, value, length));
	return libc_result(result > 0 ? sys(getsockopt, fd, IPPROTO_TCP, name, value, length) : result);
}
