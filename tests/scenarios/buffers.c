/* The program's buffers, corks and timeouts, as the kernel treats them. */
#include <setjmp.h>
#include <spawn.h>
#include <sys/sendfile.h>

#include "tests/scenarios/samples.h"

enum { HEAD = 20, BODY = 100, SEGMENT = 30000, LARGE = 1 << 20 };

/* A mapping of the pattern, whose file has shrunk to `left` bytes. */
static uint8_t *shrunk_mapping(size_t size, size_t left)
{
	int file = MUST(memfd_create("shrunk", 0));

	MUST(ftruncate(file, size));
	uint8_t *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);

	CHECK(bytes != MAP_FAILED);
	memcpy(bytes, pattern_at(0), left);
	MUST(ftruncate(file, left));
	MUST(close(file));
	return bytes;
}

static void *forbidden_page(void)
{
	void *page = mmap(NULL, getpagesize(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(page != MAP_FAILED);
	return page;
}

static uint64_t on_kernel(int fd)
{
	return kernel_taken(fd) + kernel_received(fd);
}

static void expect_faults(int fd)
{
	static const size_t sizes[] = { 1, 3, 7, 15, 32, 64, 1000, 4096 };
	uint8_t *bad[] = { shrunk_mapping(LOAD, 0), forbidden_page() };
	uint64_t before = on_kernel(fd);

	for (size_t i = 0; i < ARRAY_LENGTH(bad); i++) {
		for (size_t size = 0; size < ARRAY_LENGTH(sizes); size++) {
			FAILS(write(fd, bad[i], sizes[size]), EFAULT);
			send_pattern(fd, sizes[size]);
			FAILS(read(fd, bad[i], sizes[size]), EFAULT);
			FAILS(recv(fd, bad[i], sizes[size], MSG_PEEK), EFAULT);
			expect_pattern(fd, sizes[size]);
		}
	}
	FAILS(write(fd, bad[0], LOAD), EFAULT);
	round_trip(fd);
	CHECK(!is_preloaded() || on_kernel(fd) == before);
}

SCENARIO(bad_buffers_fail_and_lose_no_byte)
{
	int fd = open_stream(NULL);

	expect_faults(fd);
	finish(fd);
}

SCENARIO(every_length_is_copied_exactly)
{
	enum { LONGEST = 2200, MARGIN = 70 };
	int fd = open_stream(NULL);

	for (size_t length = 1; length <= LONGEST; length += length < 200 ? 1 : 37) {
		uint8_t bytes[LONGEST + 2 * MARGIN] = { 0 }, wanted[sizeof bytes] = { 0 };
		size_t at = 1 + length % (MARGIN - 1);

		memcpy(wanted + at, pattern_at(length), length);
		CHECK(write(fd, pattern_at(length), length) == (ssize_t)length);
		CHECK(recv(fd, bytes + at, length, MSG_WAITALL) == (ssize_t)length);
		CHECK(memcmp(bytes, wanted, sizeof bytes) == 0);
	}
	finish(fd);
}

static void finish_with_promise(int fd, uint32_t length)
{
	word_set(promised, length);
	round_trip(fd);
	finish(fd);
}

SCENARIO(a_write_that_runs_into_a_fault_counts_what_it_sent)
{
	enum { GOOD = 160 << 10 };
	int fd = open_to_late_reader();
	ssize_t sent = write(fd, shrunk_mapping(GOOD + LOAD, GOOD), GOOD + LOAD);

	CHECK(sent > 0 && sent <= GOOD);
	finish_with_promise(fd, sent);
}

static void expect_bad_arguments_to_fail(int fd)
{
	void *bad = forbidden_page();
	struct iovec parts[] = { { &(char){ 0 }, 1 }, { bad, 1 } };

	FAILS(writev(fd, bad, 1), EFAULT);
	FAILS(writev(fd, parts, 2), EFAULT);
	FAILS(sendmsg(fd, &(struct msghdr){ .msg_iov = bad, .msg_iovlen = 1 }, 0), EFAULT);
	FAILS(sendto(fd, "x", 1, 0, bad, sizeof(struct sockaddr_in)), EFAULT);
	FAILS(sendfile(fd, pattern_file(), bad, 1), EFAULT);
	load(fd);
	FAILS(readv(fd, bad, 1), EFAULT);
	FAILS(readv(fd, parts, 2), EFAULT);
	FAILS(recvmsg(fd, &(struct msghdr){ .msg_iov = bad, .msg_iovlen = 1 }, 0), EFAULT);
#ifdef __GLIBC__ /* musl reads a header itself, and faults */
	FAILS(sendmsg(fd, bad, 0), EFAULT);
	FAILS(recvmsg(fd, bad, 0), EFAULT);
	FAILS(recvmmsg(fd, bad, 1, 0, NULL), EFAULT);
#endif
	FAILS(ioctl(fd, FIONREAD, bad), EFAULT);
	FAILS(getsockopt(fd, SOL_SOCKET, SO_ERROR, &(int){ 0 }, bad), EFAULT);
	FAILS(getsockname(fd, &(struct sockaddr){ 0 }, bad), EFAULT);
	FAILS(getpeername(fd, &(struct sockaddr){ 0 }, bad), EFAULT);
	carry_on(fd);
}

SCENARIO(bad_vectors_and_headers_fail)
{
	skip_if_sanitized();
	int fd = open_cold(NULL);

	expect_bad_arguments_to_fail(fd);
	expect_fast(fd);
	expect_bad_arguments_to_fail(fd);
	finish(fd);
}

static uint64_t blocked_signals(void)
{
	sigset_t mask;
	uint64_t bits;

	CHECK(pthread_sigmask(SIG_BLOCK, NULL, &mask) == 0);
	memcpy(&bits, &mask, sizeof bits);
	return bits;
}

static void block_all(void)
{
	sigset_t all;

	sigfillset(&all);
	CHECK(pthread_sigmask(SIG_BLOCK, &all, NULL) == 0);
}

static void *report_mask(void *mask)
{
	*(uint64_t *)mask = blocked_signals();
	return NULL;
}

/* Whether a new program finds SIGSEGV in this line of its status. */
static bool new_program_has_segv_in(const char *line)
{
	char status[4096] = "", *arguments[] = { "cat", "/proc/self/status", NULL };
	int output = MUST(memfd_create("status", 0));
	posix_spawn_file_actions_t actions;
	pid_t child;

	CHECK(!posix_spawn_file_actions_init(&actions) && !posix_spawn_file_actions_adddup2(&actions, output, 1));
	CHECK(posix_spawnp(&child, "cat", &actions, NULL, arguments, (char *[]){ NULL }) == 0 && reap(child) == 0);
	CHECK(!posix_spawn_file_actions_destroy(&actions) && pread(output, status, sizeof status - 1, 0) > 0);
	return strtoull(strstr(status, line) + strlen(line), NULL, 16) >> (SIGSEGV - 1) & 1;
}

SCENARIO(a_thread_that_blocks_faults_gets_efault_and_keeps_its_mask)
{
	skip_if_sanitized();
	int fd = open_stream(NULL);
	sigset_t pending;
	pthread_t thread;

	block_all();
	uint64_t mask = blocked_signals(), inherited = 0;

	expect_faults(fd);
	CHECK(blocked_signals() == mask);
	CHECK(pthread_create(&thread, NULL, report_mask, &inherited) == 0 && !join(thread) && inherited == mask);
	expect_faults(fd);
	MUST(raise(SIGBUS));
	round_trip(fd);
	CHECK(sigpending(&pending) == 0 && sigismember(&pending, SIGBUS));
	CHECK(sigwaitinfo(&pending, NULL) == SIGBUS);
	round_trip(fd);
	CHECK(new_program_has_segv_in("SigBlk:"));
	finish(fd);
}

static sigjmp_buf way_back;
static char alternate_stack[1 << 16];
static void *volatile fault_address;

static void note_fault(int number, siginfo_t *info, void *context)
{
	uintptr_t depth = (uintptr_t)__builtin_frame_address(0) - (uintptr_t)alternate_stack;

	CHECK(number == SIGSEGV && context && depth < sizeof alternate_stack);
	CHECK(blocked_signals() == (UINT64_C(1) << (SIGSEGV - 1) | UINT64_C(1) << (SIGUSR1 - 1)));
	fault_address = info->si_addr;
	siglongjmp(way_back, 1);
}

static void handle_faults(int flags)
{
	struct sigaction action = { .sa_sigaction = note_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK | flags };

	sigaddset(&action.sa_mask, SIGUSR1);
	MUST(sigaltstack(&(stack_t){ .ss_sp = alternate_stack, .ss_size = sizeof alternate_stack }, NULL));
	MUST(sigaction(SIGSEGV, &action, NULL));
}

static void expect_own_fault(void)
{
	char *volatile page = forbidden_page();

	if (!sigsetjmp(way_back, true))
		*(volatile char *)page = 0;
	CHECK(fault_address == page);
}

SCENARIO(the_programs_handler_gets_its_own_faults_only)
{
	skip_if_sanitized();
	struct sigaction shown;

	handle_faults(0);
	int fd = open_stream(NULL);

	expect_faults(fd);
	CHECK(!fault_address);
	expect_own_fault();
	handle_faults(SA_RESETHAND);
	expect_faults(fd);
	MUST(sigaction(SIGSEGV, NULL, &shown));
	CHECK(shown.sa_sigaction == note_fault && shown.sa_flags & SA_RESETHAND && !(shown.sa_flags & SA_RESTART));
	expect_own_fault();
	MUST(sigaction(SIGSEGV, NULL, &shown));
	CHECK(shown.sa_handler == SIG_DFL);
	expect_faults(fd);
	CHECK(signal(SIGSEGV, SIG_IGN) == SIG_DFL && raise(SIGSEGV) == 0 && new_program_has_segv_in("SigIgn:"));
	expect_faults(fd);
	finish(fd);
}

enum crash { BY_FAULT, BY_SHRUNK_FILE, BY_KILL, WHILE_IGNORED, WHILE_BLOCKED, CRASHES };

static void crash(int way)
{
	int fd = open_stream(NULL);

	MUST(setrlimit(RLIMIT_CORE, &(struct rlimit){ 0 }));
	if (way == WHILE_IGNORED)
		signal(SIGSEGV, SIG_IGN);
	if (way == WHILE_BLOCKED) {
		handle_faults(0);
		block_all();
	}
	FAILS(write(fd, forbidden_page(), 1), EFAULT);
	finish(fd);
	if (way == BY_KILL)
		kill(getpid(), SIGSEGV);
	else
		*(volatile char *)(way == BY_SHRUNK_FILE ? shrunk_mapping(1, 0) : forbidden_page()) = 0;
}

static void expect_crash(int way)
{
	int status;

	MUST(waitpid(in_child(crash, way), &status, 0));
	CHECK(WIFSIGNALED(status) && WTERMSIG(status) == (way == BY_SHRUNK_FILE ? SIGBUS : SIGSEGV));
}

SCENARIO(other_faults_still_kill)
{
	skip_if_sanitized();
	side_by_side(expect_crash, CRASHES);
}

static void set_timeout(int fd, int name, struct timeval time)
{
	MUST(setsockopt(fd, SOL_SOCKET, name, &time, sizeof time));
}

static void expect_no_wait(int fd)
{
	FAILS(read(fd, &(char){ 0 }, 1), EAGAIN);
}

/* expect_fast for a socket whose reads do not wait. */
static void heat_by_polling(int fd)
{
	uint64_t before;

	do {
		before = on_kernel(fd);
		for (int i = 0; i < 20; i++) {
			send_pattern(fd, 1);
			MUST(poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, -1));
			expect_pattern(fd, 1);
		}
	} while (is_preloaded() && on_kernel(fd) != before);
}

static void set_negative_timeout(int fd)
{
	set_timeout(fd, SO_RCVTIMEO, (struct timeval){ .tv_sec = -1 });
}

static void heat_and_expect_no_wait(int fd)
{
	heat_by_polling(fd);
	expect_no_wait(fd);
}

SCENARIO(a_negative_timeout_does_not_wait)
{
	uint16_t port;
	int listener = listen_on(FAMILY_IPV4, &port);

	set_negative_timeout(listener);
	if (!(peer = MUST(fork())))
		_exit(echo(dial(FAMILY_IPV4, port)));
	MUST(poll(&(struct pollfd){ listener, POLLIN, 0 }, 1, -1));
	int fd = answer(listener);

	CHECK(reap(in_child(heat_and_expect_no_wait, fd)) == 0);
	heat_and_expect_no_wait(fd);
	set_timeout(fd, SO_RCVTIMEO, (struct timeval){ 0 });
	expect_fast(fd);
	CHECK(reap(in_child(set_negative_timeout, fd)) == 0);
	heat_and_expect_no_wait(fd);
	set_timeout(fd, SO_RCVTIMEO, (struct timeval){ 0 });
	finish(fd);
}

SCENARIO(a_negative_send_timeout_does_not_wait)
{
	int fd = open_to_late_reader();
	uint64_t total = 0;

	set_timeout(fd, SO_SNDTIMEO, (struct timeval){ .tv_sec = -1 });
	for (ssize_t sent; (sent = write(fd, pattern_at(total), LOAD)) > 0;)
		total += sent;
	CHECK(errno == EAGAIN);
	set_timeout(fd, SO_SNDTIMEO, (struct timeval){ 0 });
	finish_with_promise(fd, total);
}

static int shared_set;

/* The parent goes on only when all of this has returned. */
static void use_while_parent_is_stopped(int fd)
{
	struct pollfd entry = { fd, POLLIN, 0 };
	int own_set = MUST(epoll_create1(0));
	char byte;

	MUST(kill(getppid(), SIGSTOP));
	pause_for(50 * MILLISECOND);
	FAILS(recv(fd, &byte, 1, MSG_DONTWAIT), EAGAIN);
	CHECK(poll(&entry, 1, 0) == 0 && poll(&entry, 1, 30) == 0 && !ready(shared_set, 30));
	set_timeout(fd, SO_RCVTIMEO, (struct timeval){ .tv_usec = 30000 });
	FAILS(read(fd, &byte, 1), EAGAIN);
	set_timeout(fd, SO_RCVTIMEO, (struct timeval){ 0 });
	handle(SIGALRM, empty_handler, 0);
	tick(30000);
	FAILS(read(fd, &byte, 1), EINTR);
	tick(0);
	MUST(watch(own_set, EPOLL_CTL_ADD, fd, EPOLLOUT | EPOLLET));
	ready(own_set, 0);

	bool refused = send(fd, pattern_at(0), 1, MSG_DONTWAIT) != 1;

	CHECK(!refused || errno == EAGAIN);
	MUST(kill(getppid(), SIGCONT));
	while (refused)
		refused = ready(own_set, -1) && send(fd, pattern_at(0), 1, MSG_DONTWAIT) != 1;
	expect_pattern(fd, 1);
}

SCENARIO(a_stopped_parent_holds_up_no_call_of_its_child)
{
	int fd = open_stream(NULL);

	shared_set = MUST(epoll_create1(0));
	MUST(watch(shared_set, EPOLL_CTL_ADD, fd, EPOLLIN));
	CHECK(!ready(shared_set, 0));
	CHECK(reap(in_child(use_while_parent_is_stopped, fd)) == 0);
	finish(fd);
}

static void shut_down_while_parent_is_stopped(int fd)
{
	MUST(kill(getppid(), SIGSTOP));
	pause_for(50 * MILLISECOND);
	MUST(shutdown(fd, SHUT_WR));
	MUST(kill(getppid(), SIGCONT));
}

static void read_to_the_end(int fd)
{
	CHECK(word_await(promised, 1, NEVER));
	expect_pattern(fd, LOAD);
	expect_end(fd);
}

SCENARIO(a_childs_shutdown_follows_its_stopped_parents_bytes)
{
	promised = shared_new(sizeof *promised, NULL);
	int fd = open_stream(read_to_the_end);

	send_pattern(fd, LOAD);
	CHECK(reap(in_child(shut_down_while_parent_is_stopped, fd)) == 0);
	word_set(promised, 1);
	CHECK(reap(peer) == 0);
}

static void exec_while_parent_is_stopped(int fd)
{
	MUST(kill(getppid(), SIGSTOP));
	pause_for(50 * MILLISECOND);
	MUST(fcntl(fd, F_SETFD, 0));
	execlp("sh", "sh", "-c", "kill -CONT $PPID", NULL);
	fail("sh: %m");
}

SCENARIO(a_stopped_parent_holds_up_an_exec_for_a_time_only)
{
	if (is_on_fabric())
		skip("a fabric's stream is reset then");
	int fd = open_loaded();

	CHECK(reap(in_child(exec_while_parent_is_stopped, fd)) == 0);
	carry_on(fd);
	finish(fd);
}

enum push { BY_UNCORK, BY_NODELAY, BY_LAST_WRITE, BY_TIME, BY_HAND_BACK, BY_SHUTDOWN, BY_CLOSE, BY_DEATH, PUSHES };

static enum push push;

static void answer_corked(int fd)
{
	int more = push == BY_LAST_WRITE ? MSG_MORE : 0;

	set_option(fd, IPPROTO_TCP, TCP_CORK, !more);
	CHECK(read(fd, &(char){ 0 }, 1) == 1);
	uint64_t before = kernel_taken(fd), began = clock_now();

	CHECK(send(fd, pattern_at(0), HEAD, more) == HEAD);
	pause_for(5 * MILLISECOND);
	CHECK(write(fd, pattern_at(HEAD), BODY) == BODY);
	word_set(promised, clock_now() - began < 150 * MILLISECOND ? HEAD + BODY : 1);
	CHECK(!is_preloaded() || kernel_taken(fd) == before);
	if (push == BY_UNCORK || push == BY_NODELAY)
		set_option(fd, IPPROTO_TCP, push == BY_UNCORK ? TCP_CORK : TCP_NODELAY, push == BY_NODELAY);
	if (push == BY_HAND_BACK)
		force_hand_back(fd);
	if (push == BY_SHUTDOWN)
		MUST(shutdown(fd, SHUT_WR));
	if (push == BY_CLOSE)
		MUST(close(fd));
	if (push == BY_DEATH) {
		/* A fabric loses what has not left the process. */
		pause_for(20 * MILLISECOND);
		raise(SIGKILL);
	}
	word_await(promised, UINT32_MAX, NEVER);
}

static void expect_corked_bytes_whole(int way)
{
	uint8_t bytes[HEAD + BODY];

	push = way;
	promised = shared_new(sizeof *promised, NULL);
	int fd = open_stream(answer_corked);

	send_pattern(fd, 1);
	ssize_t got = read(fd, bytes, sizeof bytes);

	/* A writer that was kept from running has had its cork time out. */
	CHECK(word_await(promised, 1, NEVER) && got >= *promised && memcmp(bytes, pattern_at(0), got) == 0);
	expect_range(fd, got, sizeof bytes);
	word_set(promised, UINT32_MAX);
	CHECK(reap(peer) == (push == BY_DEATH ? 128 + SIGKILL : 0));
}

SCENARIO(corked_bytes_come_in_one_read)
{
	side_by_side(expect_corked_bytes_whole, PUSHES);
}

static void expect_corked_bulk(int fd)
{
	expect_range(fd, 0, LARGE);
	echo(fd);
}

SCENARIO(a_cork_holds_up_no_long_transfer)
{
	int fd = open_cold(expect_corked_bulk);

	set_option(fd, SOL_SOCKET, SO_SNDBUF, 32 << 10);
	expect_fast(fd);
	hand_over(fd);
	set_option(fd, IPPROTO_TCP, TCP_CORK, 1);
	for (uint64_t at = 0; at < LARGE; at += 1024)
		send_range(fd, at, at + 1024);
	set_option(fd, IPPROTO_TCP, TCP_CORK, 0);
	expect_fast(fd);
	finish(fd);
}

static void answer_with_segments(int fd)
{
	int file = pattern_file();

	for (char byte, turn = 0; MUST(read(fd, &byte, 1)); turn = !turn)
		CHECK((turn ? write(fd, pattern_at(0), SEGMENT) : sendfile(fd, file, &(off_t){ 0 }, SEGMENT)) ==
		      SEGMENT);
}

SCENARIO(a_write_of_one_segment_comes_in_one_read)
{
	static uint8_t bytes[SEGMENT];
	int fd = open_stream(answer_with_segments);

	for (int i = 0; i < 60; i++) {
		send_pattern(fd, 1);
		CHECK(read(fd, bytes, sizeof bytes) == SEGMENT && memcmp(bytes, pattern_at(0), SEGMENT) == 0);
	}
	finish(fd);
}

static void fill_send_buffer(int in_pieces)
{
	enum { PIECES = 4, PIECE = 200 << 10 };
	struct iovec parts[PIECES];
	int fd = open_to_late_reader();

	if (in_pieces)
		set_option(fd, SOL_SOCKET, SO_SNDBUF, LARGE);
	if (option_of(fd, SOL_SOCKET, SO_SNDBUF) < 2 * LARGE) {
		send_pattern(fd, 1);
		finish_with_promise(fd, 1);
		return;
	}
	set_nonblocking(fd, true);
	for (int i = 0; i < PIECES; i++)
		parts[i] = (struct iovec){ (void *)pattern_at((uint64_t)i * PIECE), PIECE };
	for (int at = 0; in_pieces && at < PIECES * PIECE; at += 1024)
		CHECK(write(fd, pattern_at(at), 1024) == 1024);
	CHECK(in_pieces || writev(fd, parts, PIECES) == (ssize_t)PIECES * PIECE);
	set_nonblocking(fd, false);
	finish_with_promise(fd, PIECES * PIECE);
}

SCENARIO(writes_that_fit_the_send_buffer_are_taken_whole)
{
	side_by_side(fill_send_buffer, 2);
}

/* A writer that has been cut short copes with that, and a full window is no reason to leave the link. */
SCENARIO(a_write_beyond_the_send_buffer_stays_on_its_link)
{
	struct iovec parts[200];
	int fd = open_to_late_reader();
	uint64_t before = kernel_taken(fd), began = clock_now();

	for (size_t i = 0; i < ARRAY_LENGTH(parts); i++)
		parts[i] = (struct iovec){ (void *)pattern_at(0), PATTERN_PERIOD };
	ssize_t sent = MUST(sendmsg(fd, &(struct msghdr){ .msg_iov = parts, .msg_iovlen = 200 }, MSG_DONTWAIT));
	ssize_t more = send(fd, pattern_at(sent), PATTERN_SPAN, MSG_DONTWAIT);

	CHECK(!is_preloaded() || kernel_taken(fd) == before || clock_now() - began > 150 * MILLISECOND);
	finish_with_promise(fd, sent + (more > 0 ? more : 0));
}
