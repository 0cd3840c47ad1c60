/* Steps in which one end reads or writes. */
#include <sys/time.h>
#include <sys/uio.h>

#include "tests/random/differential/actor.h"

static uint8_t buffer[PATTERN_SPAN];

static void check_bytes(const struct view *view, ssize_t length)
{
	if (length > 0 && memcmp(buffer, pattern_at(view->near->consumed), length) != 0)
		give_up("wrong bytes in %zd from offset %" PRIu64, length, view->near->consumed);
}

ssize_t take(const struct view *view, enum read_way way, size_t length)
{
	uint64_t before = board->compare ? kernel_consumed(view->fd) : 0;
	ssize_t result = read_by(way, view->fd, buffer, length);

	if (result <= 0)
		return result;
	check_bytes(view, result);
	view->near->consumed += result;
	if (board->compare) {
		uint64_t slow = least(kernel_consumed(view->fd) - before, result);

		board->tally.reads++;
		board->tally.fast_reads += !slow;
		board->tally.bytes += result;
		board->tally.fast_bytes += result - slow;
	}
	return result;
}

/* Bytes that nobody will ever read are answered with an RST. */
static bool refuses_bytes(const struct side *side)
{
	return !side->open || (side->shut_read && side->shut_write);
}

ssize_t give(const struct view *view, enum write_way way, size_t length)
{
	bool refused = refuses_bytes(view->far);
	ssize_t result = write_by(way, view->fd, view->near->sent, length);

	if (result > 0 && refused)
		view->near->reset = view->far->reset = true;
	else if (result > 0)
		view->near->sent += result;
	return result;
}

void await(struct waiter *waiter)
{
	if (!waiter_wait(waiter, board->patience))
		give_up("%s was never woken", wait_ways[waiter->way]);
}

/* Like nginx, it takes a short read to mean that the next byte brings a new edge. */
void take_all(const struct view *view, enum read_way way, struct waiter *waiter, uint64_t length, uint64_t dice)
{
	bool drained = waiter->way != BY_EDGE && dice & 1;

	if (way == BY_DONTWAIT && waiter->way == BY_BLOCKING)
		way = BY_RECV;
	while (length) {
		ssize_t wanted = least(length, length / 8 + random_size(&dice, PATTERN_SPAN / 2));

		wanted = least(wanted, PATTERN_SPAN);
		if (drained)
			await(waiter);
		ssize_t result = take(view, way, wanted);

		if (result == 0 || (result < 0 && (errno != EAGAIN || waiter->way == BY_BLOCKING)))
			give_up("%s gave %zd (%m) with %" PRIu64 " bytes to come", read_ways[way], result, length);
		drained = result < (way == BY_SPLICE_IN ? 0 : wanted);
		length -= result > 0 ? result : 0;
	}
}

void step_write(const struct step *step)
{
	struct view view;

	if (!view_of(step, &view))
		return;
	size_t length = least(step->size, MAX_UNREAD - (view.near->sent - view.far->consumed));
	enum write_way way = step->way;

	/* The RST would race with the rest of a longer write. */
	if (refuses_bytes(view.far)) {
		length = least(length, 1000);
		way = way >= BY_SENDMMSG ? BY_WRITE : way;
	}
	if (view.near->reset || !view.far->open || !step->eager)
		settle(&view);
	if (length)
		note_result(give(&view, way, length));
}

static bool would_block(const struct view *view)
{
	return !unread(view) && !finished(view) && !view->near->reset && !view->near->shut_read &&
	       !view->near->nonblocking;
}

void step_read(const struct step *step)
{
	struct view view;

	if (!view_of(step, &view))
		return;
	size_t length = least(step->size, unread(&view));

	/* After shutdown(SHUT_RD), a read does not wait for bytes that are on their way. */
	if (!step->eager || !length || view.near->reset || view.near->shut_read)
		settle(&view);
	if (length && (step->way == BY_SPLICE_IN || (step->eager && !view.near->reset))) {
		struct waiter waiter = waiter_open(step->dice % WAIT_WAYS, view.fd, POLLIN);

		take_all(&view, step->way, &waiter, length, step->dice >> 8);
		note("%zu by %s", length, wait_ways[waiter.way]);
		waiter_close(&waiter);
	} else {
		note_result(take(&view, would_block(&view) ? BY_DONTWAIT : step->way, step->size));
	}
}

void step_peek(const struct step *step)
{
	static const int ways[] = { MSG_PEEK, MSG_WAITALL, MSG_PEEK | MSG_WAITALL };
	int flags = ways[step->way];
	struct view view;

	if (!view_of(step, &view))
		return;
	bool waits = flags & MSG_WAITALL && step->size <= unread(&view) && !view.near->nonblocking;

	if (!step->eager || !waits || view.near->reset || view.near->shut_read)
		settle(&view);
	ssize_t result = recv(view.fd, buffer, step->size, waits ? flags : flags | MSG_DONTWAIT);

	note_result(result);
	check_bytes(&view, result);
	if (result > 0 && !(flags & MSG_PEEK))
		view.near->consumed += result;
}

static ssize_t transfer_nothing(int fd, unsigned way)
{
	struct iovec nothing = { buffer, 0 };

	switch (way) {
	case 0:
		return read(fd, buffer, 0);
	case 1:
		return recv(fd, buffer, 0, MSG_DONTWAIT);
	case 2:
		return write(fd, buffer, 0);
	case 3:
		return send(fd, buffer, 0, 0);
	case 4:
		return readv(fd, &nothing, 1);
	default:
		return writev(fd, &nothing, 1);
	}
}

void step_empty(const struct step *step)
{
	struct view view;

	if (!view_of(step, &view))
		return;
	settle(&view);
	note_result(transfer_nothing(view.fd, step->way));
}

void step_queued(const struct step *step)
{
	struct view view;
	int queued = -1;

	if (!view_of(step, &view))
		return;
	settle(&view);
	note_result(ioctl(view.fd, FIONREAD, &queued));
	note("%d", queued);
}

void step_low_water(const struct step *step)
{
	struct view view;

	if (!view_of(step, &view))
		return;
	struct pollfd entry = { view.fd, POLLIN, 0 };

	settle(&view);
	set_option(view.fd, SOL_SOCKET, SO_RCVLOWAT, step->eager ? unread(&view) + step->dice % 2 : step->size);
	settle(&view);
	note_result(poll(&entry, 1, 0));
	set_option(view.fd, SOL_SOCKET, SO_RCVLOWAT, 1);
}

/* The timer repeats, because its first signal may come before the call sleeps. */
void step_interrupt(const struct step *step)
{
	struct timeval period = { 0, 100 + step->dice % 200 };
	struct view view;
	fd_set set;

	if (!view_of(step, &view) || !would_block(&view))
		return;
	FD_ZERO(&set);
	FD_SET(view.fd, &set);
	MUST(setitimer(ITIMER_REAL, &(struct itimerval){ period, period }, NULL));
	long result = step->way == 0   ? read(view.fd, buffer, 1)
		      : step->way == 1 ? poll(&(struct pollfd){ view.fd, POLLIN, 0 }, 1, -1)
				       : select(view.fd + 1, &set, NULL, NULL, NULL);

	MUST(setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL));
	note_result(result);
}
