/* One end: streams the pattern until it is told to stop, and checks all that it reads. */

#include "tests/random/faults/faults.h"

static struct board *board;
static struct report *streams;
static struct requests *requests;
static unsigned me;
static int board_descriptor;

/* Each stream begins elsewhere in the pattern, so that one's bytes show in another. */
static uint64_t origin_of(const struct report *self)
{
	return (self - streams) * UINT64_C(4099);
}

/* A call that the kernel had no memory for has done nothing, and may be made again. */
static bool is_final(struct report *self, ssize_t result)
{
	int none = 0;

	if (result >= 0 || errno == EAGAIN || errno == EINTR || errno == ENOMEM || errno == ENOBUFS)
		return false;
	atomic_compare_exchange_strong(&self->error, &none, errno);
	return true;
}

static void obey_path_requests(struct report *self, uint64_t *dice)
{
	if (atomic_exchange(&self->hand_back, false))
		force_hand_back(self->fd);
	else if (random_below(dice, 16) == 0 && path_of(self->fd) == PATH_KERNEL)
		force_busy(self->fd);
}

static void write_some(struct report *self, uint64_t *dice)
{
	size_t length = random_size(dice, board->plan.largest);

	if (requests->stop_writing || !board->plan.writes[me]) {
		/* A one-way round leaves the other direction open, as most programs do. */
		if (board->plan.writes[me])
			shutdown(self->fd, SHUT_WR);
		self->write_over = true;
		return;
	}
	self->offered = self->written + length;
	ssize_t result = write_by(random_below(dice, BY_SENDMMSG), self->fd, origin_of(self) + self->written, length);

	self->written += result > 0 ? result : 0;
	self->offered = self->written;
	self->write_over = is_final(self, result);
	obey_path_requests(self, dice);
	/* While libfabric loads, a stream at full speed would only take its time away. */
	if (!self->went_fast && !board->reports[!me][self - streams].went_fast && self->written > 1 << 20)
		pause_for(200 * MICROSECOND);
}

static void read_some(struct report *self, uint64_t *dice)
{
	static uint8_t buffers[MOST_STREAMS][PATTERN_SPAN];
	uint8_t *bytes = buffers[self - streams];
	ssize_t result =
		read_by(random_below(dice, BY_DONTWAIT), self->fd, bytes, random_size(dice, board->plan.largest));

	self->read_over = result == 0 || is_final(self, result);
	if (result <= 0)
		return;
	if (memcmp(bytes, pattern_at(origin_of(self) + self->received), result) != 0)
		self->wrong_bytes = self->read_over = true;
	self->received += result;
	if (!self->went_fast && self->received > kernel_consumed(self->fd))
		self->went_fast = true;
	obey_path_requests(self, dice);
	if (random_below(dice, 200) == 0)
		pause_for(random_size(dice, 1000) * MICROSECOND);
}

static void *keep_writing(void *argument)
{
	struct report *self = argument;

	for (uint64_t dice = ~board->plan.dice + me + origin_of(self); !self->write_over;)
		write_some(self, &dice);
	return NULL;
}

static void *keep_reading(void *argument)
{
	struct report *self = argument;

	for (uint64_t dice = board->plan.dice + me + origin_of(self); !self->read_over;)
		read_some(self, &dice);
	return NULL;
}

static void stream_with_threads(void)
{
	pthread_t threads[2 * MOST_STREAMS];
	unsigned count = 0;

	for (unsigned i = 0; i < board->plan.streams; i++) {
		CHECK(pthread_create(&threads[count++], NULL, keep_writing, &streams[i]) == 0);
		if (i)
			CHECK(pthread_create(&threads[count++], NULL, keep_reading, &streams[i]) == 0);
	}
	word_set(&board->connected[me], board->started);
	keep_reading(streams);
	while (count)
		CHECK(pthread_join(threads[--count], NULL) == 0);
}

static _Noreturn void exec_again(void)
{
	for (unsigned i = 0; i < board->plan.streams; i++)
		MUST(fcntl(streams[i].fd, F_SETFD, 0));
	exec_end(requests->exec_plain ? NULL : getenv("LD_PRELOAD"), "resume", board_descriptor, me);
}

/* False when every stream is over. */
static bool list_interests(struct pollfd *entries)
{
	bool any = false;

	for (unsigned i = 0; i < board->plan.streams; i++) {
		short events = (streams[i].read_over ? 0 : POLLIN) | (streams[i].write_over ? 0 : POLLOUT);

		entries[i] = (struct pollfd){ events ? streams[i].fd : -1, events, 0 };
		any |= events;
	}
	return any;
}

static void stream_with_poll(void)
{
	uint64_t dice = board->plan.dice + me;
	struct pollfd entries[MOST_STREAMS] = { 0 };

	for (unsigned i = 0; i < board->plan.streams; i++)
		set_nonblocking(streams[i].fd, true);
	word_set(&board->connected[me], board->started);
	while (list_interests(entries)) {
		if (atomic_exchange(&requests->exec, false))
			exec_again();
		poll(entries, board->plan.streams, -1);
		for (unsigned i = 0; i < board->plan.streams; i++) {
			if (!streams[i].write_over && entries[i].revents & ~POLLIN)
				write_some(&streams[i], &dice);
			if (!streams[i].read_over && entries[i].revents & ~POLLOUT)
				read_some(&streams[i], &dice);
		}
	}
}

static void play_round(bool resume)
{
	for (unsigned i = 0; !resume && i < board->plan.streams; i++) {
		streams[i].fd = me ? dial(FAMILY_IPV4, board->port) : answer(board->listener);
		streams[i].read_over = !board->plan.writes[!me];
	}
	if (board->plan.threaded)
		stream_with_threads();
	else
		stream_with_poll();
	for (unsigned i = 0; i < board->plan.streams; i++)
		close(streams[i].fd);
	word_set(&board->finished[me], board->started);
}

void end_main(int board_fd, unsigned end, bool resume)
{
	board_descriptor = board_fd;
	board = shared_map(board_fd, sizeof(*board));
	me = end;
	streams = board->reports[me];
	requests = &board->requests[me];
	signal(SIGPIPE, SIG_IGN);
	for (;; resume = false) {
		word_await(&board->started, board->finished[me] + 1, NEVER);
		play_round(resume);
	}
}
