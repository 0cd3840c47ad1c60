/* What an end's main thread does to a stream while other threads use it. On TCP, none of it harms a byte. */
#include "tests/random/threaded/end.h"

enum { SIGNALS_IN_A_ROW = 3 };

static void send_signal(struct worker *worker, unsigned way)
{
	/* The sanitizers put signals off, and merge them. */
	if (way != SIGNAL_QUEUES)
		pthread_kill(worker->thread, SIGNAL_OF(way));
	else if (!SANITIZED)
		pthread_sigqueue(worker->thread, SIGNAL_OF(way),
				 (union sigval){ .sival_int = ++worker->signals_queued });
}

static void send_signals(struct side *side, unsigned way)
{
	for (unsigned i = 0; i < side->worker_count * SIGNALS_IN_A_ROW; i++)
		send_signal(&side->workers[i / SIGNALS_IN_A_ROW], way);
}

void cover(int fd)
{
	int file = MUST(open("/", O_PATH | O_CLOEXEC));

	MUST(dup3(file, fd, O_CLOEXEC));
	MUST(close(file));
}

static void duplicate(struct side *side, unsigned way)
{
	int old = side->fd, copy = MUST(fcntl(old, F_DUPFD_CLOEXEC, old + 1));

	if (way == DUPLICATE_OVER_ITSELF)
		MUST(dup3(copy, old, O_CLOEXEC));
	if (way == DUPLICATE_OVER_ITSELF || way == DUPLICATE_AND_CLOSE_COPY) {
		MUST(close(copy));
		return;
	}
	side->fd = copy;
	if (way == DUPLICATE_AND_COVER)
		cover(old);
	MUST(close(old));
}

static void fork_child(const struct side *side, unsigned way)
{
	pid_t child = fork_tied();

	if (child) {
		CHECK(reap(child) == 0);
		return;
	}
	if (way == FORK_CLOSES)
		MUST(close(side->fd));
	if (way == FORK_WRITES && board->plan.streams[side->stream].from[me].writers)
		write_aside(side, LANE_OF_CHILD);
	if (way == FORK_READS)
		read_aside(side);
	_exit(0);
}

/* The file exists and may be run, so only the kernel can tell that the call fails. */
static void fail_to_exec(void)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", board_descriptor);
	CHECK(execv(path, (char *[]){ "board", NULL }) == -1);
}

static void pass_to_self(int fd)
{
	int ends[2];

	MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
	send_descriptor(ends[0], fd);
	MUST(close(receive_descriptor(ends[1])));
	MUST(close(ends[0]));
	MUST(close(ends[1]));
}

static void nest(int fd)
{
	int inner = MUST(epoll_create1(EPOLL_CLOEXEC)), outer = MUST(epoll_create1(EPOLL_CLOEXEC));

	MUST(epoll_ctl(inner, EPOLL_CTL_ADD, fd, &(struct epoll_event){ .events = EPOLLIN }));
	MUST(epoll_ctl(outer, EPOLL_CTL_ADD, inner, &(struct epoll_event){ .events = EPOLLIN }));
	MUST(close(outer));
	MUST(close(inner));
}

void escape(const struct side *side, unsigned way)
{
	int fd = side->fd;

	if (way == ESCAPE_PASSES)
		pass_to_self(fd);
	if (way == ESCAPE_NESTS)
		nest(fd);
	if (way == ESCAPE_SETS_ASYNC)
		MUST(fcntl(fd, F_SETFL, MUST(fcntl(fd, F_GETFL)) | O_ASYNC));
	if (way == ESCAPE_OPENS_FILE) {
		FILE *file = fdopen(MUST(fcntl(fd, F_DUPFD_CLOEXEC, 0)), "r+");

		CHECK(file && fclose(file) == 0);
	}
}

void await_upgrade(int fd, uint64_t deadline)
{
	for (unsigned tries = 1;
	     path_of(fd) == PATH_KERNEL && reason_of(fd) == REASON_UPGRADING && clock_left(deadline); tries++)
		pause_for(least(tries, 20) * 100 * MICROSECOND);
}

void act_on(struct side *side, const struct act *act)
{
	switch (act->kind) {
	case ACT_SIGNAL:
		return send_signals(side, act->way);
	case ACT_DUPLICATE:
		return duplicate(side, act->way);
	case ACT_HAND_BACK:
		return force_hand_back(side->fd);
	case ACT_FORK:
		return fork_child(side, act->way);
	case ACT_ESCAPE:
		return escape(side, act->way);
	case ACT_PROCESS:
		if (act->way == PROCESS_FAILS_EXEC)
			fail_to_exec();
		else
			MUST(setgid(getgid()));
		return;
	default:
		force_busy(side->fd);
	}
}
