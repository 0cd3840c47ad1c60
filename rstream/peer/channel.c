#include "rstream/peer/channel.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/socket.h>

#include "rstream/base/limits.h"
#include "rstream/base/secret.h"
#include "rstream/base/sys.h"
#include "rstream/link/ciphers.h"
#include "rstream/peer/foreign.h"
#include "rstream/peer/remote/handshake.h"

enum { LONGEST_QUEUE = 16 * PEER_STREAMS };

union control {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(sizeof(int))];
};

/* A stateful firewall must not forget it. It lasts through about as long a partition as TCP's own retries do. */
static void keep_alive(int fd)
{
	sys(setsockopt, fd, IPPROTO_TCP, TCP_KEEPIDLE, &(int){ 4 }, sizeof(int));
	sys(setsockopt, fd, IPPROTO_TCP, TCP_KEEPINTVL, &(int){ 8 }, sizeof(int));
	sys(setsockopt, fd, IPPROTO_TCP, TCP_KEEPCNT, &(int){ 120 }, sizeof(int));
	sys(setsockopt, fd, SOL_SOCKET, SO_KEEPALIVE, &(int){ 1 }, sizeof(int));
}

static void derive(void *key, const struct key *from, const char *use)
{
	crypto_hash(key, KEY_SIZE, from, 0, use, strlen(use));
}

/* Every CPU has this cipher, so there is nothing to negotiate. */
struct channel_keys *channel_keys_make(const struct remote_session *session)
{
	struct channel_keys *keys = ciphers_load() ? secret_pages_get(sizeof *keys) : NULL;

	if (!keys)
		return NULL;
	derive(keys->out.next_key, &session->send_key, "channel");
	derive(keys->in.next_key, &session->receive_key, "channel");
	derive(&keys->for_trunks, session->connector ? &session->send_key : &session->receive_key, "trunks");
	seal_start(&keys->out, ciphers_find(SEAL_CHACHA20_POLY1305));
	seal_start(&keys->in, ciphers_find(SEAL_CHACHA20_POLY1305));
	return keys;
}

void channel_keys_free(struct channel_keys *keys)
{
	if (!keys)
		return;
	explicit_bzero(keys, sizeof *keys);
	pages_put(keys, sizeof *keys);
}

void channel_open(struct channel *channel, int fd, struct remote_session *session, struct channel_keys *keys)
{
	*channel = (struct channel){ .fd = fd, .session = session, .keys = keys };
	if (session)
		keep_alive(fd);
	/* A stopped peer must find all our notices when it goes on, even if this process has ended. */
	else
		sys(setsockopt, fd, SOL_SOCKET, SO_SNDBUF, &(int){ INT32_MAX / 2 }, sizeof(int));
}

void channel_free(struct channel *channel)
{
	pages_put(channel->queue, channel->queue_size);
	channel_keys_free(channel->keys);
	if (channel->session)
		remote_session_free(channel->session);
}

static size_t wire_size(const struct channel *channel)
{
	return channel->session ? sizeof(struct sealed_message) : sizeof(struct message);
}

static long transmit(const struct channel *channel, const void *bytes, size_t length, int fd)
{
	union control control = {
		.header = { .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS }
	};
	struct iovec part = { (void *)bytes, length };
	struct msghdr header = { .msg_iov = &part, .msg_iovlen = 1 };

	if (fd >= 0) {
		memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
		header.msg_control = &control;
		header.msg_controllen = sizeof control;
	}
	return sys(sendmsg, channel->fd, &header, MSG_DONTWAIT | MSG_NOSIGNAL);
}

bool channel_queue(struct channel *channel, const struct message *message)
{
	size_t needed = (channel->queue_end + 1) * sizeof *channel->queue;

	if (channel->queue_end >= LONGEST_QUEUE || !pages_reserve(&channel->queue, &channel->queue_size, needed))
		return false;

	struct sealed_message *sealed = &channel->queue[channel->queue_end++];

	sealed->message = *message;
	sealed->message.version = MESSAGE_VERSION;
	if (channel->session)
		seal_encrypt(&channel->keys->out, sealed, sealed, sizeof *message);
	return true;
}

long channel_flush(struct channel *channel)
{
	while (channel->queue_first < channel->queue_end) {
		char *bytes = (char *)&channel->queue[channel->queue_first];
		size_t size = wire_size(channel),
		       count = channel->session ? channel->queue_end - channel->queue_first : 1;
		long sent = transmit(channel, bytes + channel->first_sent, count * size - channel->first_sent, -1);

		if (sent < 0)
			return sent;
		channel->queue_first += (channel->first_sent + sent) / size;
		channel->first_sent = (channel->first_sent + sent) % size;
	}
	channel->queue_first = channel->queue_end = 0;
	return 0;
}

long channel_send_with(struct channel *channel, const struct message *message, int fd)
{
	struct message copy = *message;

	copy.version = MESSAGE_VERSION;

	long sent = transmit(channel, &copy, sizeof copy, fd);

	return sent < 0 ? sent : 0;
}

bool channel_has_read_ahead(const struct channel *channel)
{
	return channel->ahead_end - channel->ahead_first >= sizeof channel->inbox;
}

static long read_ahead(struct channel *channel)
{
	size_t kept = channel->ahead_end - channel->ahead_first, room = sizeof channel->ahead - kept;

	if (channel->drained) {
		channel->drained = false;
		return -EAGAIN;
	}
	memmove(channel->ahead, channel->ahead + channel->ahead_first, kept);

	long length = sys(read, channel->fd, channel->ahead + kept, room);

	channel->ahead_first = 0;
	channel->ahead_end = kept + (length > 0 ? length : 0);
	channel->drained = length > 0 && (size_t)length < room;
	return length;
}

static long receive_remote(struct channel *channel)
{
	struct sealed_message *inbox = &channel->inbox;

	while (!channel_has_read_ahead(channel)) {
		long length = read_ahead(channel);

		if (length <= 0)
			return length;
	}
	memcpy(inbox, channel->ahead + channel->ahead_first, sizeof *inbox);
	channel->ahead_first += sizeof *inbox;
	return seal_decrypt(&channel->keys->in, inbox, sizeof inbox->message) ? MESSAGE_SIZE : -EPROTO;
}

long channel_receive(struct channel *channel, int *fd)
{
	return channel->session ? receive_remote(channel)
				: foreign_receive(channel->fd, &channel->inbox, sizeof channel->inbox, fd);
}
