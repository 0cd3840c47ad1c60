/* One end: an ordinary event loop, which answers each piece with another and checks all that it reads. */
#include <arpa/inet.h>
#include <netinet/tcp.h>

#include "tests/random/mass/mass.h"

static struct mass_board *board;
static const struct mass_plan *plan;
static struct mass_end *self;
static int fds[MASS_STREAMS], set;
static unsigned open_streams;
static uint64_t dice;

/* Each stream begins elsewhere in the pattern, so that one's bytes show in another. */
static const uint8_t *bytes_of(unsigned index, uint64_t offset)
{
	return pattern_at(index * UINT64_C(4099) + offset);
}

static void set_timeouts(int fd)
{
	if (plan->user_timeout)
		set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, plan->user_timeout);
	if (plan->keep_alive)
		keep_alive(fd, 1, 1, 4);
}

static void connect_all(enum host host)
{
	struct sockaddr_in address = { AF_INET, htons(plan->port), { inet_addr(SERVER_ADDRESS) }, { 0 } };
	int listener = -1;

	if (host == SERVER) {
		listener = MUST(socket(AF_INET, SOCK_STREAM, 0));
		set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
		MUST(bind(listener, (struct sockaddr *)&address, sizeof(address)));
		MUST(listen(listener, SOMAXCONN));
	}
	for (unsigned i = 0; i < plan->streams; i++) {
		/* The client keeps close behind, so that the queue never overflows and both ends count alike. */
		if (host == SERVER) {
			word_set(&board->listening, i + 64);
			fds[i] = MUST(accept(listener, NULL, NULL));
		} else {
			word_await(&board->listening, i + 1, NEVER);
			fds[i] = MUST(socket(AF_INET, SOCK_STREAM, 0));
			MUST(connect(fds[i], (struct sockaddr *)&address, sizeof(address)));
		}
		set_option(fds[i], IPPROTO_TCP, TCP_NODELAY, 1);
		set_timeouts(fds[i]);
		MUST(epoll_ctl(set, EPOLL_CTL_ADD, fds[i], &(struct epoll_event){ EPOLLIN, { .u32 = i } }));
	}
	open_streams = plan->streams;
}

/* It blocks, but TCP always has room for it. */
static void write_piece(unsigned index, unsigned largest)
{
	struct mass_stream *stream = &self->streams[index];

	stream->offered = stream->written + random_size(&dice, largest);
	while (stream->written < stream->offered && !stream->error) {
		ssize_t result = write(fds[index], bytes_of(index, stream->written), stream->offered - stream->written);

		if (result >= 0)
			stream->written += result;
		else if (errno != EINTR)
			stream->error = errno;
	}
}

static void read_piece(unsigned index, bool answers)
{
	static uint8_t bytes[LONGEST_PIECE];
	struct mass_stream *stream = &self->streams[index];
	ssize_t result = recv(fds[index], bytes, sizeof(bytes), MSG_DONTWAIT);

	if (result < 0 && (errno == EAGAIN || errno == EINTR))
		return;
	if (result <= 0) {
		stream->error = stream->error ?: result ? errno : 0;
		stream->reason = result ? reason_of(fds[index]) : REASON_NONE;
		stream->ended = true;
		close(fds[index]);
		open_streams--;
		return;
	}
	stream->wrong_bytes |= memcmp(bytes, bytes_of(index, stream->received), result) != 0;
	stream->received += result;
	if (!answers)
		return;
	if (!stream->fast && stream->received > kernel_consumed(fds[index])) {
		stream->fast = true;
		self->fast++;
	}
	write_piece(index, plan->piece);
}

static void serve(bool answers)
{
	static struct epoll_event events[MASS_STREAMS];
	int count = epoll_wait(set, events, plan->streams, 2);

	for (int i = 0; i < count; i++)
		read_piece(events[i].data.u32, answers);
	if (answers)
		pause_for(board->slowly ? 20 * MILLISECOND : MILLISECOND);
}

static void fill_table(void)
{
	while (socket(AF_INET, SOCK_STREAM, 0) >= 0)
		continue;
	CHECK(errno == EMFILE);
}

static void end_stream(unsigned index, enum close_way way)
{
	self->streams[index].closing = true;
	if (way == CLOSE_EACH)
		close(fds[index]);
	else
		shutdown(fds[index], SHUT_WR);
	self->streams[index].closing = false;
}

static void write_last(void)
{
	for (unsigned i = 0; i < plan->streams; i++) {
		if (!self->streams[i].ended) {
			write_piece(i, plan->last_piece);
			if (plan->close_way != CLOSE_NOT)
				end_stream(i, plan->close_way);
		}
		word_add(&self->last_writes);
	}
}

static void leave(void)
{
	self->exiting = plan->exit_way == WAY_EXIT || plan->exit_way == WAY_QUICK_EXIT;
	switch (plan->exit_way) {
	case WAY_EXIT:
		exit(0);
	case WAY_QUICK_EXIT:
		_exit(0);
	case WAY_KILL:
		raise(SIGKILL);
		break;
	case WAY_ABORT:
		prctl(PR_SET_DUMPABLE, 0);
		signal(SIGABRT, SIG_DFL);
		abort();
	case WAY_STOP:
		raise(SIGSTOP);
		break;
	default:
		break;
	}
	for (unsigned i = 0; i < plan->streams && plan->close_way == CLOSE_NOT; i++)
		if (!self->streams[i].ended)
			end_stream(i, CLOSE_EACH);
}

void mass_end_main(int board_fd, enum host host)
{
	board = shared_map(board_fd, sizeof(*board));
	plan = &board->plan;
	self = &board->ends[host];
	dice = plan->dice + host;
	set = MUST(epoll_create1(0));
	signal(SIGPIPE, SIG_IGN);
	connect_all(host);
	for (unsigned i = 0; i < plan->streams; i++) {
		force_busy(fds[i]);
		if (host == CLIENT)
			write_piece(i, plan->piece);
	}
	for (enum step step; (step = board->step) < STEP_LAST; serve(step < STEP_QUIET)) {
		if (step == self->step)
			continue;
		if (step == STEP_FILL_TABLE && host == plan->filler)
			fill_table();
		word_set(&self->step, step);
	}
	if (host == plan->writer) {
		write_last();
		leave();
	}
	while (host != plan->writer && open_streams)
		serve(false);
	word_set(&self->step, STEP_LAST);
	for (;;)
		pause();
}
