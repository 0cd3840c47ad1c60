/* One end: streams the pattern until it is told to stop, and checks all that it reads. */
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/faults/faults.h"

static struct board *board;
static struct report *self;
static unsigned me;
static int board_descriptor;

/* A call that the kernel had no memory for has done nothing, and may be made again. */
static bool is_final(ssize_t result)
{
	int none = 0;

	if (result >= 0 || errno == EAGAIN || errno == EINTR || errno == ENOMEM || errno == ENOBUFS)
		return false;
	atomic_compare_exchange_strong(&self->error, &none, errno);
	return true;
}

static void obey_path_requests(uint64_t *dice)
{
	if (atomic_exchange(&self->hand_back, false))
		force_hand_back(self->fd);
	else if (random_below(dice, 16) == 0 && path_of(self->fd) == PATH_KERNEL)
		force_busy(self->fd);
}

static void write_some(uint64_t *dice)
{
	size_t length = random_size(dice, board->plan.largest);

	if (self->stop_writing || !board->plan.writes[me]) {
		/* A one-way round leaves the other direction open, as most programs do. */
		if (board->plan.writes[me])
			shutdown(self->fd, SHUT_WR);
		self->write_over = true;
		return;
	}
	self->offered = self->written + length;
	ssize_t result = write_by(random_below(dice, BY_SENDMMSG), self->fd, self->written, length);

	self->written += result > 0 ? result : 0;
	self->offered = self->written;
	self->write_over = is_final(result);
	obey_path_requests(dice);
	/* While libfabric loads, a stream at full speed would only take its time away. */
	if (!self->went_fast && !board->reports[!me].went_fast && self->written > 1 << 20)
		pause_for(200 * MICROSECOND);
}

static void read_some(uint64_t *dice)
{
	static uint8_t bytes[PATTERN_SPAN];
	ssize_t result =
		read_by(random_below(dice, BY_DONTWAIT), self->fd, bytes, random_size(dice, board->plan.largest));

	self->read_over = result == 0 || is_final(result);
	if (result <= 0)
		return;
	if (memcmp(bytes, pattern_at(self->received), result) != 0)
		self->wrong_bytes = self->read_over = true;
	self->received += result;
	if (!self->went_fast && self->received > kernel_consumed(self->fd))
		self->went_fast = true;
	obey_path_requests(dice);
	if (random_below(dice, 200) == 0)
		pause_for(random_size(dice, 1000) * MICROSECOND);
}

static void *keep_writing(void *argument)
{
	for (uint64_t dice = ~board->plan.dice + me; !self->write_over;)
		write_some(&dice);
	return argument;
}

static void stream_with_threads(void)
{
	pthread_t writer;

	CHECK(pthread_create(&writer, NULL, keep_writing, NULL) == 0);
	word_set(&board->connected[me], board->started);
	for (uint64_t dice = board->plan.dice + me; !self->read_over;)
		read_some(&dice);
	CHECK(pthread_join(writer, NULL) == 0);
}

static _Noreturn void exec_again(void)
{
	char number[16], end[2] = { '0' + me };

	snprintf(number, sizeof(number), "%d", board_descriptor);
	MUST(fcntl(self->fd, F_SETFD, 0));
	exec_self(self->exec_plain ? NULL : getenv("LD_PRELOAD"), (char *[]){ "faults", "resume", number, end, NULL });
}

static void stream_with_poll(void)
{
	uint64_t dice = board->plan.dice + me;

	set_nonblocking(self->fd, true);
	word_set(&board->connected[me], board->started);
	while (!self->read_over || !self->write_over) {
		struct pollfd entry = { self->fd, (self->read_over ? 0 : POLLIN) | (self->write_over ? 0 : POLLOUT),
					0 };

		if (atomic_exchange(&self->exec, false))
			exec_again();
		poll(&entry, 1, -1);
		if (!self->write_over && entry.revents & ~POLLIN)
			write_some(&dice);
		if (!self->read_over && entry.revents & ~POLLOUT)
			read_some(&dice);
	}
}

static void play_round(bool resume)
{
	if (!resume) {
		self->fd = me ? dial(FAMILY_IPV4, board->port) : answer(board->listener);
		self->read_over = !board->plan.writes[!me];
	}
	if (board->plan.threaded)
		stream_with_threads();
	else
		stream_with_poll();
	close(self->fd);
	word_set(&board->finished[me], board->started);
}

void end_main(int board_fd, unsigned end, bool resume)
{
	board_descriptor = board_fd;
	board = shared_map(board_fd, sizeof(*board));
	me = end;
	self = &board->reports[me];
	signal(SIGPIPE, SIG_IGN);
	for (;; resume = false) {
		word_await(&board->started, board->finished[me] + 1, NEVER);
		play_round(resume);
	}
}
