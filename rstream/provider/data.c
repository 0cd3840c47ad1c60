/* Sending and receiving. Each call copies what it can at once, and returns how much that was. */
#include <string.h>

#include "rstream/provider/provider.h"

enum ring_direction { INTO_RING, OUT_OF_RING };

/* For fi_inject. A program cannot pass it, because move_message refuses unknown flags. */
#define ALL_OR_NOTHING (UINT64_C(1) << 63)

static size_t total_length(const struct iovec *vectors, size_t count)
{
	size_t total = 0;

	for (size_t i = 0; i < count; i++)
		total += least(vectors[i].iov_len, LINK_WINDOW + 1);
	return total;
}

static void copy(enum ring_direction direction, uint8_t *ring, uint64_t offset, const struct iovec *vectors,
		 size_t count, size_t length)
{
	for (size_t i = 0; i < count && length; i++) {
		for (size_t done = 0, piece; length && done < vectors[i].iov_len; done += piece) {
			uint8_t *inside = ring + offset % LINK_WINDOW, *outside = (uint8_t *)vectors[i].iov_base + done;

			piece = least(least(length, vectors[i].iov_len - done), LINK_WINDOW - offset % LINK_WINDOW);
			if (direction == INTO_RING)
				memcpy(inside, outside, piece);
			else
				memcpy(outside, inside, piece);
			offset += piece;
			length -= piece;
		}
	}
}

/* Bytes that wait for credits leave only through progress. */
static ssize_t send_locked(struct rstream_connection *connection, const struct iovec *vectors, size_t count,
			   uint64_t flags)
{
	struct endpoint *endpoint = &connection->endpoint;
	size_t wanted = flags & FI_PEEK ? LINK_WINDOW : total_length(vectors, count);

	if (endpoint->state != LINK_UP || data_room(endpoint) < wanted ||
	    endpoint->window.sent != endpoint->window.written)
		engine_progress(connection->fabric, endpoint->state != LINK_UP || !data_room(endpoint));
	if (endpoint->state > LINK_UP || endpoint->window.leaving)
		return endpoint->window.leaving || endpoint->window.peer_has_left ? -FI_ESHUTDOWN : -FI_ECONNRESET;

	size_t length = endpoint->state == LINK_UP ? least(wanted, data_room(endpoint)) : 0;

	connection->wants_room = flags & FI_PEEK ? !length : length < wanted;
	if (length < wanted && (!length || flags & ALL_OR_NOTHING))
		return -FI_EAGAIN;
	if (!(flags & FI_PEEK)) {
		copy(INTO_RING, endpoint->rings->tx, endpoint->window.written, vectors, count, length);
		endpoint->window.written += length;
		transfer_flush(endpoint);
	}
	return length;
}

static ssize_t receive_locked(struct rstream_connection *connection, const struct iovec *vectors, size_t count,
			      uint64_t flags)
{
	struct endpoint *endpoint = &connection->endpoint;

	if (!data_unread(endpoint))
		engine_progress(connection->fabric, false);
	if (!data_unread(endpoint))
		engine_progress(connection->fabric, true);
	if (!data_unread(endpoint) && endpoint->state <= LINK_UP)
		return -FI_EAGAIN;
	if (!data_unread(endpoint))
		return endpoint->window.peer_has_left || endpoint->window.has_left ? 0 : -FI_ECONNRESET;

	size_t length = least(total_length(vectors, count), data_unread(endpoint));

	copy(OUT_OF_RING, endpoint->rings->rx, endpoint->consumed, vectors, count, length);
	if (!(flags & FI_PEEK)) {
		endpoint->consumed += length;
		transfer_flush(endpoint);
	}
	return length;
}

static ssize_t move(enum ring_direction direction, struct fid_ep *fid, const struct iovec *vectors, size_t count,
		    uint64_t flags)
{
	struct rstream_connection *connection = container_of(fid, struct rstream_connection, fid);
	ssize_t result = -FI_ENOTCONN;

	pthread_mutex_lock(&connection->fabric->lock);
	if (connection->carrier)
		result = (direction == INTO_RING ? send_locked : receive_locked)(connection, vectors, count, flags);
	pthread_mutex_unlock(&connection->fabric->lock);
	return result;
}

static ssize_t move_message(enum ring_direction direction, struct fid_ep *fid, const struct fi_msg *message,
			    uint64_t flags)
{
	if (flags & ~(FI_PEEK | FI_MORE | FI_INJECT))
		return -FI_EBADFLAGS;
	return move(direction, fid, message->msg_iov, message->iov_count, flags);
}

static ssize_t send_message(struct fid_ep *fid, const struct fi_msg *message, uint64_t flags)
{
	return move_message(INTO_RING, fid, message, flags);
}

static ssize_t receive_message(struct fid_ep *fid, const struct fi_msg *message, uint64_t flags)
{
	return move_message(OUT_OF_RING, fid, message, flags);
}

static ssize_t send_vectors(struct fid_ep *fid, const struct iovec *vectors, void **descriptors, size_t count,
			    fi_addr_t peer, void *context)
{
	(void)descriptors, (void)peer, (void)context;
	return move(INTO_RING, fid, vectors, count, 0);
}

static ssize_t receive_vectors(struct fid_ep *fid, const struct iovec *vectors, void **descriptors, size_t count,
			       fi_addr_t peer, void *context)
{
	(void)descriptors, (void)peer, (void)context;
	return move(OUT_OF_RING, fid, vectors, count, 0);
}

static ssize_t send_buffer(struct fid_ep *fid, const void *buffer, size_t length, void *descriptor, fi_addr_t peer,
			   void *context)
{
	return send_vectors(fid, &(struct iovec){ (void *)buffer, length }, &descriptor, 1, peer, context);
}

static ssize_t receive_buffer(struct fid_ep *fid, void *buffer, size_t length, void *descriptor, fi_addr_t peer,
			      void *context)
{
	return receive_vectors(fid, &(struct iovec){ buffer, length }, &descriptor, 1, peer, context);
}

static ssize_t inject(struct fid_ep *fid, const void *buffer, size_t length, fi_addr_t peer)
{
	(void)peer;
	if (length > LINK_WINDOW / 2)
		return -FI_EMSGSIZE;
	return move(INTO_RING, fid, &(struct iovec){ (void *)buffer, length }, 1, ALL_OR_NOTHING);
}

struct fi_ops_msg data_operations = {
	.size = sizeof data_operations,
	.recv = receive_buffer,
	.recvv = receive_vectors,
	.recvmsg = receive_message,
	.send = send_buffer,
	.sendv = send_vectors,
	.sendmsg = send_message,
	.inject = inject,
	UNSUPPORTED(fi_ops_msg, senddata),
	UNSUPPORTED(fi_ops_msg, injectdata),
};
