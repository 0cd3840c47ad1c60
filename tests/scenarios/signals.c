/* signal(7): interruption and restart, masks, and handlers that do I/O or never return. */
#include <setjmp.h>
#include <sys/select.h>
#include <sys/signalfd.h>

#include "tests/scenarios/scenario.h"

static _Atomic int handled;
static int stream;
static sigjmp_buf landing;
static uint8_t bytes[1 << 16];

static void count(int number)
{
	(void)number;
	handled++;
}

static sigset_t set_of(int number)
{
	sigset_t set;

	sigemptyset(&set);
	sigaddset(&set, number);
	return set;
}

static void block(int number)
{
	sigset_t set = set_of(number);

	MUST(sigprocmask(SIG_BLOCK, &set, NULL));
}

static void write_a_byte(int number)
{
	int error = errno;

	(void)number;
	CHECK(write(stream, "h", 1) == 1);
	handled++;
	errno = error;
}

static void count_both_kinds(int fd)
{
	int counts[2] = { 0, 0 };

	for (ssize_t length; (length = MUST(read(fd, bytes, sizeof(bytes))));)
		while (length--)
			counts[bytes[length] == 'h']++;
	MUST(write(fd, counts, sizeof(counts)));
}

SCENARIO(handler_writes_while_the_program_does)
{
	int counts[2], written = 0;

	stream = open_stream(count_both_kinds);
	handle(SIGALRM, write_a_byte, SA_RESTART);
	tick(100);
	for (; handled < 300; written++)
		CHECK(write(stream, "m", 1) == 1);
	block(SIGALRM);
	MUST(shutdown(stream, SHUT_WR));
	CHECK(recv(stream, counts, sizeof(counts), MSG_WAITALL) == sizeof(counts));
	CHECK(counts[0] == written && counts[1] == handled);
}

SCENARIO(handler_writes_what_a_blocked_read_waits_for)
{
	stream = open_stream(NULL);
	handle(SIGALRM, write_a_byte, SA_RESTART);
	ualarm(20000, 0);
	CHECK(read(stream, bytes, 10) == 1 && bytes[0] == 'h');
	finish(stream);
}

static void close_stream(int number)
{
	(void)number;
	close(stream);
}

SCENARIO(handler_closes_the_stream_under_a_blocked_read)
{
	stream = open_stream(NULL);
	handle(SIGALRM, close_stream, SA_RESTART);
	ualarm(20000, 0);
	FAILS(read(stream, bytes, 1), EBADF);
	CHECK(reap(peer) == 0);
}

static void jump_out(int number)
{
	siglongjmp(landing, number);
}

SCENARIO(siglongjmp_out_of_each_blocked_call)
{
	stream = open_stream(NULL);
	handle(SIGALRM, jump_out, 0);
	for (volatile int way = 0; way < WAIT_WAYS; way++) {
		static struct waiter waiter;

		waiter = waiter_open(way, stream, POLLIN);
		if (!sigsetjmp(landing, 1)) {
			ualarm(3000, 0);
			waiter_wait(&waiter, PATIENCE);
			fail("read gave %zd", read(stream, bytes, 1));
		}
		waiter_close(&waiter);
		expect_fast(stream);
	}
	/* The stream must really close, although those calls never returned. */
	close(stream);
	CHECK(reap(peer) == 0);
}

static void expect_whole_records(int fd)
{
	for (ssize_t length; (length = recv(fd, bytes, 10, MSG_WAITALL));)
		CHECK(length == 10 && memcmp(bytes, "0123456789", 10) == 0);
}

SCENARIO(siglongjmp_out_of_busy_writes)
{
	static int jumps;

	skip_if_sanitized();
	stream = open_stream(expect_whole_records);
	handle(SIGALRM, jump_out, 0);
	sigsetjmp(landing, 1);
	if (jumps++ < 100) {
		ualarm(50, 0);
		for (int i = 0; i < 100; i++)
			CHECK(write(stream, "0123456789", 10) == 10);
		for (;;)
			pause();
	}
	finish(stream);
}

static void exit_in_handler(int number)
{
	(void)number;
	exit(0);
}

static void send_and_block(int fd)
{
	handle(SIGALRM, exit_in_handler, 0);
	send_pattern(fd, LOAD);
	ualarm(5000, 0);
	fail("read gave %zd", read(fd, bytes, 1));
}

SCENARIO(handler_exits_under_a_blocked_read)
{
	int fd = open_stream(send_and_block);

	CHECK(reap(peer) == 0);
	expect_pattern(fd, LOAD);
	expect_end(fd);
}

SCENARIO(waits_and_timed_reads_are_never_restarted)
{
	int fd = open_stream(NULL), set = MUST(epoll_create1(0));
	fd_set readable = { 0 };

	FD_SET(fd, &readable);
	MUST(watch(set, EPOLL_CTL_ADD, fd, EPOLLIN));
	MUST(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ 100, 0 }, sizeof(struct timeval)));
	handle(SIGALRM, count, SA_RESTART);
	tick(2000);
	FAILS(poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, -1), EINTR);
	FAILS(select(fd + 1, &readable, NULL, NULL, NULL), EINTR);
	CHECK(FD_ISSET(fd, &readable));
	FAILS(epoll_wait(set, &(struct epoll_event){ 0 }, 1, -1), EINTR);
	FAILS(read(fd, bytes, 1), EINTR);
}

SCENARIO(interrupted_waitall_returns_its_part)
{
	int fd = open_loaded();

	handle(SIGALRM, count, SA_RESTART);
	tick(2000);
	CHECK(recv(fd, bytes, LOAD + 1, MSG_WAITALL) == LOAD && memcmp(bytes, pattern_at(0), LOAD) == 0);
}

static void stop_and_count(int fd)
{
	uint64_t total = 0;

	raise(SIGSTOP);
	for (ssize_t length; (length = MUST(read(fd, bytes, sizeof(bytes)))); total += length)
		CHECK(memcmp(bytes, pattern_at(total), length) == 0);
	MUST(write(fd, &total, sizeof(total)));
}

SCENARIO(interrupted_write_returns_its_part)
{
	int fd = open_stream(stop_and_count);
	uint64_t total = 0, received;
	ssize_t length;

	MUST(waitpid(peer, NULL, WUNTRACED));
	handle(SIGALRM, count, 0);
	tick(2000);
	while ((length = write_by(BY_WRITE, fd, total, 100003)) > 0)
		total += length;
	CHECK(errno == EINTR && total > 0);
	tick(0);
	kill(peer, SIGCONT);
	MUST(shutdown(fd, SHUT_WR));
	CHECK(recv(fd, &received, sizeof(received), MSG_WAITALL) == sizeof(received) && received == total);
}

static int wait_with_mask(int way, int fd, int set, const sigset_t *mask, int milliseconds)
{
	struct timespec limit = clock_timespec(milliseconds * MILLISECOND);
	struct epoll_event event;
	fd_set readable = { 0 };

	FD_SET(fd, &readable);
	if (way == 0)
		return ppoll(&(struct pollfd){ fd, POLLIN, 0 }, 1, &limit, mask);
	if (way == 1)
		return pselect(fd + 1, &readable, NULL, NULL, &limit, mask);
	return way == 2 ? epoll_pwait(set, &event, 1, milliseconds, mask) : epoll_pwait2(set, &event, 1, &limit, mask);
}

SCENARIO(mask_of_a_wait_lets_a_pending_signal_in)
{
	int fd = open_stream(NULL), set = MUST(epoll_create1(0));
	sigset_t others = set_of(SIGUSR2);

	MUST(watch(set, EPOLL_CTL_ADD, fd, EPOLLIN));
	handle(SIGALRM, count, SA_RESTART);
	block(SIGALRM);
	for (int way = 0; way < 8; way++) {
		way < 4 ? raise(SIGALRM) : (int)ualarm(3000, 0);
		FAILS(wait_with_mask(way % 4, fd, set, &others, PATIENCE), EINTR);
		CHECK(handled == way + 1 && is_blocked(SIGALRM) && !is_blocked(SIGUSR2));
	}
}

SCENARIO(mask_of_a_wait_keeps_a_signal_out)
{
	int fd = open_stream(NULL), set = MUST(epoll_create1(0));
	sigset_t alarm_only = set_of(SIGALRM);

	MUST(watch(set, EPOLL_CTL_ADD, fd, EPOLLIN));
	handle(SIGALRM, count, 0);
	tick(1000);
	for (int way = 0; way < 4; way++) {
		int before = handled;

		CHECK(wait_with_mask(way, fd, set, &alarm_only, 20) == 0 && !is_blocked(SIGALRM));
		EVENTUALLY(handled > before);
	}
}

SCENARIO(blocked_signal_waits_for_signalfd_in_an_epoll_set)
{
	int fd = open_stream(NULL), set = MUST(epoll_create1(0));
	sigset_t wanted = set_of(SIGUSR1);
	int signals = MUST(signalfd(-1, &wanted, 0));
	struct signalfd_siginfo info;

	block(SIGUSR1);
	MUST(watch(set, EPOLL_CTL_ADD, fd, EPOLLRDHUP));
	MUST(watch(set, EPOLL_CTL_ADD, signals, EPOLLIN));
	load(fd);
	kill(getpid(), SIGUSR1);
	CHECK(ready(set, PATIENCE) == EPOLLIN && read(signals, &info, sizeof(info)) > 0 && info.ssi_signo == SIGUSR1);
	MUST(shutdown(fd, SHUT_WR));
	CHECK(ready(set, PATIENCE) & EPOLLRDHUP);
	expect_pattern(fd, LOAD);
}

SCENARIO(stops_and_ignored_signals_do_not_interrupt_a_read)
{
	int fd = open_stream(read_a_byte);

	await_sleep(peer);
	kill(peer, SIGWINCH);
	stop(peer);
	kill(peer, SIGCONT);
	await_sleep(peer);
	MUST(write(fd, "", 1));
	finish(fd);
}

static void check_order(int number, siginfo_t *info, void *context)
{
	CHECK(context && info->si_signo == number && info->si_code == SI_QUEUE && is_blocked(number));
	CHECK(is_blocked(SIGUSR2) && info->si_value.sival_int == handled++);
}

static void queue_signals(int target)
{
	for (int i = 0; i < 500; i++) {
		MUST(sigqueue(target, SIGRTMIN, (union sigval){ i }));
		if (i % 4 == 0)
			pause_for(20 * MICROSECOND);
	}
}

SCENARIO(queued_signals_keep_their_order_values_and_mask)
{
	struct sigaction action = { .sa_sigaction = check_order, .sa_flags = SA_SIGINFO | SA_RESTART };

	skip_if_sanitized();
	int fd = open_stream(NULL);

	action.sa_mask = set_of(SIGUSR2);
	MUST(sigaction(SIGRTMIN, &action, NULL));
	pid_t sender = in_child(queue_signals, getpid());

	while (handled < 500)
		round_trip(fd);
	CHECK(reap(sender) == 0 && !is_blocked(SIGRTMIN));
	finish(fd);
}

static char other_stack[1 << 18];

static void check_stack(int number)
{
	char *frame = __builtin_frame_address(0);

	CHECK(frame > other_stack && frame < other_stack + sizeof(other_stack) && !is_blocked(number));
	handled++;
}

SCENARIO(handler_flags_hold_in_a_blocked_read)
{
	struct sigaction now;

	skip_if_sanitized();
	int fd = open_stream(NULL);

	MUST(sigaltstack(&(stack_t){ other_stack, 0, sizeof(other_stack) }, NULL));
	handle(SIGALRM, check_stack, SA_ONSTACK | SA_NODEFER | SA_RESETHAND);
	CHECK(sigaction(SIGALRM, NULL, &now) == 0 && now.sa_handler == check_stack && !(now.sa_flags & SA_SIGINFO));
	ualarm(200000, 0);
	FAILS(read(fd, bytes, 1), EINTR);
	CHECK(handled == 1 && sigaction(SIGALRM, NULL, &now) == 0 && now.sa_handler == SIG_DFL);
	finish(fd);
}

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

SCENARIO(older_ways_to_install_a_handler)
{
	int fd = stream = open_stream(NULL);
	void (*volatile writer)(int) = write_a_byte;

	CHECK(signal(SIGALRM, count) == SIG_DFL && signal(SIGALRM, writer) == count);
	ualarm(10000, 0);
	CHECK(read(fd, bytes, 1) == 1);
	CHECK(sigset(SIGALRM, count) == write_a_byte && sysv_signal(SIGALRM, count) == count);
	CHECK(signal(SIGALRM, count) == count && siginterrupt(SIGALRM, 1) == 0);
	tick(2000);
	FAILS(read(fd, bytes, 1), EINTR);
}

static void send_urgent_on_request(int fd)
{
	read_a_byte(fd);
	CHECK(write(fd, "ab", 2) == 2 && send(fd, "!", 1, MSG_OOB) == 1);
	expect_end(fd);
}

SCENARIO(urgent_byte_raises_sigurg_and_marks_the_stream)
{
	int fd = open_stream(send_urgent_on_request);

	handle(SIGURG, count, SA_RESTART);
	MUST(fcntl(fd, F_SETOWN, getpid()));
	set_option(fd, SOL_SOCKET, SO_OOBINLINE, 1);
	MUST(write(fd, "", 1));
	EVENTUALLY(handled);
	await_queued(fd, 3);
	CHECK(sockatmark(fd) == 0 && read(fd, bytes, 9) == 2 && sockatmark(fd) == 1);
	CHECK(read(fd, bytes, 9) == 1 && bytes[0] == '!');
	finish(fd);
}
