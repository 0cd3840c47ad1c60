/* Plain messages, queue limits and completions. */
#include "tests/system/providers/rig.h"

#define ANY FI_ADDR_UNSPEC

static ssize_t send_with(const void *bytes, size_t length, void *context, uint64_t flags)
{
	struct fi_msg message = { &(struct iovec){ (void *)bytes, length }, NULL, 1, a.peer, context, 0 };

	return fi_sendmsg(a.endpoint, &message, flags);
}

static void receive_with(void *bytes, size_t length, void *context, uint64_t flags)
{
	OK(fi_recvmsg(b.endpoint, &(struct fi_msg){ &(struct iovec){ bytes, length }, NULL, 1, ANY, context, 0 },
		      flags));
}

SCENARIO(every_size_arrives_whole, EVERYWHERE | RELIABLE | DGRAM)
{
	static const size_t sizes[] = { 0, 1, 255, 256, 257, 1439, 4096, 16320, 65000, 65537, 1 << 20, (3 << 20) + 1 };

	open_pair();
	for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes) && sizes[i] <= a.info->ep_attr->max_msg_size; i++) {
		uint8_t *sent = pattern(sizes[i], i), *received = allocate(sizes[i] + 1);
		struct fi_cq_tagged_entry entry;

		OK(fi_recv(b.endpoint, received, sizes[i] + 1, NULL, ANY, CONTEXT(1)));
		POST(fi_senddata(a.endpoint, sent, sizes[i], NULL, UINT64_MAX - i, a.peer, CONTEXT(2)));
		assert_int_equal(completion(&a, CONTEXT(2)).flags, FI_MSG | FI_SEND);
		entry = completion(&b, CONTEXT(1));
		assert_int_equal(entry.flags, FI_MSG | FI_RECV | FI_REMOTE_CQ_DATA);
		assert_int_equal(entry.len, sizes[i]);
		assert_int_equal(entry.data, UINT64_MAX - i);
		assert_memory_equal(received, sent, sizes[i]);
		assert_int_equal(received[sizes[i]], 0);
	}
}

SCENARIO(vectors_gather_and_scatter, USUAL | RELIABLE | DGRAM)
{
	uint8_t *sent = pattern(40000, 1), *received = allocate(40000);
	struct iovec out[5] = { { sent, 3 }, { sent, 0 }, { sent + 3, 30000 }, { sent + 30003, 9997 } };
	struct iovec in[] = { { received + 39000, 1000 }, { received, 20000 }, { received + 20000, 19000 } };

	open_pair();
	assert_int_equal(fi_sendv(a.endpoint, out, NULL, 5, a.peer, NULL), -FI_EINVAL);
	OK(fi_recvv(b.endpoint, in, NULL, 3, ANY, CONTEXT(1)));
	POST(fi_sendv(a.endpoint, out, NULL, 4, a.peer, CONTEXT(2)));
	assert_int_equal(completion(&b, CONTEXT(1)).len, 40000);
	assert_memory_equal(received + 39000, sent, 1000);
	assert_memory_equal(received, sent + 1000, 39000);
}

SCENARIO(inject_copies_and_reports_nothing, USUAL | RELIABLE | DGRAM)
{
	uint8_t *sent = pattern(257, 1), *expected = pattern(256, 1), received[256];

	open_pair();
	assert_int_equal(fi_inject(a.endpoint, sent, 257, a.peer), -FI_EMSGSIZE);
	POST(fi_injectdata(a.endpoint, sent, 256, 77, a.peer));
	memset(sent, 0, 256);
	OK(fi_recv(b.endpoint, received, sizeof(received), NULL, ANY, CONTEXT(1)));
	assert_int_equal(completion(&b, CONTEXT(1)).data, 77);
	assert_memory_equal(received, expected, 256);
	expect_silence(&a);
}

SCENARIO(a_long_message_is_truncated_and_the_next_is_not_harmed, USUAL | RELIABLE | DGRAM)
{
	uint8_t *sent = pattern(50000, 1), *received = allocate(101);
	struct fi_cq_err_entry error;

	open_pair();
	OK(fi_recv(b.endpoint, received, 100, NULL, ANY, CONTEXT(1)));
	POST(fi_send(a.endpoint, sent, 50000, NULL, a.peer, CONTEXT(2)));
	error = failure(&b, CONTEXT(1), FI_ETRUNC);
	assert_int_equal(error.len, 100);
	assert_int_equal(error.olen, 49900);
	assert_memory_equal(received, sent, 100);
	assert_int_equal(received[100], 0);
	exchange(&a, &b);
}

SCENARIO(order_holds_in_both_directions_at_once, EVERYWHERE | RELIABLE)
{
	enum { COUNT = 400, STEP = 37 };
	struct node *nodes[] = { &a, &b };
	uint8_t *sent = pattern(COUNT * STEP + COUNT, 1), *received = allocate(COUNT * STEP);

	rig.bind_flags |= FI_SELECTIVE_COMPLETION;
	open_pair();
	for (size_t i = 0; i < 2 * COUNT; i++)
		POST(fi_send(nodes[i % 2]->endpoint, sent + i / 2, i / 2 * STEP, NULL, nodes[i % 2]->peer, NULL));
	for (size_t i = 0; i < 2 * COUNT; i++) {
		struct fi_msg message = { &(struct iovec){ received, COUNT * STEP }, NULL, 1, ANY, CONTEXT(i), 0 };

		OK(fi_recvmsg(nodes[i % 2]->endpoint, &message, FI_COMPLETION));
		assert_int_equal(completion(nodes[i % 2], CONTEXT(i)).len, i / 2 * STEP);
		assert_memory_equal(received, sent + i / 2, i / 2 * STEP);
	}
}

/* Far more is offered than the receiver and the network can hold. */
SCENARIO(unexpected_messages_push_back_and_none_is_lost, USUAL | RELIABLE)
{
	enum { SIZE = 1 << 20, COUNT = 40, QUEUE = 8 };
	uint8_t *sent = pattern(SIZE + COUNT, 1), *received = allocate(SIZE);
	unsigned posted = 0;

	rig.hints->rx_attr->total_buffered_recv = 2 * SIZE + 4096;
	rig.hints->tx_attr->size = QUEUE;
	open_pair();
	for (int round = 0; round < 5; round++, pump_for(10))
		while (posted < COUNT && !fi_send(a.endpoint, sent + posted, SIZE, NULL, a.peer, NULL))
			posted++;
	assert_in_range(posted, QUEUE, COUNT - 1);
	for (unsigned i = 0; i < COUNT; i++) {
		while (posted < COUNT && !fi_send(a.endpoint, sent + posted, SIZE, NULL, a.peer, NULL))
			posted++;
		OK(fi_recv(b.endpoint, received, SIZE, NULL, ANY, CONTEXT(i)));
		completion(&b, CONTEXT(i));
		OK(memcmp(received, sent + i, SIZE));
	}
}

SCENARIO(datagrams_beyond_the_budget_are_dropped, SOCKETS | DGRAM)
{
	uint8_t *sent = pattern(65001, 1), received[1000];

	rig.hints->rx_attr->total_buffered_recv = 1500;
	open_pair();
	assert_int_equal(fi_send(a.endpoint, sent, 65001, NULL, a.peer, NULL), -FI_EMSGSIZE);
	OK(fi_trecv(b.endpoint, NULL, 0, NULL, ANY, 1, 0, CONTEXT(1)));
	for (int i = 0; i < 3; i++)
		OK(fi_send(a.endpoint, sent + i, 1000, NULL, a.peer, NULL));
	OK(fi_tinject(a.endpoint, NULL, 0, a.peer, 1));
	completion(&b, CONTEXT(1));
	OK(fi_recv(b.endpoint, received, 1000, NULL, ANY, CONTEXT(2)));
	completion(&b, CONTEXT(2));
	assert_memory_equal(received, sent, 1000);
	exchange(&a, &b);
}

SCENARIO(the_receive_queue_is_bounded, BOTH | RELIABLE)
{
	char bytes[8];

	rig.hints->rx_attr->size = 3;
	open_pair();
	for (int i = 0; i < 3; i++)
		OK(fi_recv(b.endpoint, bytes, 8, NULL, ANY, CONTEXT(i)));
	assert_int_equal(fi_recv(b.endpoint, bytes, 8, NULL, ANY, NULL), -FI_EAGAIN);
	POST(fi_inject(a.endpoint, "x", 1, a.peer));
	completion(&b, CONTEXT(0));
	OK(fi_recv(b.endpoint, bytes, 8, NULL, ANY, NULL));
}

SCENARIO(a_cancelled_receive_takes_no_message, USUAL | RELIABLE | DGRAM)
{
	char first[8] = "";

	open_pair();
	OK(fi_recv(b.endpoint, first, 8, NULL, ANY, CONTEXT(1)));
	OK(fi_trecv(b.endpoint, first, 8, NULL, ANY, 5, 0, CONTEXT(2)));
	OK(fi_cancel(&b.endpoint->fid, CONTEXT(2)));
	OK(fi_cancel(&b.endpoint->fid, CONTEXT(1)));
	OK(fi_cancel(&b.endpoint->fid, CONTEXT(1)));
	assert_int_equal(failure(&b, CONTEXT(2), FI_ECANCELED).flags, FI_TAGGED | FI_RECV);
	failure(&b, CONTEXT(1), FI_ECANCELED);
	exchange(&a, &b);
	assert_string_equal(first, "");
}

static void expect_slice(void *context, const uint8_t *place, const uint8_t *sent, size_t length, bool last)
{
	struct fi_cq_tagged_entry entry = completion(&b, context);

	assert_ptr_equal(entry.buf, place);
	assert_int_equal(entry.len, length);
	assert_int_equal(entry.flags & FI_MULTI_RECV, last ? FI_MULTI_RECV : 0);
	assert_memory_equal(place, sent, length);
}

SCENARIO(a_multi_receive_buffer_fills_and_is_released, USUAL | RELIABLE | DGRAM)
{
	uint8_t *sent = pattern(300, 1), *one = allocate(250), *two = allocate(250), *three = allocate(250);
	size_t minimum = 60;

	open_pair();
	OK(fi_setopt(&b.endpoint->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, sizeof(minimum)));
	POST(fi_inject(a.endpoint, sent, 100, a.peer));
	pump_for(5);
	receive_with(one, 250, CONTEXT(1), FI_MULTI_RECV);
	receive_with(two, 250, CONTEXT(2), FI_MULTI_RECV);
	receive_with(three, 250, CONTEXT(3), FI_MULTI_RECV);
	POST(fi_inject(a.endpoint, sent + 1, 100, a.peer));
	POST(fi_inject(a.endpoint, sent + 2, 100, a.peer));
	POST(fi_inject(a.endpoint, sent + 3, 200, a.peer));
	expect_slice(CONTEXT(1), one, sent, 100, false);
	expect_slice(CONTEXT(1), one + 100, sent + 1, 100, true);
	expect_slice(CONTEXT(2), two, sent + 2, 100, false);
	assert_int_equal(completion(&b, CONTEXT(2)).flags, FI_MULTI_RECV);
	expect_slice(CONTEXT(3), three, sent + 3, 200, true);
}

SCENARIO(selective_completion_reports_what_asks_and_what_fails, USUAL | RELIABLE | DGRAM)
{
	char bytes[3][8];

	rig.bind_flags |= FI_SELECTIVE_COMPLETION;
	open_pair();
	receive_with(bytes[0], 8, CONTEXT(1), 0);
	receive_with(bytes[1], 8, CONTEXT(2), FI_COMPLETION);
	receive_with(bytes[2], 1, CONTEXT(3), 0);
	POST(send_with("one", 4, CONTEXT(4), FI_MORE));
	POST(send_with("two", 4, CONTEXT(5), FI_COMPLETION));
	POST(send_with("long", 5, CONTEXT(6), 0));
	completion(&a, CONTEXT(5));
	completion(&b, CONTEXT(2));
	failure(&b, CONTEXT(3), FI_ETRUNC);
	assert_string_equal(bytes[0], "one");
	expect_silence(&a);
}

SCENARIO(completion_levels_wait_for_the_peer_or_do_not, USUAL | RELIABLE)
{
	static const uint64_t levels[] = { FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE };
	struct fi_cq_tagged_entry entry;
	char bytes[8];

	open_pair();
	exchange(&a, &b);
	for (size_t i = 0; i < 2; i++) {
		memset(bytes, 0, sizeof(bytes));
		receive_with(bytes, 8, CONTEXT(1), 0);
		OK(send_with("level", 6, CONTEXT(2), levels[i]));
		assert_int_equal(fi_cq_sread(a.queue, &entry, 1, NULL, 10), -FI_EAGAIN);
		completion(&a, CONTEXT(2));
		assert_string_equal(bytes, "level");
	}
	OK(send_with("x", 1, CONTEXT(3), FI_INJECT_COMPLETE));
	assert_int_equal(fi_cq_sread(a.queue, &entry, 1, NULL, PATIENCE_MS), 1);
	assert_int_equal(send_with("x", 1, NULL, FI_MATCH_COMPLETE), -FI_EBADFLAGS);
}

SCENARIO(each_format_has_its_size, BOTH | RDM)
{
	static const size_t sizes[] = { 0, sizeof(struct fi_cq_entry), sizeof(struct fi_cq_msg_entry),
					sizeof(struct fi_cq_data_entry), sizeof(struct fi_cq_tagged_entry) };

	open_node(&b);
	for (int format = FI_CQ_FORMAT_CONTEXT; format <= FI_CQ_FORMAT_TAGGED; format++) {
		void **entries = allocate(2 * sizes[format] + sizeof(void *));
		size_t stride = sizes[format] / sizeof(void *), threshold = 2;

		rig.queue_attr.format = format;
		rig.queue_attr.wait_cond = FI_CQ_COND_THRESHOLD;
		open_node(&a);
		join(&a, &b);
		exchange(&a, &b);
		OK(fi_send(a.endpoint, "x", 1, NULL, a.peer, CONTEXT(1)));
		OK(fi_send(a.endpoint, "y", 1, NULL, a.peer, CONTEXT(2)));
		assert_int_equal(fi_cq_sread(a.queue, entries, 2, &threshold, PATIENCE_MS), 2);
		assert_ptr_equal(entries[0], CONTEXT(1));
		assert_ptr_equal(entries[stride], CONTEXT(2));
		assert_null(entries[2 * stride]);
	}
}

SCENARIO(an_alias_has_flags_of_its_own, BOTH | RELIABLE)
{
	uint64_t flags = FI_TRANSMIT;
	struct fid_ep *alias = NULL;

	rig.bind_flags |= FI_SELECTIVE_COMPLETION;
	open_pair();
	OK(fi_ep_alias(a.endpoint, &alias, FI_TRANSMIT | FI_COMPLETION));
	keep(&alias->fid);
	OK(fi_control(&alias->fid, FI_GETOPSFLAG, &flags));
	assert_int_equal(flags, FI_COMPLETION);
	POST(fi_send(a.endpoint, "x", 1, NULL, a.peer, CONTEXT(1)));
	POST(fi_send(alias, "y", 1, NULL, a.peer, CONTEXT(2)));
	completion(&a, CONTEXT(2));
	assert_int_equal(fi_close(&a.endpoint->fid), -FI_EBUSY);
}

SCENARIO(small_packets_and_windows_are_honoured, RXD | MSG)
{
	uint8_t *sent = pattern(20000, 1), *received = allocate(20000);

	open_node(&a);
	setenv("FI_FABSOCK_RXD_PACKET_SIZE", "300", 1);
	setenv("FI_FABSOCK_RXD_WINDOW", "2", 1);
	open_node(&b);
	wire_set(WIRE_LOSSY);
	join(&a, &b);
	OK(fi_recv(b.endpoint, received, 20000, NULL, ANY, CONTEXT(1)));
	OK(fi_send(a.endpoint, sent, 20000, NULL, a.peer, NULL));
	completion(&b, CONTEXT(1));
	assert_memory_equal(received, sent, 20000);
	assert_int_equal(wire_largest_packet(), 300);
}
