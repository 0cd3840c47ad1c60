/* Making and ending MSG connections. */
#include "tests/system/providers/rig.h"

static struct connection_event call(const void *data, size_t length)
{
	struct sockaddr_storage name;

	open_node(&a);
	open_node(&b);
	open_listener(&b);
	name = name_of(&b.listener->fid);
	OK(fi_connect(open_endpoint(&a, a.info), &name, data, length));
	return next_event(&b, FI_CONNREQ);
}

SCENARIO(connection_data_travels_both_ways, EVERYWHERE | MSG)
{
	uint8_t *out = pattern(300, 1), *back = pattern(256, 2);
	struct connection_event event = call(out, 300);
	size_t limit, size = sizeof(limit);

	OK(fi_getopt(&b.listener->fid, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &limit, &size));
	assert_int_equal(limit, 256);
	assert_int_equal(event.length, 256);
	assert_memory_equal(event.data, out, 256);
	assert_ptr_equal(event.fid, &b.listener->fid);
	assert_int_equal(fi_inject(a.endpoint, "early", 5, 0), -FI_EAGAIN);
	OK(fi_accept(open_endpoint(&b, event.info), back, 256));
	fi_freeinfo(event.info);
	event = next_event(&a, FI_CONNECTED);
	assert_int_equal(event.length, 256);
	assert_memory_equal(event.data, back, 256);
}

SCENARIO(a_rejection_carries_its_data, EVERYWHERE | MSG)
{
	struct connection_event event = call(NULL, 0);
	struct fi_eq_err_entry error;

	OK(fi_reject(b.listener, event.info->handle, "not now", 8));
	fi_freeinfo(event.info);
	error = next_event_error(&a);
	assert_int_equal(error.err, FI_ECONNREFUSED);
	assert_ptr_equal(error.fid, &a.endpoint->fid);
	assert_int_equal(error.err_data_size, 8);
	assert_string_equal(error.err_data, "not now");
	assert_int_equal(fi_inject(a.endpoint, "x", 1, 0), -FI_ENOTCONN);
}

/* The address is bound, so that nobody else can have it, but it does not listen. */
SCENARIO(calling_a_closed_address_is_refused, EVERYWHERE | MSG)
{
	struct sockaddr_storage name;

	open_node(&a);
	open_node(&b);
	OK(fi_passive_ep(b.fabric, b.info, &b.listener, NULL));
	keep(&b.listener->fid);
	name = name_of(&b.listener->fid);
	OK(fi_connect(open_endpoint(&a, a.info), &name, NULL, 0));
	assert_int_equal(next_event_error(&a).err, FI_ECONNREFUSED);
}

SCENARIO(a_request_outlives_its_caller_and_its_listener, USUAL | MSG)
{
	struct connection_event event = call(NULL, 0);
	struct fi_eq_err_entry error = { 0 };
	struct fi_eq_cm_entry entry;
	ssize_t result;
	uint32_t type;

	close_now(&a.endpoint->fid);
	close_now(&b.listener->fid);
	pump_for(10);
	OK(fi_accept(open_endpoint(&b, event.info), NULL, 0));
	fi_freeinfo(event.info);
	AWAIT((result = fi_eq_read(b.events, &type, &entry, sizeof(entry), 0)) != -FI_EAGAIN);
	if (result > 0)
		next_event(&b, FI_SHUTDOWN);
	else
		assert_int_equal(fi_eq_readerr(b.events, &error, 0), sizeof(error));
}

SCENARIO(both_ends_know_both_names, EVERYWHERE | MSG)
{
	struct sockaddr_storage peer = { 0 }, name;
	size_t length = sizeof(peer);

	open_pair();
	OK(fi_getpeer(b.endpoint, &peer, &length));
	name = name_of(&a.endpoint->fid);
	assert_memory_equal(&peer, &name, length);
	OK(fi_getpeer(a.endpoint, &peer, &length));
	name = name_of(&b.listener->fid);
	assert_memory_equal(&peer, &name, length);
	length = 2;
	assert_int_equal(fi_getname(&a.endpoint->fid, &name, &length), -FI_ETOOSMALL);
	assert_true(length >= sizeof(struct sockaddr_in));
}

SCENARIO(a_caller_can_choose_its_address_and_port, BOTH | MSG)
{
	struct sockaddr_storage chosen, seen = { 0 };
	size_t length = sizeof(seen);
	struct fid_pep *holder;

	rig.host = "127.0.0.9";
	open_node(&a);
	rig.host = "127.0.0.1";
	open_node(&b);
	OK(fi_passive_ep(a.fabric, a.info, &holder, NULL));
	keep(&holder->fid);
	chosen = name_of(&holder->fid);
	a.info->handle = &holder->fid;
	join(&a, &b);
	a.info->handle = NULL;
	OK(fi_getpeer(b.endpoint, &seen, &length));
	assert_memory_equal(&seen, &chosen, length);
	assert_int_equal(ntohl(((struct sockaddr_in *)&seen)->sin_addr.s_addr), 0x7f000009);
}

SCENARIO(an_address_has_one_listener, BOTH | MSG)
{
	struct sockaddr_storage name;
	struct fid_pep *second;

	open_node(&a);
	open_listener(&a);
	name = name_of(&a.listener->fid);
	OK(fi_passive_ep(a.fabric, a.info, &second, NULL));
	keep(&second->fid);
	assert_int_equal(fi_setname(&second->fid, &name, sizeof(name)), -FI_EADDRINUSE);
}

SCENARIO(shutdown_comes_after_the_last_message, EVERYWHERE | MSG)
{
	enum { SIZE = 300000 };
	uint8_t *sent = pattern(SIZE, 1), *received = allocate(SIZE);

	open_pair();
	OK(fi_recv(b.endpoint, received, SIZE, NULL, 0, CONTEXT(1)));
	OK(fi_recv(b.endpoint, received, SIZE, NULL, 0, CONTEXT(2)));
	OK(fi_send(a.endpoint, sent, SIZE, NULL, 0, CONTEXT(3)));
	completion(&a, CONTEXT(3));
	OK(fi_shutdown(a.endpoint, 0));
	assert_ptr_equal(next_event(&a, FI_SHUTDOWN).fid, &a.endpoint->fid);
	assert_ptr_equal(next_event(&b, FI_SHUTDOWN).fid, &b.endpoint->fid);
	completion(&b, CONTEXT(1));
	assert_memory_equal(received, sent, SIZE);
	failure(&b, CONTEXT(2), FI_ECANCELED);
	assert_int_equal(fi_inject(b.endpoint, "x", 1, 0), -FI_ENOTCONN);
}

SCENARIO(a_message_cut_short_is_an_error, USUAL | MSG)
{
	enum { SIZE = 64 << 20 };
	uint8_t *buffer = allocate(SIZE), *sent = allocate(SIZE);

	sent[0] = 1;
	open_pair();
	OK(fi_recv(b.endpoint, buffer, SIZE, NULL, 0, CONTEXT(1)));
	OK(fi_send(a.endpoint, sent, SIZE, NULL, 0, CONTEXT(2)));
	close_now(&a.endpoint->fid);
	failure(&b, CONTEXT(1), 0);
	assert_int_equal(buffer[0], 1);
	next_event(&b, FI_SHUTDOWN);
	expect_silence(&a);
}

SCENARIO(sending_to_a_closed_peer_ends_without_a_signal, USUAL | MSG)
{
	struct deadline deadline = deadline_start();
	ssize_t result;

	open_pair();
	close_now(&b.endpoint->fid);
	for (int i = 0; (result = fi_inject(a.endpoint, "x", 1, 0)) != -FI_ENOTCONN; i++) {
		assert_true(!result || result == -FI_EAGAIN);
		if (i > 10)
			pump_until(&deadline);
	}
	next_event(&a, FI_SHUTDOWN);
}

SCENARIO(a_silent_peer_is_reported_dead, RXD | RELIABLE)
{
	char byte;

	setenv("FI_FABSOCK_RXD_RETRIES", "6", 1);
	open_pair();
	exchange(&a, &b);
	wire_set(WIRE_CUT);
	OK(fi_read(a.endpoint, &byte, 1, NULL, a.peer, 0, 1, CONTEXT(1)));
	failure(&a, CONTEXT(1), FI_ETIMEDOUT);
	assert_true(wire_dropped() >= 7);
	if (rig.type == FI_EP_MSG)
		next_event(&a, FI_SHUTDOWN);
}

SCENARIO(a_sender_that_dies_in_mid_message_is_reported_dead, RXD | RELIABLE)
{
	enum { SIZE = 32 << 20 };
	uint8_t *received = allocate(SIZE), *sent = allocate(SIZE);

	sent[0] = 1;
	setenv("FI_FABSOCK_RXD_RETRIES", "6", 1);
	open_pair();
	OK(fi_recv(b.endpoint, received, SIZE, NULL, FI_ADDR_UNSPEC, CONTEXT(1)));
	OK(fi_send(a.endpoint, sent, SIZE, NULL, a.peer, NULL));
	AWAIT(received[0]);
	wire_set(WIRE_CUT);
	failure(&b, CONTEXT(1), FI_ETIMEDOUT);
}

SCENARIO(the_peer_limit_refuses_further_callers, RXD | MSG)
{
	struct sockaddr_storage name;

	open_node(&a);
	setenv("FI_FABSOCK_RXD_PEER_LIMIT", "2", 1);
	open_node(&b);
	join(&a, &b);
	join(&a, &b);
	name = name_of(&b.listener->fid);
	OK(fi_connect(open_endpoint(&a, a.info), &name, NULL, 0));
	assert_int_equal(next_event_error(&a).err, FI_ECONNREFUSED);
}

SCENARIO(many_connections_share_one_queue, USUAL | MSG)
{
	enum { COUNT = 100 };
	struct fid_ep *callers[COUNT];
	unsigned *received = allocate(COUNT * sizeof(*received));

	open_node(&a);
	open_node(&b);
	for (unsigned i = 0; i < COUNT; i++) {
		join(&a, &b);
		callers[i] = a.endpoint;
		OK(fi_recv(b.endpoint, &received[i], sizeof(*received), NULL, 0, &received[i]));
	}
	for (unsigned i = 0; i < COUNT; i++)
		OK(fi_inject(callers[i], &i, sizeof(i), 0));
	for (unsigned i = 0; i < COUNT; i++) {
		unsigned *slot = next_from(b.queue, NULL).op_context;

		assert_int_equal(*slot, slot - received);
	}
}
