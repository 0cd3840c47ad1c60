/* The two ends of a lane. */
#include <errno.h>

#include "rstream/base/clock.h"
#include "rstream/socket/iomap/iomap.h"

/* With the lock. Takes what has come of a request's bytes, from `done` on; those with no place are dropped. */
static ssize_t take_bytes(struct iomap *self, const struct iomap_request *request, size_t done,
			  struct iomap_reply *reply)
{
	size_t left = request->length - done, length = left;
	char *place = reply->outcome ? NULL : iomap_locate(&self->regions, request->offset + done, &length);
	int fd = iomap_lane(self, false);

	if (place) {
		/* Programs spin on the last byte, so it is stored after all the others. */
		length -= length == left && left > 1;
		atomic_thread_fence(memory_order_release);
		ssize_t taken = self->engine->recv(fd, place, length, MSG_DONTWAIT);

		reply->placed += taken > 0 ? taken : 0;
		if (taken >= 0 || errno != EFAULT)
			return taken;
	}
	reply->outcome = reply->outcome ?: place ? IOMAP_FAULT : IOMAP_UNMAPPED;
	char dropped[16 << 10];

	return self->engine->recv(fd, dropped, least(left, sizeof dropped), MSG_DONTWAIT);
}

/* The lock is never held in a wait, so a peer that stalls cannot hold up riounmap. */
static bool serve(struct iomap *self, const struct iomap_request *request)
{
	struct pollfd entry = { .fd = iomap_lane(self, false), .events = POLLIN };
	struct iomap_reply reply = { 0 };

	pthread_mutex_lock(&self->lock);
	bool going = iomap_is_open(self);

	for (size_t done = 0; going && done < request->length;) {
		ssize_t taken = take_bytes(self, request, done, &reply);

		if (taken > 0) {
			done += taken;
			continue;
		}
		going = taken < 0 && errno == EAGAIN;
		pthread_mutex_unlock(&self->lock);
		if (going)
			self->engine->poll(&entry, 1, -1);
		pthread_mutex_lock(&self->lock);
		going = going && iomap_is_open(self);
	}
	/* Under the lock, so that a program which sees the last byte and closes does not cut the reply off. */
	going = going &&
		self->engine->send(entry.fd, &reply, sizeof reply, MSG_DONTWAIT | MSG_NOSIGNAL) == sizeof reply;
	pthread_mutex_unlock(&self->lock);
	return going;
}

static bool receive_request(struct iomap *self, struct iomap_request *request)
{
	for (size_t done = 0; done < sizeof *request;) {
		ssize_t size =
			self->engine->recv(iomap_lane(self, false), (char *)request + done, sizeof *request - done, 0);

		if (size == 0 || (size < 0 && errno != EINTR))
			return false;
		done += size > 0 ? size : 0;
	}
	return iomap_request_is_valid(request);
}

void iomap_place(struct iomap *self)
{
	for (struct iomap_request request; receive_request(self, &request) && serve(self, &request);)
		continue;
	self->engine->shutdown(iomap_lane(self, false), SHUT_RDWR);
}

static bool may_wait_for_ever(const struct iomap *self, int flags)
{
	struct timeval timeout = { 0 };

	self->engine->getsockopt(self->fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, &(socklen_t){ sizeof timeout });
	return !(flags & MSG_DONTWAIT) && !(self->engine->fcntl(self->fd, F_GETFL, 0) & O_NONBLOCK) &&
	       !timeout.tv_sec && !timeout.tv_usec;
}

/* Sends or receives all of the parts. A signal does not end it, because half a request cannot be taken back. */
static int move_all(struct iomap *self, bool sending, struct iovec *parts, size_t count, int flags)
{
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = count };
	int fd = iomap_lane(self, true);

	for (uint64_t moved_at = clock_now(); parts[count - 1].iov_len;) {
		ssize_t moved = sending ? self->engine->sendmsg(fd, &message, MSG_NOSIGNAL)
					: self->engine->recv(fd, parts->iov_base, parts->iov_len, 0);

		if (moved == 0 || (moved < 0 && errno != EINTR && errno != EAGAIN))
			return moved < 0 && errno == EFAULT ? -EFAULT : -ECONNRESET;
		if (moved > 0)
			moved_at = clock_now();
		else if (!clock_left(moved_at + (IOMAP_PATIENCE_SECONDS - 1) * SECOND) &&
			 !may_wait_for_ever(self, flags))
			return -ETIMEDOUT;
		for (struct iovec *part = parts; moved > 0 && part < parts + count; part++) {
			size_t step = least(moved, part->iov_len);

			*part = (struct iovec){ (char *)part->iov_base + step, part->iov_len - step };
			moved -= step;
		}
	}
	return 0;
}

static int exchange(struct iomap *self, struct iomap_request request, const char *bytes, struct iomap_reply *reply,
		    int flags)
{
	struct iovec parts[] = { { &request, sizeof request }, { (char *)bytes, request.length } };
	int error = move_all(self, true, parts, 2, flags);

	/* The lane is still in step if a bad buffer was refused whole. */
	if (error == -EFAULT && parts[0].iov_len == sizeof request)
		return error;
	error = error ?: move_all(self, false, &(struct iovec){ reply, sizeof *reply }, 1, flags);
	error = error ?: iomap_reply_is_valid(reply, request.length) ? 0 : -EPROTO;
	if (error) {
		self->write_error = -ECONNRESET;
		self->engine->shutdown(iomap_lane(self, true), SHUT_RDWR);
	}
	return error;
}

long iomap_transmit(struct iomap *self, const char *bytes, size_t size, uint64_t offset, int flags)
{
	int error = self->write_error;
	size_t done = 0;

	while (!error && done < size) {
		struct iomap_request request = { offset + done, least(size - done, IOMAP_LONGEST_WRITE), 0 };
		struct iomap_reply reply = { 0 };

		error = exchange(self, request, bytes + done, &reply, flags);
		if (error)
			break;
		done += reply.placed;
		if (reply.outcome)
			error = reply.outcome == IOMAP_FAULT ? -EREMOTEIO : -ENXIO;
	}
	return done ? (long)done : error;
}
