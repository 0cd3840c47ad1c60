#include "rstream/stream/channel.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/pool.h"
#include "rstream/base/sys.h"
#include "rstream/stream/anchor.h"
#include "rstream/stream/bell.h"
#include "rstream/stream/dispatch.h"
#include "rstream/stream/service.h"

enum { READ_BATCH = 4 * CHANNEL_STREAMS, LONGEST_QUEUE = 16 * CHANNEL_STREAMS };

static const uint64_t UNUSED_LIFE = 2 * SECOND;

union control {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(sizeof(int))];
};

static struct pool pool = POOL_OF(struct channel);
static struct channel *first;
static unsigned count;

static size_t wire_size(const struct channel *channel)
{
	return channel->session ? sizeof(struct sealed_message) : sizeof(struct message);
}

static long transmit(const struct channel *channel, const void *bytes, size_t length, int fd)
{
	union control control = { .header = { CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS } };
	struct iovec part = { (void *)bytes, length };
	struct msghdr header = { .msg_iov = &part, .msg_iovlen = 1 };

	if (fd >= 0) {
		memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
		header.msg_control = &control;
		header.msg_controllen = sizeof control;
	}
	return sys(sendmsg, channel->fd, &header, MSG_DONTWAIT | MSG_NOSIGNAL);
}

void channel_break(struct channel *channel)
{
	/* One that has ended may be freed at any moment, and must not be posted again. */
	if (channel->fd < 0)
		return;
	channel->broken = true;
	loop_post(&channel->job);
}

static long flush_bells(struct channel *channel)
{
	for (unsigned i = 0; i < CHANNEL_BELLS; i++) {
		struct message message = { .version = MESSAGE_VERSION, .type = MESSAGE_BELL, .number = i };
		int *unsent = &channel->bells[i].unsent;
		long sent = *unsent < 0 ? 0 : transmit(channel, &message, sizeof message, *unsent);

		if (sent < 0)
			return sent;
		hidden_close(unsent);
	}
	return 0;
}

static long flush_queue(struct channel *channel)
{
	while (channel->queue_first < channel->queue_end) {
		char *bytes = (char *)&channel->queue[channel->queue_first];
		long sent =
			transmit(channel, bytes + channel->first_sent, wire_size(channel) - channel->first_sent, -1);

		if (sent < 0)
			return sent;
		channel->first_sent = (channel->first_sent + sent) % wire_size(channel);
		channel->queue_first += !channel->first_sent;
	}
	channel->queue_first = channel->queue_end = 0;
	return 0;
}

void channel_flush(struct channel *channel)
{
	if (channel->fd < 0)
		return;

	long result = flush_bells(channel) ?: flush_queue(channel);

	if ((result == -EAGAIN) != channel->writing) {
		channel->writing = !channel->writing;
		loop_rewatch(channel->fd, EPOLLIN | (channel->writing ? EPOLLOUT : 0), &channel->source);
	}
	if (result && result != -EAGAIN)
		channel_break(channel);
}

void channel_send(struct channel *channel, const struct message *message)
{
	lock(&channel->lock);
	size_t needed = (channel->queue_end + 1) * sizeof *channel->queue;

	if (channel->queue_end < LONGEST_QUEUE && pages_reserve(&channel->queue, &channel->queue_size, needed)) {
		struct sealed_message *sealed = &channel->queue[channel->queue_end++];

		sealed->message = *message;
		sealed->message.version = MESSAGE_VERSION;
		if (channel->session)
			remote_seal(channel->session, &sealed->message, sizeof *message, sealed->mac);
		if (!channel->writing)
			channel_flush(channel);
	} else {
		channel_break(channel);
	}
	unlock(&channel->lock);
}

bool channel_send_with(struct channel *channel, const struct message *message, int fd)
{
	struct message copy = *message;

	copy.version = MESSAGE_VERSION;
	lock(&channel->lock);
	bool sent = channel->fd >= 0 && !channel->writing && transmit(channel, &copy, sizeof copy, fd) > 0;

	unlock(&channel->lock);
	return sent;
}

bool channel_is_clear(struct channel *channel)
{
	lock(&channel->lock);
	bool clear = channel->fd >= 0 && !channel->writing && !channel->broken && !channel->deaf;

	unlock(&channel->lock);
	return clear;
}

bool channel_has_news(struct channel *channel)
{
	if (service_is_this_thread())
		return false;
	lock(&channel->lock);
	/* In this order, since the flag is set before a message leaves the socket. */
	bool news = channel->fd >= 0 && (anchor_unread(channel->fd) || channel->receiving);

	unlock(&channel->lock);
	return news;
}

bool channel_will_be_heard(struct channel *channel)
{
	lock(&channel->lock);
	bool delivered = channel->fd >= 0 && !channel->writing && (!channel->session || !anchor_unsent(channel->fd));

	unlock(&channel->lock);
	return delivered && channel->features & FEATURE_HEARS_FIRST;
}

bool channel_is_stalled(struct channel *channel)
{
	return channel->session && anchor_is_retransmitting(channel->fd);
}

static void unlink_channel(struct channel *channel)
{
	struct channel **at = &first;

	while (*at && *at != channel)
		at = &(*at)->next;
	if (*at)
		*at = channel->next;
}

uint64_t channel_seat(struct channel *channel, struct stream *stream)
{
	uint64_t handle = 0;

	lock(&channel->lock);
	uint32_t number = channel->first_free ? channel->first_free - 1 : channel->seats_used;

	if (channel->fd >= 0 && number < CHANNEL_STREAMS &&
	    pages_reserve(&channel->seats, &channel->seats_size, (number + 1) * sizeof(struct seat))) {
		struct seat *seat = &channel->seats[number];

		channel->first_free = seat->next_free;
		channel->seats_used = most(channel->seats_used, number + 1);
		channel->streams++;
		seat->stream = stream;
		seat->generation = seat->generation + 1 ?: 1;
		handle = (uint64_t)seat->generation << 32 | number;
	}
	unlock(&channel->lock);
	if (handle && first != channel) {
		unlink_channel(channel);
		channel->next = first;
		first = channel;
	}
	return handle;
}

void channel_unseat(struct channel *channel, uint64_t handle)
{
	uint32_t number = channel_seat_number(handle);

	lock(&channel->lock);
	channel->seats[number].stream = NULL;
	channel->seats[number].next_free = channel->first_free;
	channel->first_free = number + 1;
	if (--channel->streams == 0)
		loop_post(&channel->job);
	unlock(&channel->lock);
}

struct stream *channel_find(struct channel *channel, uint64_t handle)
{
	uint32_t number = channel_seat_number(handle);

	lock(&channel->lock);
	struct stream *stream = number < channel->seats_used ? channel->seats[number].stream : NULL;

	unlock(&channel->lock);
	return stream;
}

/* A whole message's size, 0 at the end, or a negative errno. */
static long receive_local(struct channel *channel, int *fd)
{
	union control control = { 0 };
	struct iovec part = { &channel->inbox, sizeof channel->inbox };
	struct msghdr header = {
		.msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = CMSG_LEN(sizeof *fd)
	};

	lock(&hidden_lock);
	long length = sys(recvmsg, channel->fd, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);

	if (length >= 0 && control.header.cmsg_type == SCM_RIGHTS && control.header.cmsg_len == CMSG_LEN(sizeof *fd)) {
		memcpy(fd, CMSG_DATA(&control.header), sizeof *fd);
		*fd = hidden_adopt(*fd);
	}
	unlock(&hidden_lock);
	return length;
}

static long receive_remote(struct channel *channel)
{
	struct sealed_message *inbox = &channel->inbox;

	while (channel->inbox_filled < sizeof *inbox) {
		long length = sys(read, channel->fd, (char *)inbox + channel->inbox_filled,
				  sizeof *inbox - channel->inbox_filled);

		if (length <= 0)
			return length;
		channel->inbox_filled += length;
	}
	channel->inbox_filled = 0;
	return remote_verify(channel->session, &inbox->message, sizeof inbox->message, inbox->mac) ? MESSAGE_SIZE
												   : -EPROTO;
}

/* False when the channel has ended. */
static bool receive(struct channel *channel, unsigned limit)
{
	for (unsigned i = 0; i < limit; i++) {
		int fd = -1;
		long length = channel->session ? receive_remote(channel) : receive_local(channel, &fd);
		bool understood = length > 0 && dispatch_message(channel, &channel->inbox.message, length, &fd);

		hidden_close(&fd);
		/* A peer that left messages unread shows as a reset first; its own are still queued. */
		if (!understood && (length != -ECONNRESET || channel->session))
			return length == -EAGAIN;
	}
	return true;
}

static void end(struct channel *channel)
{
	unlink_channel(channel);
	lock(&channel->lock);
	loop_drop(&channel->fd, &channel->source);
	unlock(&channel->lock);
	dispatch_end(channel);
	loop_post(&channel->job);
}

static void destroy(struct channel *channel)
{
	loop_schedule(&channel->timer, NEVER);
	lock(&channel->lock);
	channel->generation++;
	bells_close(channel);
	pages_put(channel->seats, channel->seats_size);
	pages_put(channel->queue, channel->queue_size);
	channel->seats_used = 0;
	unlock(&channel->lock);
	if (channel->session)
		remote_session_free(channel->session);
	pool_put(&pool, channel);
	count--;
}

static void on_job(struct job *job)
{
	struct channel *channel = container_of(job, struct channel, job);

	lock(&channel->lock);
	bool broken = channel->broken, unused = !channel->streams, done = !channel->writing && service_is_stopping();

	unlock(&channel->lock);
	if (channel->fd >= 0 && (broken || (unused && done))) {
		/* The peer's last words may still settle some streams. */
		receive(channel, LONGEST_QUEUE);
		end(channel);
	} else if (channel->fd >= 0 && unused) {
		loop_schedule(&channel->timer, clock_now() + UNUSED_LIFE);
	} else if (unused && !job->posted) {
		destroy(channel);
	}
}

static void on_timer(struct timer *timer)
{
	struct channel *channel = container_of(timer, struct channel, timer);

	lock(&channel->lock);
	/* A stopped peer still needs what is queued, unless this process has to be rid of its thread. */
	if (!channel->streams && (!channel->writing || service_is_stopping()))
		channel_break(channel);
	unlock(&channel->lock);
}

static void on_ready(struct source *source, uint32_t events)
{
	struct channel *channel = container_of(source, struct channel, source);

	if (events & EPOLLOUT) {
		lock(&channel->lock);
		channel_flush(channel);
		if (!channel->streams)
			loop_post(&channel->job);
		unlock(&channel->lock);
	}
	channel->receiving = true;
	if (!receive(channel, READ_BATCH))
		end(channel);
	channel->receiving = channel->silent = false;
}

static struct channel *open_channel(int fd)
{
	struct channel *channel = pool_get(&pool);

	if (!channel || loop_watch(fd, EPOLLIN, &channel->source)) {
		if (channel)
			pool_put(&pool, channel);
		hidden_close(&fd);
		return NULL;
	}
	lock(&channel->lock);
	memset(&channel->fd, 0, sizeof *channel - offsetof(struct channel, fd));
	channel->fd = fd;
	channel->job.run = on_job;
	channel->timer.fire = on_timer;
	channel->source.ready = on_ready;
	for (unsigned i = 0; i < CHANNEL_BELLS; i++)
		channel->bells[i] = (struct bell){ -1, -1, -1, false };
	unlock(&channel->lock);
	channel->next = first;
	first = channel;
	count++;
	loop_post(&channel->job);
	return channel;
}

struct channel *channel_open_local(int fd, const struct ucred *who, int side)
{
	struct channel *channel = open_channel(fd);

	if (!channel)
		return NULL;
	/* A stopped peer must find all our notices when it goes on, even if this process has ended. */
	sys(setsockopt, fd, SOL_SOCKET, SO_SNDBUF, &(int){ INT32_MAX / 2 }, sizeof(int));
	channel->who = *who;
	channel->side = side;
	if (side == 0 && !bells_make_mailbox(channel)) {
		end(channel);
		return NULL;
	}
	return channel;
}

/* A stateful firewall must not forget it. It lasts through about as long a partition as TCP's own retries do. */
static void keep_alive(int fd)
{
	sys(setsockopt, fd, IPPROTO_TCP, TCP_KEEPIDLE, &(int){ 4 }, sizeof(int));
	sys(setsockopt, fd, IPPROTO_TCP, TCP_KEEPINTVL, &(int){ 8 }, sizeof(int));
	sys(setsockopt, fd, IPPROTO_TCP, TCP_KEEPCNT, &(int){ 120 }, sizeof(int));
	sys(setsockopt, fd, SOL_SOCKET, SO_KEEPALIVE, &(int){ 1 }, sizeof(int));
}

struct channel *channel_open_remote(int fd, struct remote_session *session, const struct tuple *anchor)
{
	struct channel *channel = open_channel(fd);

	if (!channel) {
		remote_session_free(session);
		return NULL;
	}
	keep_alive(fd);
	channel->session = session;
	channel->anchor = *anchor;
	return channel;
}

struct channel *channel_first(void)
{
	return first;
}

bool channel_none_left(void)
{
	return !count;
}

void channel_retire_all(bool at_once)
{
	for (struct channel *channel = first; channel; channel = channel->next) {
		lock(&channel->lock);
		channel->broken |= at_once;
		loop_post(&channel->job);
		unlock(&channel->lock);
	}
}

void channel_forget_all(void)
{
	pool = (struct pool)POOL_OF(struct channel);
	first = NULL;
	count = 0;
}
