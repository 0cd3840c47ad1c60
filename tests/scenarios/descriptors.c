/* A descriptor changes under another thread. */

#include "tests/scenarios/scenario.h"

enum { PIECE = 20, ROUNDS = 10, HIGH = 3000 };

static _Atomic size_t progress;

/* Whatever arrives must be a beginning of what was written. Reading slowly leaves a residue to be overtaken. */
static void expect_beginning(int fd)
{
	uint8_t bytes[500];
	size_t done = 0;

	for (ssize_t got; (got = read(fd, bytes, sizeof(bytes))) > 0; done += got) {
		CHECK(memcmp(bytes, pattern_at(done), got) == 0);
		pause_for(20 * MICROSECOND);
	}
	CHECK(done >= LOAD);
}

static void *write_until_refused(void *fd)
{
	while (progress < 6 * LOAD && send(*(int *)fd, pattern_at(progress), PIECE, MSG_NOSIGNAL) == PIECE)
		progress += PIECE;
	return NULL;
}

static void cut_off_a_writer(stream_function *cut)
{
	for (int round = 0; round < ROUNDS; round++) {
		int fd = open_stream(expect_beginning);
		pthread_t writer;

		progress = 0;
		CHECK(pthread_create(&writer, NULL, write_until_refused, &fd) == 0);
		while (progress < LOAD)
			sched_yield();
		cut(fd);
		join(writer);
		close(fd);
		CHECK(reap(peer) == 0);
	}
}

static void replace_with_null(int fd)
{
	int null = MUST(open("/dev/null", O_RDONLY));

	MUST(dup2(null, fd));
	close(null);
}

static void replace_with_itself(int fd)
{
	int copy = MUST(dup(fd));

	for (int i = 0; i < 200; i++)
		MUST(dup2(copy, fd));
	close(copy);
}

static void close_as_range(int fd)
{
	if (syscall(SYS_close_range, fd, fd, 0))
		skip("the kernel has no close_range");
}

SCENARIO(dup2_under_a_writer_reorders_nothing)
{
	cut_off_a_writer(replace_with_null);
}

SCENARIO(dup2_of_the_same_socket_under_a_writer_reorders_nothing)
{
	cut_off_a_writer(replace_with_itself);
}

SCENARIO(close_under_a_writer_reorders_nothing)
{
	cut_off_a_writer(close_plainly);
}

SCENARIO(close_range_under_a_writer_reorders_nothing)
{
	cut_off_a_writer(close_as_range);
}

SCENARIO(dup2_of_the_same_socket_keeps_its_watch_and_speed)
{
	int fd = open_loaded(), set = MUST(epoll_create1(0));

	MUST(watch(set, EPOLL_CTL_ADD, fd, EPOLLIN));
	replace_with_itself(fd);
	CHECK(ready(set, PATIENCE) == EPOLLIN);
	carry_on(fd);
	expect_fast(fd);
	finish(fd);
}

SCENARIO(restarted_read_goes_on_with_the_socket_that_took_its_number)
{
	skip_if_sanitized();
	int fd = open_loaded(), ends[2];

	MUST(pipe(ends));
	handle(SIGUSR1, empty_handler, SA_RESTART);
	pthread_t reader = in_sleeping_thread(expect_load, ends[0]);

	MUST(dup2(fd, ends[0]));
	pthread_kill(reader, SIGUSR1);
	join(reader);
	finish(fd);
}

SCENARIO(socket_with_a_high_number_stays_fast)
{
	struct rlimit limit;

	MUST(getrlimit(RLIMIT_NOFILE, &limit));
	if (limit.rlim_max < 2 * HIGH)
		skip("RLIMIT_NOFILE is too low");
	limit.rlim_cur = 2 * HIGH;
	MUST(setrlimit(RLIMIT_NOFILE, &limit));

	int fd = open_loaded();

	MUST(dup2(fd, HIGH));
	carry_on(HIGH);
	expect_fast(fd);
	close(fd);
	expect_fast(HIGH);
	finish(HIGH);
}

/* With `copied`, the listener is one whose making the library has not seen under that number. */
static void accept_unix(int type, bool copied, int ends[2])
{
	struct sockaddr_storage name = { .ss_family = AF_UNIX };
	socklen_t length = sizeof(name);
	int listener = MUST(socket(AF_UNIX, type, 0));

	MUST(bind(listener, (struct sockaddr *)&name, sizeof(name.ss_family)));
	MUST(listen(listener, 1));
	MUST(getsockname(listener, (struct sockaddr *)&name, &length));
	ends[0] = MUST(socket(AF_UNIX, type, 0));
	MUST(connect(ends[0], (struct sockaddr *)&name, length));
	ends[1] = MUST(accept(copied ? MUST(dup(listener)) : listener, NULL, NULL));
}

SCENARIO(accepted_unix_socket_keeps_message_bounds)
{
	static char bytes[1 << 20];

	for (int copied = 0; copied < 2; copied++) {
		int ends[2];

		accept_unix(SOCK_SEQPACKET, copied, ends);
		CHECK(write(ends[0], "one", 3) == 3 && write(ends[0], "two", 3) == 3);
		close(ends[0]);
		CHECK(recv(ends[1], bytes, sizeof(bytes), MSG_WAITALL) == 3);
	}
}

static void expect_order_through(FILE *file, int fd)
{
	CHECK(fwrite(pattern_at(0), PIECE, 1, file) == 1 && fflush(file) == 0);
	CHECK(write(fd, pattern_at(PIECE), PIECE) == PIECE);
	expect_pattern(fd, PIECE + PIECE);
}

SCENARIO(socket_is_put_under_an_open_file)
{
	for (int way = 0; way < 3; way++) {
		int fd = open_stream(NULL);
		FILE *file = way ? fopen("/dev/null", "w") : tmpfile();

		if (way == 2) {
			close(fileno(file));
			CHECK(dup(fd) == fileno(file));
		} else {
			MUST(dup2(fd, fileno(file)));
		}
		expect_order_through(file, fd);
		fclose(file);
		finish(fd);
	}
}

SCENARIO(new_socket_takes_the_number_of_an_open_file)
{
	int for_listener = MUST(open("/dev/null", O_RDONLY));
	FILE *file = fopen("/dev/null", "w");

	close(for_listener);
	close(fileno(file));
	int fd = open_cold(NULL);

	CHECK(fd == fileno(file));
	for (uint64_t deadline = clock_now() + SECOND / 2; clock_left(deadline);)
		expect_order_through(file, fd);
	fclose(file);
	CHECK(reap(peer) == 0 && open_stream(NULL) == fd);
	finish(fd);
}
