/* Both roles of the search on one loop, between two loopback addresses that only this process uses. */
#include <fcntl.h>
#include <netinet/tcp.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "rstream/base/hidden.h"
#include "rstream/base/settings.h"
#include "rstream/peer/remote/search.h"
#include "rstream/peer/remote/socket.h"

#include <cmocka.h>

enum { CLIENT_PORT = 61500, SERVER_PORT = 80, SIDE_PORT = 61600, STREAMS = 16, STRANGERS = 40 };

struct end {
	struct remote_search *search;
	struct remote_session *session;
	int fd;
};

static struct end clients[STREAMS], servers[STREAMS];
static struct timer ticker;
static uint64_t deadline;

#define RUN_UNTIL(condition)                                                                                           \
	do {                                                                                                           \
		assert_true(clock_now() < deadline);                                                                   \
		loop_turn();                                                                                           \
	} while (!(condition))

static void tick(struct timer *timer)
{
	loop_schedule(timer, clock_now() + 10 * MILLISECOND);
}

static void run_for(uint64_t time)
{
	uint64_t end = clock_now() + time;

	RUN_UNTIL(clock_now() > end);
}

static struct in6_addr host(unsigned number)
{
	return (struct in6_addr){ .s6_addr32 = { 0, 0, htonl(0xffff), htonl(127 << 24 | getpid() << 2 | number) } };
}

static struct tuple anchor_of(unsigned stream, bool client)
{
	return client ? (struct tuple){ host(1), host(2), CLIENT_PORT + stream, SERVER_PORT, 0 }
		      : (struct tuple){ host(2), host(1), SERVER_PORT, CLIENT_PORT + stream, 0 };
}

static void stop(struct end *end)
{
	if (end->search)
		remote_search_stop(end->search);
	end->search = NULL;
}

static void found(void *owner, int fd, struct remote_session *session)
{
	struct end *end = owner;

	end->fd = fd;
	end->session = session;
	stop(end);
}

static void start(unsigned stream, bool client)
{
	struct end *end = client ? &clients[stream] : &servers[stream];
	struct tuple anchor = anchor_of(stream, client);
	enum reason why;

	end->search = remote_search_start(&anchor, client, found, end, &why);
	assert_non_null(end->search);
}

static void assert_joined(unsigned stream)
{
	struct end *client = &clients[stream], *server = &servers[stream];
	uint8_t mac[REMOTE_MAC_SIZE], received[2 * REMOTE_MAC_SIZE];
	int no_delay = 0;

	RUN_UNTIL(client->session && server->session);
	remote_seal(client->session, "text", 4, mac);
	assert_int_equal(write(client->fd, mac, sizeof mac), sizeof mac);
	RUN_UNTIL(read(server->fd, received, sizeof received) == sizeof mac);
	assert_true(remote_verify(server->session, "text", 4, received));
	getsockopt(server->fd, IPPROTO_TCP, TCP_NODELAY, &no_delay, &(socklen_t){ sizeof no_delay });
	assert_true(no_delay && hidden_is(server->fd) && fcntl(server->fd, F_GETFL) & O_NONBLOCK);
}

static int open_loop(void **state)
{
	(void)state;
	settings.side_port_first = settings.side_port_last = 0;
	deadline = clock_now() + 60 * SECOND;
	assert_int_equal(loop_open(), 0);
	ticker.fire = tick;
	tick(&ticker);
	return 0;
}

static void finish(struct end *end)
{
	stop(end);
	if (end->session) {
		remote_session_free(end->session);
		hidden_close(&end->fd);
	}
	end->session = NULL;
}

static int close_loop_with_nothing_left(void **state)
{
	(void)state;
	for (int i = 0; i < STREAMS; i++) {
		finish(&clients[i]);
		finish(&servers[i]);
	}
	loop_close();
	assert_int_equal(hidden_next(0), -1);
	return 0;
}

static void either_end_may_be_first(void **state)
{
	(void)state;
	start(0, true);
	start(1, false);
	run_for(300 * MILLISECOND);
	assert_int_equal(remote_search_reason(clients[0].search), REASON_NO_PEER);
	start(0, false);
	start(1, true);
	assert_joined(0);
	assert_joined(1);
}

static void many_streams_share_one_side_port(void **state)
{
	(void)state;
	settings.side_port_first = settings.side_port_last = SIDE_PORT;
	for (int i = 0; i < 2 * STREAMS; i++)
		start(i / 2, i % 2);
	for (int i = 0; i < STREAMS; i++) {
		struct tuple channel;

		assert_joined(i);
		assert_int_equal(side_local_name(servers[i].fd, &channel), 0);
		assert_int_equal(channel.local_port, SIDE_PORT);
		assert_true(remote_is_duplicate(clients[i].session, clients[0].session));
		assert_false(remote_is_duplicate(servers[i].session, servers[0].session));
	}
}

static void a_fork_child_counts_as_another_process(void **state)
{
	(void)state;
	for (int i = 0; i < 2; i++) {
		start(i, true);
		start(i, false);
		assert_joined(i);
		remote_forget();
	}
	assert_false(remote_is_duplicate(clients[1].session, clients[0].session));
}

static void taken_ports_are_named_and_tried_again(void **state)
{
	struct tuple client = anchor_of(0, true), server = anchor_of(0, false);
	int udp = side_open_udp(&client, CLIENT_PORT), tcp = side_listen(&server, SIDE_PORT);

	(void)state;
	settings.side_port_first = settings.side_port_last = SIDE_PORT;
	start(0, true);
	start(0, false);
	assert_int_equal(remote_search_reason(clients[0].search), REASON_SIDE_PORT);
	assert_int_equal(remote_search_reason(servers[0].search), REASON_SIDE_PORT);
	hidden_close(&udp);
	hidden_close(&tcp);
	assert_joined(0);
}

static void held_and_wrong_calls_hold_nothing_up(void **state)
{
	struct tuple client = anchor_of(0, true);
	struct handshake guess = { .anchor = connection_name_of(&client, true) };
	struct rendezvous_greeting open;
	int strangers[STRANGERS];

	(void)state;
	settings.side_port_first = settings.side_port_last = SIDE_PORT;
	start(0, false);
	handshake_write(&guess, &(struct key){ "another" }, GREETING_OPEN, 0, &open);
	for (int i = 0; i < STRANGERS; i++) {
		strangers[i] = side_connect(&client, SIDE_PORT);
		RUN_UNTIL(send(strangers[i], &open, i % 4 == 3 ? sizeof open : i % 4u, MSG_NOSIGNAL) >= 0);
	}
	assert_null(servers[0].session);
	assert_int_equal(remote_search_reason(servers[0].search), REASON_NO_PEER);
	start(0, true);
	assert_joined(0);
	for (int i = 0; i < STRANGERS; i++) {
		assert_true(read(strangers[i], &open, 1) <= 0);
		hidden_close(&strangers[i]);
	}
}

static void wrong_and_stale_hellos_hold_nothing_up(void **state)
{
	struct tuple server = anchor_of(0, false), from;
	struct handshake stale = { .anchor = connection_name_of(&server, false) };
	int udp = side_open_udp(&server, 0), silent = side_listen(&server, SIDE_PORT);
	struct rendezvous_greeting hello, refusal;

	(void)state;
	start(0, true);
	handshake_write(&stale, &(struct key){ "another" }, GREETING_HELLO, SIDE_PORT, &hello);
	for (size_t length = 0; length <= sizeof hello; length += 4)
		side_send_to(udp, &server, CLIENT_PORT, &hello, length);
	RUN_UNTIL(side_receive_from(udp, &refusal, sizeof refusal, &from) == sizeof refusal.head);
	assert_int_equal(remote_search_reason(clients[0].search), REASON_WRONG_KEY);
	assert_int_equal(clients[0].search->calls.count, 0);
	for (int i = 1; i < STRANGERS; i++) {
		stale.acceptor_nonce[0] = i;
		handshake_write(&stale, keyring_current()->keys, GREETING_HELLO, SIDE_PORT, &hello);
		side_send_to(udp, &server, CLIENT_PORT, &hello, sizeof hello);
	}
	start(0, false);
	assert_joined(0);
	hidden_close(&udp);
	hidden_close(&silent);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, open_loop, close_loop_with_nothing_left)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(either_end_may_be_first),
		TEST(many_streams_share_one_side_port),
		TEST(a_fork_child_counts_as_another_process),
		TEST(taken_ports_are_named_and_tried_again),
		TEST(held_and_wrong_calls_hold_nothing_up),
		TEST(wrong_and_stale_hellos_hold_nothing_up),
	};

	char text[KEY_TEXT_SIZE];
	int file = memfd_create("key", 0);

	key_format(&(struct key){ "ours" }, text);
	snprintf(settings.key_file, sizeof settings.key_file, "/proc/self/fd/%d", file);
	if (!crypto_load() || fchmod(file, 0600) || write(file, text, sizeof text) < 0 || keyring_refresh())
		return 1;
	return cmocka_run_group_tests(tests, NULL, NULL);
}
