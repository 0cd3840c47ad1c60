#include "tests/scenarios/scenario.h"

#include <sys/time.h>

enum { TRIP = 64 };

/* No run of the pattern that a scenario sends ends in these bytes. */
static const char cue[8] = "handover";

pid_t peer;

void skip(const char *reason)
{
	fprintf(stderr, "%s\n", reason);
	_exit(SKIPPED);
}

void skip_if_sanitized(void)
{
	if (SANITIZED)
		skip("a sanitizer would disturb it");
}

void send_range(int fd, uint64_t from, uint64_t to)
{
	while (from < to)
		from += MUST(write_by(BY_SEND, fd, from, least(to - from, PATTERN_SPAN)));
}

void send_pattern(int fd, size_t length)
{
	for (size_t done = 0; done < length;)
		done += MUST(write_by(BY_WRITE, fd, done, least(length - done, PATTERN_SPAN)));
}

void expect_range(int fd, uint64_t from, uint64_t to)
{
	uint8_t bytes[4096];

	for (ssize_t got; from < to; from += got) {
		got = read(fd, bytes, least(to - from, sizeof(bytes)));
		if (got <= 0)
			fail("the stream ends at %ju of %ju: %s", from, to, got ? strerror(errno) : "cleanly");
		if (memcmp(bytes, pattern_at(from), got) != 0)
			fail("wrong bytes at %ju of %ju", from, to);
	}
}

void expect_pattern(int fd, size_t length)
{
	expect_range(fd, 0, length);
}

void expect_end(int fd)
{
	char byte;

	CHECK(read(fd, &byte, 1) == 0);
}

void expect_load(int fd)
{
	expect_pattern(fd, LOAD);
}

void read_a_byte(int fd)
{
	CHECK(read(fd, &(char){ 0 }, 1) == 1);
}

void round_trip(int fd)
{
	send_pattern(fd, TRIP);
	expect_pattern(fd, TRIP);
}

void expect_fast(int fd)
{
	uint64_t deadline = clock_now() + PATIENCE / 2 * MILLISECOND, before;

	do {
		if (!clock_left(deadline))
			fail("the stream stays on kernel TCP, for reason %d", reason_of(fd));
		before = kernel_bytes(fd);
		for (int i = 0; i < 20; i++)
			round_trip(fd);
	} while (is_preloaded() && kernel_bytes(fd) != before);
}

bool echo(int fd)
{
	static char bytes[1 << 16];
	ssize_t length;

	while ((length = MUST(read(fd, bytes, sizeof(bytes))))) {
		if (length == sizeof(cue) && memcmp(bytes, cue, length) == 0) {
			CHECK(write(fd, "", 1) == 1);
			return true;
		}
		CHECK(write(fd, bytes, length) == length);
	}
	return false;
}

void hand_over(int fd)
{
	char byte;

	CHECK(write(fd, cue, sizeof(cue)) == sizeof(cue) && read(fd, &byte, 1) == 1);
}

int open_cold_on(enum family family, stream_function *then)
{
	uint16_t port;
	int listener = listen_on(family, &port);

	if (listener < 0)
		listener = listen_on(family = FAMILY_IPV4, &port);
	if (!(peer = MUST(fork()))) {
		closefrom(3);
		int fd = dial(family, port);

		if (echo(fd) && then)
			then(fd);
		_exit(0);
	}
	int fd = answer(listener);

	close(listener);
	return fd;
}

int open_cold(stream_function *then)
{
	return open_cold_on(FAMILY_IPV4, then);
}

int open_stream(stream_function *then)
{
	int fd = open_cold(then);

	expect_fast(fd);
	if (then)
		hand_over(fd);
	return fd;
}

void tick_and_discard(int fd)
{
	while (recv(fd, (char[64]){ 0 }, 64, MSG_DONTWAIT)) {
		MUST(write(fd, "", 1));
		usleep(300);
	}
	_exit(0);
}

void await_queued(int fd, int length)
{
	int queued;

	EVENTUALLY(MUST(ioctl(fd, FIONREAD, &queued)) == 0 && queued == length);
}

void load(int fd)
{
	send_pattern(fd, LOAD);
	await_queued(fd, LOAD);
}

int open_loaded(void)
{
	int fd = open_stream(NULL);

	load(fd);
	return fd;
}

void carry_on(int fd)
{
	expect_load(fd);
	round_trip(fd);
}

void finish(int fd)
{
	MUST(shutdown(fd, SHUT_WR));
	set_nonblocking(fd, false);
	expect_end(fd);
	MUST(close(fd));
	CHECK(reap(peer) == 0);
}

pid_t in_child(stream_function *function, int fd)
{
	pid_t child = MUST(fork());

	if (child)
		return child;
	function(fd);
	_exit(0);
}

void close_plainly(int fd)
{
	MUST(close(fd));
}

int start_receiver(stream_function *function, pid_t *receiver)
{
	int ends[2];

	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	*receiver = in_child(function, ends[0]);
	close(ends[0]);
	return ends[1];
}

void stop(pid_t child)
{
	int status;

	MUST(kill(child, SIGSTOP));
	CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
}

char state_of(pid_t thread)
{
	char path[64], line[512] = "";

	snprintf(path, sizeof(path), "/proc/%d/stat", thread);
	int fd = MUST(open(path, O_RDONLY));

	MUST(read(fd, line, sizeof(line) - 1));
	close(fd);
	return strrchr(line, ')')[2];
}

/* A short sleep on the way into a call is not the one that is meant. */
void await_sleep(pid_t thread)
{
	for (int in_a_row = 0; in_a_row < 10; pause_for(MILLISECOND))
		in_a_row = state_of(thread) == 'S' ? in_a_row + 1 : 0;
}

struct errand {
	stream_function *function;
	int fd;
	_Atomic pid_t thread;
};

static void *run_errand(void *argument)
{
	struct errand *errand = argument;
	stream_function *function = errand->function;
	int fd = errand->fd;

	errand->thread = gettid();
	function(fd);
	return NULL;
}

pthread_t in_sleeping_thread(stream_function *function, int fd)
{
	struct errand errand = { function, fd, 0 };
	pthread_t thread;

	CHECK(pthread_create(&thread, NULL, run_errand, &errand) == 0);
	EVENTUALLY(errand.thread);
	await_sleep(errand.thread);
	return thread;
}

void *join(pthread_t thread)
{
	void *result;

	CHECK(pthread_join(thread, &result) == 0);
	return result;
}

void enter_empty_root(void)
{
	char folder[] = "/tmp/scenario-XXXXXX";

	CHECK(mkdtemp(folder));
	MUST(chdir(folder));
	MUST(rmdir(folder));
	if (chroot("."))
		skip("chroot is not allowed");
}

void empty_handler(int number)
{
	(void)number;
}

void handle(int number, void (*handler)(int), int flags)
{
	MUST(sigaction(number, &(struct sigaction){ .sa_handler = handler, .sa_flags = flags }, NULL));
}

bool is_blocked(int number)
{
	sigset_t mask;

	MUST(sigprocmask(SIG_BLOCK, NULL, &mask));
	return sigismember(&mask, number);
}

void tick(long interval)
{
	MUST(setitimer(ITIMER_REAL, &(struct itimerval){ { 0, interval }, { 0, interval } }, NULL));
}

int watch(int set, int operation, int fd, uint32_t events)
{
	return epoll_ctl(set, operation, fd, &(struct epoll_event){ events, { .fd = fd } });
}

uint32_t ready(int set, int timeout)
{
	struct epoll_event events[2];
	int count = MUST(epoll_wait(set, events, 2, timeout));

	CHECK(count < 2);
	return count ? events[0].events : 0;
}
