#include "tests/system/providers/rig.h"

#define ANY FI_ADDR_UNSPEC

static ssize_t receive_with(void *bytes, size_t length, uint64_t tag, void *context, uint64_t flags)
{
	struct fi_msg_tagged message = { &(struct iovec){ bytes, length }, NULL, 1, ANY, tag, 0, context, 0 };

	return fi_trecvmsg(b.endpoint, &message, flags);
}

static struct fi_cq_tagged_entry peek_until_found(uint64_t tag, void *context, uint64_t flags)
{
	struct deadline deadline = deadline_start();
	struct fi_cq_tagged_entry entry;

	for (;; pump_until(&deadline)) {
		OK(receive_with(NULL, 0, tag, context, FI_PEEK | flags));
		if (fi_cq_read(b.queue, &entry, 1) == 1)
			return entry;
		failure(&b, context, FI_ENOMSG);
	}
}

SCENARIO(tags_and_masks_choose_the_receive, EVERYWHERE | RELIABLE | DGRAM)
{
	char bytes[3][8];

	open_pair();
	OK(fi_trecv(b.endpoint, bytes[0], 8, NULL, ANY, 0x1234, 0, CONTEXT(0)));
	OK(fi_trecv(b.endpoint, bytes[1], 8, NULL, ANY, 0xab00, 0xff, CONTEXT(1)));
	OK(fi_trecv(b.endpoint, bytes[2], 8, NULL, ANY, 0, UINT64_MAX, CONTEXT(2)));
	exchange(&a, &b);
	POST(fi_tinject(a.endpoint, "masked", 7, a.peer, 0xab42));
	POST(fi_tinjectdata(a.endpoint, "any", 4, 9, a.peer, 1ULL << 63));
	POST(fi_tsend(a.endpoint, "exact", 6, NULL, a.peer, 0x1234, CONTEXT(3)));
	assert_int_equal(completion(&b, CONTEXT(1)).tag, 0xab42);
	assert_int_equal(completion(&b, CONTEXT(2)).data, 9);
	assert_int_equal(completion(&b, CONTEXT(0)).flags, FI_TAGGED | FI_RECV);
	assert_int_equal(completion(&a, CONTEXT(3)).flags, FI_TAGGED | FI_SEND);
	assert_string_equal(bytes[0], "exact");
	assert_string_equal(bytes[1], "masked");
	assert_string_equal(bytes[2], "any");
}

SCENARIO(unexpected_messages_match_in_any_order_of_tags, USUAL | RELIABLE | DGRAM)
{
	unsigned value;

	open_pair();
	for (unsigned i = 0; i < 20; i++)
		POST(fi_tinject(a.endpoint, &i, sizeof(i), a.peer, i % 10));
	exchange(&a, &b);
	for (unsigned i = 0; i < 20; i++) {
		OK(receive_with(&value, sizeof(value), 9 - i / 2, CONTEXT(i), 0));
		completion(&b, CONTEXT(i));
		assert_int_equal(value, 9 - i / 2 + i % 2 * 10);
	}
}

SCENARIO(peek_claim_and_discard, USUAL | RELIABLE | DGRAM)
{
	struct fi_context claims[2];
	struct fi_cq_tagged_entry entry;
	char bytes[8];

	open_pair();
	OK(receive_with(NULL, 0, 7, CONTEXT(1), FI_PEEK));
	failure(&b, CONTEXT(1), FI_ENOMSG);
	assert_int_equal(receive_with(NULL, 0, 7, CONTEXT(1), FI_DISCARD), -FI_EINVAL);
	POST(fi_tinjectdata(a.endpoint, "first", 6, 42, a.peer, 7));
	POST(fi_tinject(a.endpoint, "second", 7, a.peer, 7));
	POST(fi_tinject(a.endpoint, "3rd", 4, a.peer, 7));
	POST(fi_tinject(a.endpoint, "last", 5, a.peer, 7));
	entry = peek_until_found(7, CONTEXT(1), 0);
	assert_int_equal(entry.len, 6);
	assert_int_equal(entry.data, 42);
	assert_int_equal(peek_until_found(7, &claims[0], FI_CLAIM).len, 6);
	assert_int_equal(peek_until_found(7, CONTEXT(1), FI_DISCARD).len, 7);
	assert_int_equal(peek_until_found(7, &claims[1], FI_CLAIM).len, 4);
	OK(receive_with(NULL, 0, 7, &claims[1], FI_CLAIM | FI_DISCARD));
	completion(&b, &claims[1]);
	OK(receive_with(bytes, 8, 7, CONTEXT(2), 0));
	completion(&b, CONTEXT(2));
	assert_string_equal(bytes, "last");
	OK(receive_with(bytes, 8, 7, &claims[0], FI_CLAIM));
	completion(&b, &claims[0]);
	assert_string_equal(bytes, "first");
}

SCENARIO(a_message_too_large_to_buffer_can_be_peeked_claimed_and_discarded, USUAL | RELIABLE)
{
	enum { SIZE = 500000 };
	uint8_t *sent = pattern(SIZE, 1), *received = allocate(SIZE);
	struct fi_context claim;

	rig.hints->rx_attr->total_buffered_recv = 4096;
	open_pair();
	POST(fi_tsend(a.endpoint, sent, SIZE, NULL, a.peer, 1, NULL));
	POST(fi_tsend(a.endpoint, sent, SIZE, NULL, a.peer, 2, NULL));
	assert_int_equal(peek_until_found(1, CONTEXT(1), FI_DISCARD).len, SIZE);
	assert_int_equal(peek_until_found(2, &claim, FI_CLAIM).len, SIZE);
	OK(receive_with(received, SIZE, 2, &claim, FI_CLAIM));
	completion(&b, &claim);
	assert_memory_equal(received, sent, SIZE);
	exchange(&a, &b);
}

SCENARIO(a_receive_takes_over_a_message_that_is_half_here, USUAL | RDM)
{
	enum { SIZE = 12 << 20 };
	uint8_t *sent = pattern(SIZE, 1), *received = allocate(SIZE);

	open_pair();
	POST(fi_tsend(a.endpoint, sent, SIZE, NULL, a.peer, 1, NULL));
	peek_until_found(1, CONTEXT(1), 0);
	OK(receive_with(received, SIZE, 1, CONTEXT(2), 0));
	completion(&b, CONTEXT(2));
	OK(memcmp(received, sent, SIZE));
}
