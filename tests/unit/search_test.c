/* Both roles of the search on one loop, between two loopback addresses that only this process uses. */
#include <fcntl.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "rstream/base/hidden.h"
#include "rstream/base/settings.h"
#include "rstream/peer/remote/ports.h"
#include "rstream/peer/remote/search.h"
#include "rstream/peer/remote/socket.h"
#include "tests/lib/unit.h"

enum {
	CLIENT_PORT = 61500,
	SERVER_PORT = 80,
	SIDE_PORT = 61600,
	SIDE_PORTS = 100,
	STREAMS = 16,
	CROWD = 500,
	STRANGERS = 40
};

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
	char received[2];
	int no_delay = 0;

	RUN_UNTIL(client->session && server->session);
	assert_int_equal(write(client->fd, "x", 1), 1);
	RUN_UNTIL(read(server->fd, received, sizeof received) == 1);
	assert_memory_equal(&client->session->send_key, &server->session->receive_key, KEY_SIZE);
	getsockopt(server->fd, IPPROTO_TCP, TCP_NODELAY, &no_delay, &(socklen_t){ sizeof no_delay });
	assert_true(no_delay && hidden_is(server->fd) && fcntl(server->fd, F_GETFL) & O_NONBLOCK);
}

static int open_loop(void **state)
{
	(void)state;
	settings.side_port_first = SIDE_PORT;
	settings.side_port_last = SIDE_PORT + SIDE_PORTS - 1;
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
	connector_forget();
	assert_int_equal(hidden_next(0), -1);
	return 0;
}

#define SEARCH_TEST(name) TEST_WITH(name, open_loop, close_loop_with_nothing_left)

SEARCH_TEST(either_end_may_be_first)
{
	start(0, true);
	start(1, false);
	run_for(300 * MILLISECOND);
	assert_int_equal(remote_search_reason(clients[0].search), REASON_NO_PEER);
	start(0, false);
	start(1, true);
	assert_joined(0);
	assert_joined(1);
}

SEARCH_TEST(many_streams_share_one_side_port)
{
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

SEARCH_TEST(a_fork_child_counts_as_another_process)
{
	for (int i = 0; i < 2; i++) {
		start(i, true);
		start(i, false);
		assert_joined(i);
		remote_forget();
	}
	assert_false(remote_is_duplicate(clients[1].session, clients[0].session));
}

SEARCH_TEST(taken_ports_are_named_and_tried_again)
{
	struct tuple server = anchor_of(0, false);
	int tcp = side_listen(&server, SIDE_PORT);

	settings.side_port_first = settings.side_port_last = SIDE_PORT;
	start(0, true);
	start(0, false);
	assert_int_equal(remote_search_reason(servers[0].search), REASON_SIDE_PORT);
	hidden_close(&tcp);
	assert_joined(0);
}

SEARCH_TEST(held_and_wrong_calls_hold_nothing_up)
{
	struct tuple client = anchor_of(0, true);
	struct handshake guess = { .anchor = connection_name_of(&client, true) };
	struct rendezvous_greeting open;
	int strangers[STRANGERS];

	settings.side_port_first = settings.side_port_last = SIDE_PORT;
	start(0, false);
	handshake_write(&guess, &(struct key){ "another" }, 1, GREETING_OPEN, &open);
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

SEARCH_TEST(another_host_is_turned_away_at_once)
{
	struct tuple stranger = { .local = host(3), .peer = host(2) };
	char byte;

	start(0, false);

	int fd = side_connect(&stranger, ports_own(CLIENT_PORT));
	uint64_t began = clock_now();

	RUN_UNTIL(read(fd, &byte, 1) == 0);
	assert_true(clock_now() < began + CALL_TIMEOUT);
	hidden_close(&fd);
}

SEARCH_TEST(another_version_is_named)
{
	struct tuple client = anchor_of(0, true);
	struct rendezvous_greeting refusal;

	start(0, false);

	int fd = side_connect(&client, ports_own(CLIENT_PORT));

	RUN_UNTIL(send(fd, "FSRV\x7f", 5, MSG_NOSIGNAL) == 5);
	RUN_UNTIL(read(fd, &refusal, sizeof refusal) > 0);
	assert_int_equal(refusal.head.version, HANDSHAKE_VERSION);
	assert_int_equal(remote_search_reason(servers[0].search), REASON_VERSION);
	hidden_close(&fd);
}

/* Other processes of the server hold the row's first places, and some of them leave a gap. */
SEARCH_TEST(a_server_is_found_far_down_the_row)
{
	struct tuple server = anchor_of(0, false);
	int others[STRANGERS];
	uint16_t port = 0;

	for (int i = 0; i < STRANGERS; i++)
		others[i] = side_listen(&server, port = ports_after(port));
	start(0, false);
	start(1, false);
	for (int i = STRANGERS / 4; i < STRANGERS; i++)
		hidden_close(&others[i]);
	start(1, true);
	assert_joined(1);
	for (int i = 0; i < STRANGERS; i++)
		hidden_close(&others[i]);
}

SEARCH_TEST(a_client_finds_a_server_with_fewer_ports)
{
	start(0, false);
	start(1, false);
	settings.side_port_last += 4 * SIDE_PORTS;
	start(0, true);
	assert_joined(0);
}

/* Both ends have hundreds of searches that nobody answers. */
SEARCH_TEST(a_crowd_holds_nothing_up)
{
	struct remote_search *crowd[2 * CROWD];
	enum reason why;
	int descriptors = 0;

	for (int i = 0; i < 2 * CROWD; i++) {
		struct tuple anchor = anchor_of(STREAMS + i, i % 2);

		crowd[i] = remote_search_start(&anchor, i % 2, found, NULL, &why);
	}
	run_for(100 * MILLISECOND);
	for (int fd = hidden_next(0); fd >= 0; fd = hidden_next(fd + 1))
		descriptors++;
	assert_in_range(descriptors, 1, 32);
	deadline = clock_now() + 10 * SECOND;
	start(0, false);
	start(0, true);
	assert_joined(0);
	for (int i = 0; i < 2 * CROWD; i++)
		remote_search_stop(crowd[i]);
}

int main(void)
{
	char text[KEY_TEXT_SIZE];
	int file = memfd_create("key", 0);

	key_format(&(struct key){ "ours" }, text);
	snprintf(settings.key_file, sizeof settings.key_file, "/proc/self/fd/%d", file);
	if (!crypto_load() || fchmod(file, 0600) || write(file, text, sizeof text) < 0 || keyring_refresh())
		return 1;
	return unit_run("search", NULL, NULL);
}
