/* Both ends of fabric links in one process. Usage: fabric_test [TRANSPORT [ADDRESS]] */
#include <pthread.h>

#include "rstream/base/guard.h"
#include "rstream/link/fabric/port.h"
#include "tests/system/link/pairs.h"

FABRIC_TEST(loading_leaves_handlers_and_environment_alone)
{
	struct sigaction before[SIGSYS], after;
	char **environment = environ, **unreadable = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	uint8_t code[16];

	memcpy(code, munmap, sizeof code);
	for (int number = 1; number < SIGSYS; number++)
		sigaction(number, NULL, &before[number]);
	/* As when another thread's setenv has just freed the array. The guard is held as on the service thread. */
	environ = unreadable;
	guard.depth++;
	exchange_on_new_pair(LINK_WINDOW, 100, 4);
	guard.depth--;

	char **found = environ;

	environ = environment;
	assert_ptr_equal(found, unreadable);
	for (int number = 1; number < SIGSYS; number++) {
		sigaction(number, NULL, &after);
		assert_ptr_equal(after.sa_handler, before[number].sa_handler);
	}
	assert_memory_equal(code, munmap, sizeof code);
}

FABRIC_TEST(bytes_cross_both_ways_in_any_pieces)
{
	exchange_on_new_pair(LINK_WINDOW, 4 << 20, 18);
	exchange_on_new_pair(LINK_SMALLEST_WINDOW, 200000, 12);
	exchange_on_new_pair(LINK_WINDOW, 300000, 3);
	exchange_on_new_pair(1 << 20, 3 << 20, 20);
}

FABRIC_TEST(more_links_than_one_completion_queue_holds)
{
	static struct end ends[100];

	for (size_t i = 0; i < ARRAY_LENGTH(ends); i += 2)
		connect_pair(&ends[i], LINK_SMALLEST_WINDOW);
	exchange(ends, ARRAY_LENGTH(ends), 10000, 10);
	close_ends(ends + 2, ARRAY_LENGTH(ends) - 2);
	exchange(ends, 2, 50000, 10);
	close_ends(ends, 2);
}

static void connect_apart(struct end pair[2])
{
	struct invitation invitation;

	assert_int_equal(fabric_prepare(transport, &anchor), REASON_NONE);
	fabric_prepare_apart(transport, &anchor, true);
	invite(&pair[0], LINK_WINDOW, &invitation);
	fabric_prepare_apart(transport, &anchor, false);
	assert_int_equal(follow(&pair[1], LINK_WINDOW, &invitation), REASON_NONE);
	await_state(&pair[0], LINK_UP);
	await_state(&pair[1], LINK_UP);
}

FABRIC_TEST(further_links_have_ports_of_their_own_up_to_a_limit)
{
	struct end ends[12];

	for (size_t i = 0; i < ARRAY_LENGTH(ends); i += 2)
		connect_apart(&ends[i]);
	assert_int_equal(all_ports.open, transport_is_bundled(transport) ? 1 : 8);
	exchange(ends, ARRAY_LENGTH(ends), 100000, 14);
	close_ends(ends, ARRAY_LENGTH(ends));
	/* No link comes for this one. */
	fabric_prepare_apart(transport, &anchor, true);
	fabric_progress(true);
	assert_int_equal(all_ports.open, 1);
}

FABRIC_TEST(links_share_a_port_when_side_ports_are_few)
{
	uint16_t first = settings.side_port_first, last = settings.side_port_last;
	struct end ends[4];

	connect_apart(ends);
	settings.side_port_last = first;
	connect_apart(ends + 2);
	settings.side_port_last = last;
	assert_int_equal(all_ports.open, transport_is_bundled(transport) ? 1 : 3);
	exchange(ends, ARRAY_LENGTH(ends), 10000, 10);
	close_ends(ends, ARRAY_LENGTH(ends));
}

static pthread_barrier_t barrier;

static void *occupy(void *port)
{
	port_enter(port);
	pthread_barrier_wait(&barrier);
	pthread_barrier_wait(&barrier);
	port_leave(port);
	return NULL;
}

FABRIC_TEST(a_thread_inside_one_port_holds_up_no_other)
{
	struct end ends[4];
	pthread_t thread = 0;

	if (transport_is_bundled(transport))
		skip();
	connect_apart(ends);
	connect_apart(ends + 2);
	pthread_barrier_init(&barrier, NULL, 2);
	for_each_port(port)
		if (port->domain && !port->is_further)
			assert_int_equal(pthread_create(&thread, NULL, occupy, port), 0);
	pthread_barrier_wait(&barrier);
	write_some(ends[2].link, 0, 1000);
	for (uint64_t deadline = clock_now() + PATIENCE; link_unread(look_at(&ends[3])) < 1000; fabric_progress(false))
		assert_true(clock_now() < deadline);
	pthread_barrier_wait(&barrier);
	pthread_join(thread, NULL);
	close_ends(ends, ARRAY_LENGTH(ends));
}

FABRIC_TEST(what_arrived_outlives_the_peer)
{
	for (int closer = 0; closer < 2; closer++) {
		struct end pair[2], *reader = &pair[!closer];

		connect_pair(pair, LINK_WINDOW);
		write_some(pair[closer].link, 0, 1000);
		while (!link_unread(look_at(reader)))
			await_progress();
		close_ends(&pair[closer], 1);
		await_state(reader, LINK_DOWN);
		assert_int_equal(reader->link->failure, REASON_LINK_FAILED);
		assert_false(reader->link->durable);
		assert_int_equal(read_some(reader->link, 0, 2000), 1000);
		assert_false(reader->link->ops->publish(reader->link, 1));
		close_ends(reader, 1);
	}
}

FABRIC_TEST(a_reused_ring_holds_nothing_of_its_last_stream)
{
	static const uint8_t zeros[LINK_SMALLEST_WINDOW];
	struct end pair[2];

	exchange_on_new_pair(LINK_SMALLEST_WINDOW, 10000, 10);
	await_progress();
	connect_pair(pair, LINK_SMALLEST_WINDOW);
	assert_memory_equal(pair[0].link->rx_ring, zeros, sizeof zeros);
	close_ends(pair, 2);
}

FABRIC_TEST(only_the_right_token_joins_and_only_once)
{
	struct invitation invitation, wrong;
	struct end ends[4];

	invite(&ends[0], LINK_WINDOW, &invitation);
	wrong = invitation;
	wrong.proofs.requests[0][3] ^= 1;
	wrong.proofs.requests[1][3] ^= 1;
	follow(&ends[2], LINK_WINDOW, &wrong);
	await_state(&ends[2], LINK_DOWN);
	follow(&ends[1], LINK_WINDOW, &invitation);
	await_state(&ends[1], LINK_UP);
	await_state(&ends[0], LINK_UP);
	follow(&ends[3], LINK_WINDOW, &invitation);
	await_state(&ends[3], LINK_DOWN);
	exchange(ends, 2, 1000, 8);
	close_ends(ends, 4);
}

FABRIC_TEST(ends_with_different_windows_do_not_connect)
{
	struct invitation invitation;
	struct end pair[2];

	invite(&pair[0], LINK_WINDOW, &invitation);
	follow(&pair[1], LINK_WINDOW / 2, &invitation);
	await_state(&pair[0], LINK_CORRUPT);
	await_state(&pair[1], LINK_DOWN);
	close_ends(pair, 2);
}

FABRIC_TEST(an_end_with_connections_takes_no_card)
{
	struct invitation invitation = { .card.version = CARD_VERSION };
	struct end end;

	assert_int_equal(follow(&end, LINK_WINDOW, &invitation), REASON_LINK_FAILED);
	close_ends(&end, 1);
}

FABRIC_TEST(a_writer_that_overruns_the_window_is_caught)
{
	struct end pair[2];

	connect_pair(pair, LINK_SMALLEST_WINDOW);
	pair[1].link->ops->publish(pair[1].link, LINK_SMALLEST_WINDOW + 1);
	fabric_push(pair[1].link);
	await_state(&pair[0], LINK_CORRUPT);
	assert_true(link_unread(pair[0].link) <= LINK_SMALLEST_WINDOW);
	close_ends(pair, 2);
}

FABRIC_TEST(links_survive_a_fork)
{
	struct end pair[2];
	int kernel_calls[2];

	connect_pair(pair, LINK_WINDOW);
	exchange(pair, 2, LINK_WINDOW, 16);
	assert_int_equal(pipe(kernel_calls), 0);

	pid_t child = fork();

	if (!child) {
		fabric_forget();
		close(kernel_calls[1]);
		_exit(read(kernel_calls[0], kernel_calls, 1));
	}
	close(kernel_calls[0]);
	exchange(pair, 2, 3 * LINK_WINDOW, 16);
	close(kernel_calls[1]);
	assert_int_equal(waitpid(child, NULL, 0), child);
	close_ends(pair, 2);
}

FABRIC_TEST(the_passive_endpoint_keeps_to_the_side_ports)
{
	struct invitation invitation;
	struct end end;

	settings.side_port_first = 20000 + getpid() % 10000;
	settings.side_port_last = settings.side_port_first + 20;
	invite(&end, LINK_WINDOW, &invitation);
	assert_in_range(invitation.port, settings.side_port_first, settings.side_port_last);
	settings.side_port_first = settings.side_port_last = 0;
	close_ends(&end, 1);
}

FABRIC_TEST(another_host_is_turned_away_at_once)
{
	struct sockaddr_in stranger = { AF_INET, 0, { htonl(INADDR_LOOPBACK + 1) }, { 0 } }, listener = stranger;
	struct invitation invitation;
	struct end end;

	if (transport->path != PATH_SOCKETS || !IN6_IS_ADDR_V4MAPPED(&anchor.local))
		skip();
	invite(&end, LINK_WINDOW, &invitation);
	listener.sin_addr.s_addr = anchor.local.s6_addr32[3];
	listener.sin_port = htons(invitation.port);

	struct pollfd caller = { socket(AF_INET, SOCK_STREAM, 0), POLLIN, 0 };

	assert_int_equal(bind(caller.fd, (struct sockaddr *)&stranger, sizeof stranger), 0);
	assert_int_equal(connect(caller.fd, (struct sockaddr *)&listener, sizeof listener), 0);
	for (uint64_t deadline = clock_now() + 10 * SECOND; !poll(&caller, 1, 1); fabric_progress(true))
		assert_true(clock_now() < deadline);
	assert_int_equal(read(caller.fd, &(char){ 0 }, 1), 0);
	close(caller.fd);
	close_ends(&end, 1);
}

/* It leaves bytes unread, and its own last ones are not pushed. */
static void write_and_die(const struct invitation *invitation, bool revokes)
{
	struct end end;

	fabric_forget();
	follow(&end, LINK_WINDOW, invitation);
	await_state(&end, LINK_UP);
	raise(SIGSTOP);
	for (size_t i = 0; i < 1000; i++) {
		end.link->tx_ring[i] = byte_at(i, 0);
		end.link->ops->publish(end.link, 1);
	}
	if (revokes)
		fabric_revoke_durability(end.link);
	raise(SIGKILL);
}

FABRIC_TEST(a_death_ends_a_durable_link_in_order_unless_that_was_revoked)
{
	if (transport->path != PATH_SOCKETS)
		skip();
	for (int revokes = 0; revokes < 2; revokes++) {
		struct invitation invitation;
		struct end end;

		invite(&end, LINK_WINDOW, &invitation);

		pid_t child = fork();

		if (!child)
			write_and_die(&invitation, revokes);
		await_state(&end, LINK_UP);
		assert_int_equal(waitpid(child, NULL, WUNTRACED), child);
		write_some(end.link, 0, 100);
		kill(child, SIGCONT);
		assert_int_equal(waitpid(child, NULL, 0), child);
		write_some(end.link, 0, 100);
		await_state(&end, LINK_DOWN);
		assert_int_equal(end.link->durable, !revokes);
		if (!revokes)
			assert_int_equal(read_some(end.link, 0, SIZE_MAX), 1000);
		close_ends(&end, 1);
	}
}

FABRIC_TEST(shutting_down_leaves_no_descriptor_or_thread)
{
	int descriptors = count_entries("/proc/self/fd"), threads = count_entries("/proc/self/task");

	exchange_on_new_pair(LINK_WINDOW, 100, 4);
	fabric_shut_down();
	assert_int_equal(fabric_wait_fd(), -1);
	assert_int_equal(count_entries("/proc/self/fd"), descriptors);
	assert_int_equal(count_entries("/proc/self/task"), threads);
}

FABRIC_TEST(a_missing_provider_is_named)
{
	assert_int_equal(fabric_prepare(&(struct transport){ PATH_OFI, "absent" }, &anchor), REASON_NO_PROVIDER);
}

int main(int count, char **arguments)
{
	return run_on_transport(count, arguments);
}
