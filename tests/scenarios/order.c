/* The order and the edges of events. */
#include <sys/eventfd.h>

#include "tests/scenarios/scenario.h"

enum { MOST = 8 };

/* A loaded machine runs fewer rounds of a race, not longer. */
static const uint64_t RACE_TIME = 200 * MILLISECOND;

/* The writer is told what to do through memory, so that neither end makes a call that would arm or wake anything. */
struct orders {
	_Atomic uint32_t given, done;
	char script[1024]; /* a stream's letter to write a byte there; after a '-', to shut it down */
};

static struct orders *orders, *writers[2];
static int streams[MOST], stream_count, writer_count;

static int stream_named(char letter)
{
	return streams[letter - 'A'];
}

static void obey(void)
{
	for (uint32_t turn = 1; word_await(&orders->given, turn, NEVER) && *orders->script; turn++) {
		for (const char *step = orders->script; *step; step++)
			MUST(*step == '-' ? shutdown(stream_named(*++step), SHUT_WR)
					  : write(stream_named(*step), "", 1));
		word_set(&orders->done, turn);
	}
}

static void dismiss_writers(void)
{
	while (writer_count--) {
		orders = writers[writer_count];
		*orders->script = 0;
		word_add(&orders->given);
		CHECK(wait(NULL) > 0);
	}
}

/* To one new peer. The first `fast` of them leave the kernel. */
static void open_streams(int count, int fast)
{
	uint16_t port;
	int listener = listen_on(FAMILY_IPV4, &port), first = stream_count;

	if (!writer_count)
		atexit(dismiss_writers);
	orders = writers[writer_count++] = shared_new(sizeof *orders, NULL);
	stream_count += count;
	peer = fork_tied();
	if (!peer)
		closefrom(3);
	for (int i = first; i < stream_count; i++) {
		streams[i] = peer ? answer(listener) : dial(FAMILY_IPV4, port);
		if (i - first >= fast)
			continue;
		if (peer) {
			expect_fast(streams[i]);
			hand_over(streams[i]);
		} else {
			echo(streams[i]);
		}
	}
	if (!peer) {
		obey();
		_exit(0);
	}
	close(listener);
}

static void order(const char *script)
{
	snprintf(orders->script, sizeof orders->script, "%s", script);
	word_add(&orders->given);
}

static void await_done(void)
{
	CHECK(word_await(&orders->done, orders->given, NEVER));
}

static void have_written(const char *script)
{
	order(script);
	await_done();
}

static int watch_all(uint32_t events)
{
	int set = MUST(epoll_create1(0));

	for (int i = 0; i < stream_count; i++)
		MUST(epoll_ctl(set, EPOLL_CTL_ADD, streams[i], &(struct epoll_event){ events, { .u32 = 'A' + i } }));
	return set;
}

/* Waits until so many streams have been reported, and checks their order. It reads nothing. */
static void expect_events(int set, int capacity, const char *expected)
{
	struct epoll_event events[MOST];
	char seen[2 * MOST] = "";

	for (size_t count = 0; count < strlen(expected);) {
		int found = MUST(epoll_wait(set, events, capacity, PATIENCE / 2));

		CHECK(found);
		for (int i = 0; i < found; i++)
			if (!strchr(seen, events[i].data.u32))
				seen[count++] = events[i].data.u32;
	}
	if (strcmp(seen, expected) != 0)
		fail("epoll reports %s, and not %s", seen, expected);
}

static void read_back(const char *script)
{
	for (; *script; script++)
		CHECK(read(stream_named(*script), &(char){ 0 }, 1) == 1);
}

/* After a sleep the watches are armed, and otherwise hot. */
static void check_order(int set, int capacity, int sleep, const char *script, const char *expected)
{
	CHECK(ready(set, sleep) == 0);
	have_written(script);
	expect_events(set, capacity, expected);
	read_back(script);
}

static void expect_still_fast(int count)
{
	for (int i = 0; is_preloaded() && i < count; i++)
		CHECK(path_of(streams[i]) != PATH_KERNEL);
}

SCENARIO(epoll_reports_streams_in_the_order_of_their_first_writes)
{
	static const char *const cases[][2] = {
		{ "ABC", "ABC" },   { "CBA", "CBA" },  { "CBA", "CBA" },	   { "BCA", "BCA" },
		{ "ABA", "AB" },    { "BABAB", "BA" }, { "CAAAAAAAAAABC", "CAB" }, { "ACCCCCCCCCCBA", "ACB" },
		{ "BCABCA", "BCA" }
	};

	open_streams(3, 3);
	uint64_t before = kernel_received(streams[0]);

	for (int variant = 0; variant < 8; variant++) {
		int set = watch_all(EPOLLIN | (variant & 1 ? EPOLLET : 0));

		for (size_t i = 0; i < ARRAY_LENGTH(cases); i++)
			check_order(set, variant & 2 ? 1 : MOST, variant & 4 ? 1 : 0, cases[i][0], cases[i][1]);
		close(set);
	}
	CHECK(!is_preloaded() || kernel_received(streams[0]) == before);
}

SCENARIO(epoll_keeps_the_order_of_many_streams)
{
	char script[MOST + 1] = "";
	uint64_t seed = 1;

	open_streams(MOST, MOST);
	int set = watch_all(EPOLLIN | EPOLLOUT | EPOLLET);

	for (int i = 0; i < MOST; i++)
		script[i] = 'A' + i;
	expect_events(set, MOST, script);
	for (int round = 0; round < 20; round++) {
		for (int i = 1; i < MOST; i++) {
			int other = random_below(&seed, i + 1);
			char letter = script[i];

			script[i] = script[other];
			script[other] = letter;
		}
		check_order(set, round % 3 ? MOST : 3, round % 2, script, script);
	}
}

SCENARIO(a_stream_that_stays_ready_keeps_its_turn)
{
	open_streams(3, 3);
	have_written("CA");
	await_queued(streams[0], 1);
	int set = watch_all(EPOLLIN);

	/* Bytes that were there before count from epoll_ctl. */
	expect_events(set, 1, "A");
	have_written("B");
	await_queued(streams[1], 1);
	expect_events(set, MOST, "CAB");
	read_back("ABC");
	expect_still_fast(3);
}

SCENARIO(one_shots_keep_their_order)
{
	open_streams(3, 3);
	int set = watch_all(EPOLLIN | EPOLLONESHOT);

	check_order(set, MOST, 0, "CAB", "CAB");
	for (int i = 0; i < 3; i++)
		MUST(epoll_ctl(set, EPOLL_CTL_MOD, streams[i],
			       &(struct epoll_event){ EPOLLIN | EPOLLONESHOT, { .u32 = 'A' + i } }));
	check_order(set, 1, 0, "BCA", "BCA");
	expect_still_fast(3);
}

/* The writer goes to work while the reader is scanning. */
SCENARIO(a_waiting_epoll_never_reports_the_later_write_first)
{
	open_streams(2, 2);
	int set = watch_all(EPOLLIN | EPOLLET);

	for (uint64_t round = 0, end = clock_now() + RACE_TIME; round < 3 || clock_left(end); round++) {
		const char *script = round % 3 ? "AB" : "BA";

		order(script);
		expect_events(set, MOST, script);
		read_back(script);
		await_done();
	}
	expect_still_fast(2);
}

/* On a fabric, bytes of different processes or paths are in no order until they have arrived. */
static void skip_on_fabrics(void)
{
	if (!is_preloaded() || path_of(streams[0]) == PATH_SHM)
		return;
	dismiss_writers();
	skip("the ends do not share memory");
}

SCENARIO(epoll_keeps_the_order_of_two_processes)
{
	open_streams(1, 1);
	skip_on_fabrics();
	open_streams(1, 1);
	int set = watch_all(EPOLLIN);

	for (int round = 0; round < 12; round++) {
		const char *script = round % 3 ? "BA" : "AB";

		CHECK(ready(set, round % 2) == 0);
		for (int i = 0; i < 2; i++) {
			orders = writers[script[i] - 'A'];
			have_written((char[]){ script[i], 0 });
		}
		expect_events(set, MOST, script);
		read_back(script);
	}
	expect_still_fast(2);
}

SCENARIO(epoll_keeps_the_order_between_a_link_and_the_kernel)
{
	open_streams(2, 1);
	skip_on_fabrics();
	int set = watch_all(EPOLLIN);

	for (int round = 0; round < 18; round++) {
		const char *script = round % 3 ? "AB" : "BA";

		if (round < 12) {
			check_order(set, round < 6 ? MOST : 1, round % 2, script, script);
			continue;
		}
		CHECK(ready(set, 0) == 0);
		order(script);
		expect_events(set, MOST, script);
		read_back(script);
		await_done();
	}
	CHECK(kernel_received(streams[1]) == 18);
	expect_still_fast(1);
}

SCENARIO(the_kernel_does_not_pass_streams_that_did_not_fit)
{
	open_streams(4, 3);
	skip_on_fabrics();
	int set = watch_all(EPOLLIN | EPOLLET);

	check_order(set, 1, 0, "CABD", "CABD");
	expect_still_fast(3);
}

SCENARIO(an_end_of_stream_keeps_its_place)
{
	open_streams(3, 3);
	skip_on_fabrics();
	int set = watch_all(EPOLLIN);
	struct pollfd entry = { .fd = streams[1], .events = POLLIN };

	CHECK(ready(set, 1) == 0);
	have_written("C-BA");
	CHECK(poll(&entry, 1, PATIENCE) == 1);
	expect_events(set, MOST, "CBA");
}

/* The quiet entries between the two make the scan long. */
SCENARIO(poll_does_not_show_the_later_write_alone)
{
	struct pollfd entries[200];

	if (!is_preloaded())
		skip("the kernel's own scan has this race");
	open_streams(3, 3);
	for (size_t i = 0; i < ARRAY_LENGTH(entries); i++)
		entries[i] = (struct pollfd){ streams[!i ? 0 : i < ARRAY_LENGTH(entries) - 1 ? 2 : 1], POLLIN, 0 };
	for (uint64_t round = 0, end = clock_now() + RACE_TIME; round < 3 || clock_left(end); round++) {
		order("AB");
		while (!MUST(poll(entries, ARRAY_LENGTH(entries), round % 8 ? PATIENCE : 0)))
			continue;
		CHECK(entries[0].revents == POLLIN);
		read_back("AB");
		await_done();
	}
	expect_still_fast(2);
}

/* The other event keeps the kernel from saying whether the stream's edge has been taken. */
static void upgrade_beside_another_event(bool taken)
{
	int fd = open_cold(NULL), set = MUST(epoll_create1(0)), other = MUST(eventfd(1, 0));

	MUST(watch(set, EPOLL_CTL_ADD, fd, EPOLLOUT | EPOLLET));
	CHECK(!taken || ready(set, 0) == EPOLLOUT);
	MUST(watch(set, EPOLL_CTL_ADD, other, EPOLLIN));
	expect_fast(fd);
	MUST(close(other));
	CHECK(taken || ready(set, 0) == EPOLLOUT);
	CHECK(ready(set, 0) == 0 && ready(set, 5) == 0);
	expect_fast(fd);
	finish(fd);
}

SCENARIO(an_upgrade_gives_no_extra_edge)
{
	upgrade_beside_another_event(true);
}

SCENARIO(an_upgrade_keeps_an_edge_that_is_owed)
{
	upgrade_beside_another_event(false);
}
