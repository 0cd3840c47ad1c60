#include "tests/system/providers/rig.h"

#define REMOTE (FI_REMOTE_READ | FI_REMOTE_WRITE)

enum { KEY = 77 };

SCENARIO(writes_and_reads_of_every_size, EVERYWHERE | RELIABLE)
{
	enum { LARGEST = 2 << 20 };
	static const size_t sizes[] = { 0, 1, 256, 257, 70000, LARGEST };
	uint8_t *memory = allocate(LARGEST + 8);

	open_pair();
	open_region(&b, memory, LARGEST + 8, REMOTE, KEY);
	for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes); i++) {
		uint8_t *sent = pattern(sizes[i], i), *fetched = allocate(sizes[i]);

		POST(fi_write(a.endpoint, sent, sizes[i], NULL, a.peer, 8, KEY, CONTEXT(1)));
		assert_int_equal(completion(&a, CONTEXT(1)).flags, FI_RMA | FI_WRITE);
		assert_memory_equal(memory + 8, sent, sizes[i]);
		POST(fi_read(a.endpoint, fetched, sizes[i], NULL, a.peer, 8, KEY, CONTEXT(2)));
		assert_int_equal(completion(&a, CONTEXT(2)).flags, FI_RMA | FI_READ);
		assert_memory_equal(fetched, sent, sizes[i]);
	}
	expect_silence(&b);
}

SCENARIO(remote_data_is_reported_after_the_bytes_and_takes_no_receive, USUAL | RELIABLE)
{
	uint8_t *memory = allocate(100000), *sent = pattern(100000, 1);
	struct fi_cq_tagged_entry entry;

	open_pair();
	open_region(&b, memory, 100000, FI_REMOTE_WRITE, KEY);
	POST(fi_writedata(a.endpoint, sent, 100000, NULL, 0xfeedfacecafe, a.peer, 0, KEY, NULL));
	POST(fi_inject_writedata(a.endpoint, NULL, 0, 5, a.peer, 0, 0));
	entry = completion(&b, NULL);
	assert_memory_equal(memory, sent, 100000);
	assert_int_equal(entry.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
	assert_int_equal(entry.len, 100000);
	assert_int_equal(entry.data, 0xfeedfacecafe);
	assert_int_equal(completion(&b, NULL).data, 5);
}

SCENARIO(one_operation_spans_several_buffers_and_regions, USUAL | RELIABLE)
{
	uint8_t *one = allocate(1000), *two = allocate(1000), *sent = pattern(900, 1), *fetched = allocate(900);
	struct fi_rma_iov targets[] = { { 500, 500, 1 }, { 0, 100, 2 }, { 700, 300, 2 } };
	struct iovec out[] = { { sent, 1 }, { sent + 1, 899 } }, in[] = { { fetched, 650 }, { fetched + 650, 250 } };
	struct fi_msg_rma message = { out, NULL, 2, 0, targets, 3, CONTEXT(1), 0 };

	open_pair();
	open_region(&b, one, 1000, REMOTE, 1);
	open_region(&b, two, 1000, REMOTE, 2);
	message.addr = a.peer;
	POST(fi_writemsg(a.endpoint, &message, 0));
	message.msg_iov = in;
	POST(fi_readmsg(a.endpoint, &message, 0));
	completion(&a, CONTEXT(1));
	completion(&a, CONTEXT(1));
	assert_memory_equal(one + 500, sent, 500);
	assert_memory_equal(two + 700, sent + 600, 300);
	assert_memory_equal(fetched, sent, 900);
	message.rma_iov_count = 2;
	assert_int_equal(fi_readmsg(a.endpoint, &message, 0), -FI_EINVAL);
	assert_int_equal(fi_writemsg(a.endpoint, &message, 0), -FI_EINVAL);
}

SCENARIO(key_bounds_and_access_are_checked, USUAL | RELIABLE)
{
	static const struct fi_rma_iov bad[] = {
		{ 0, 8, 99 }, { 93, 8, KEY }, { 101, 8, KEY }, { 0, 101, KEY }, { UINT64_MAX - 3, 8, KEY }, { 0, 8, 3 },
	};
	uint8_t *memory = pattern(300, 1), *before = pattern(300, 1), *zeroes = allocate(128), *fetched = allocate(128);

	open_pair();
	open_region(&b, memory + 100, 100, REMOTE, KEY);
	open_region(&b, memory, 100, FI_REMOTE_READ, 1);
	open_region(&b, memory, 100, FI_REMOTE_WRITE, 2);
	open_region(&b, memory, 100, FI_SEND | FI_RECV | FI_READ | FI_WRITE, 3);
	for (const struct fi_rma_iov *target = bad; target < bad + sizeof(bad) / sizeof(*bad); target++) {
		POST(fi_writedata(a.endpoint, zeroes, target->len, NULL, 1, a.peer, target->addr, target->key,
				  CONTEXT(1)));
		failure(&a, CONTEXT(1), FI_EACCES);
		POST(fi_read(a.endpoint, fetched, target->len, NULL, a.peer, target->addr, target->key, CONTEXT(2)));
		failure(&a, CONTEXT(2), FI_EACCES);
		POST(fi_fetch_atomic(a.endpoint, zeroes, target->len, NULL, fetched, NULL, a.peer, target->addr,
				     target->key, FI_UINT8, FI_ATOMIC_WRITE, CONTEXT(3)));
		failure(&a, CONTEXT(3), FI_EACCES);
	}
	POST(fi_write(a.endpoint, zeroes, 8, NULL, a.peer, 0, 1, CONTEXT(1)));
	failure(&a, CONTEXT(1), FI_EACCES);
	POST(fi_read(a.endpoint, fetched, 8, NULL, a.peer, 0, 2, CONTEXT(2)));
	failure(&a, CONTEXT(2), FI_EACCES);
	POST(fi_fetch_atomic(a.endpoint, zeroes, 8, NULL, fetched, NULL, a.peer, 0, 2, FI_UINT8, FI_SUM, CONTEXT(3)));
	failure(&a, CONTEXT(3), FI_EACCES);
	assert_memory_equal(memory, before, 300);
	assert_memory_equal(fetched, zeroes, 128);
	exchange(&a, &b);
}

SCENARIO(an_unreported_bad_write_fails_only_its_connection, USUAL | MSG)
{
	struct node other_a, other_b;

	open_pair();
	other_a = a;
	other_b = b;
	join(&a, &b);
	OK(fi_inject_write(a.endpoint, "x", 1, 0, 0, KEY));
	assert_ptr_equal(next_event(&b, FI_SHUTDOWN).fid, &b.endpoint->fid);
	assert_ptr_equal(next_event(&a, FI_SHUTDOWN).fid, &a.endpoint->fid);
	exchange(&other_a, &other_b);
}

static void close_region_in_mid_transfer(bool writing)
{
	enum { SIZE = 64 << 20 };
	uint8_t *from = allocate(SIZE), *to = allocate(SIZE);
	struct fid_mr *region;

	from[0] = from[SIZE - 1] = 1;
	open_pair();
	region = open_region(&b, writing ? to : from, SIZE, REMOTE, KEY);
	POST(writing ? fi_write(a.endpoint, from, SIZE, NULL, a.peer, 0, KEY, CONTEXT(1))
		     : fi_read(a.endpoint, to, SIZE, NULL, a.peer, 0, KEY, CONTEXT(1)));
	AWAIT(to[0]);
	close_now(&region->fid);
	failure(&a, CONTEXT(1), 0);
	assert_int_equal(to[SIZE - 1], 0);
}

SCENARIO(a_closed_region_is_never_written_again, USUAL | RELIABLE)
{
	close_region_in_mid_transfer(true);
}

SCENARIO(a_closed_region_is_never_read_again, USUAL | RELIABLE)
{
	close_region_in_mid_transfer(false);
}

SCENARIO(basic_registration_uses_addresses_and_our_keys, BOTH | MSG)
{
	char memory[8] = "";
	uint64_t key;

	rig.hints->domain_attr->mr_mode = 1; /* FI_MR_BASIC, a name that libfabric 2 warns of */
	open_pair();
	key = fi_mr_key(open_region(&b, memory, 8, REMOTE, KEY));
	assert_int_not_equal(key, fi_mr_key(open_region(&b, memory, 8, REMOTE, KEY)));
	POST(fi_write(a.endpoint, "no", 3, NULL, a.peer, 0, key, CONTEXT(1)));
	failure(&a, CONTEXT(1), FI_EACCES);
	POST(fi_write(a.endpoint, "yes", 4, NULL, a.peer, (uintptr_t)memory + 1, key, CONTEXT(2)));
	completion(&a, CONTEXT(2));
	assert_string_equal(memory + 1, "yes");
}

SCENARIO(a_key_names_one_region, BOTH | MSG)
{
	struct fid_mr *second;
	char memory[8];

	open_node(&a);
	open_region(&a, memory, 8, REMOTE, KEY);
	assert_int_equal(fi_mr_reg(a.domain, memory, 8, REMOTE, 0, KEY, 0, &second, NULL), -FI_ENOKEY);
}

SCENARIO(more_reads_than_may_be_awaited_all_finish, USUAL | RELIABLE)
{
	enum { COUNT = 3000 };
	uint8_t *memory = pattern(COUNT, 1), *fetched = allocate(COUNT);

	rig.hints->tx_attr->size = COUNT;
	open_pair();
	open_region(&b, memory, COUNT, REMOTE, KEY);
	for (size_t i = 0; i < COUNT; i++)
		OK(fi_read(a.endpoint, fetched + i, 1, NULL, a.peer, i, KEY, CONTEXT(i)));
	for (size_t i = 0; i < COUNT; i++)
		completion(&a, CONTEXT(i));
	assert_memory_equal(fetched, memory, COUNT);
}

SCENARIO(a_full_queue_holds_remote_data_back, USUAL | RELIABLE)
{
	enum { COUNT = 200, SIZE = 8 };
	struct fi_cq_tagged_entry entries[COUNT];
	uint8_t *memory = allocate(COUNT);

	rig.queue_attr.size = SIZE;
	open_pair();
	open_region(&b, memory, COUNT, REMOTE, KEY);
	for (size_t i = 0; i < COUNT; i++)
		POST(fi_inject_writedata(a.endpoint, "x", 1, i, a.peer, i, KEY));
	AWAIT(memory[SIZE - 1]);
	pump_for(10);
	assert_int_equal(fi_cq_read(b.queue, entries, COUNT), SIZE);
	for (size_t i = SIZE; i < COUNT; i++)
		assert_int_equal(completion(&b, NULL).data, i);
}
