/* Bytes that no provider would send, from plain sockets, at the suite's own endpoints. */
#include "tests/system/providers/rig.h"

#include "rxd/packet.h"
#include "util/wire/frame.h"

static int connect_to_b(int type)
{
	struct sockaddr_storage name = name_of(rig.type == FI_EP_MSG ? &b.listener->fid : &b.endpoint->fid);
	int fd = socket(AF_INET, type | SOCK_CLOEXEC, 0);

	OK(connect(fd, (struct sockaddr *)&name, sizeof(struct sockaddr_in)));
	return fd;
}

static void put(int fd, const void *bytes, size_t length)
{
	assert_int_equal(send(fd, bytes, length, MSG_NOSIGNAL), length);
}

static void put_frame(int fd, struct frame frame)
{
	uint8_t header[FRAME_HEADER_LIMIT];

	put(fd, header, frame_encode(&frame, header));
}

static int join_b(void)
{
	uint8_t name[ADDRESS_WIRE_SIZE];
	int fd = connect_to_b(SOCK_STREAM);
	union inet_address address;

	OK(address_of_socket(&address, fd));
	address_encode(&address, name);
	put_frame(fd, (struct frame){ .type = FRAME_JOIN, .tag = FRAME_MAGIC, .length = sizeof(name) });
	put(fd, name, sizeof(name));
	return fd;
}

/* It must close without having sent a byte. */
static void expect_hang_up(int fd)
{
	ssize_t result;
	char byte;

	AWAIT((result = recv(fd, &byte, 1, MSG_DONTWAIT)) >= 0 || errno != EAGAIN);
	assert_true(result <= 0);
	close(fd);
}

SCENARIO(a_stranger_is_hung_up_on, SOCKETS | RELIABLE)
{
	static const struct frame openers[] = {
		{ .type = FRAME_CONNECT },
		{ .type = FRAME_CONNECT, .tag = FRAME_MAGIC, .length = CONNECTION_DATA_LIMIT + 1 },
		{ .type = FRAME_ACCEPT, .tag = FRAME_MAGIC },
		{ .type = FRAME_MESSAGE },
		{ .type = FRAME_READ, .flags = FRAME_WANTS_REPLY, .target_count = 1, .targets = { { 0, 8, 1 } } },
	};
	uint8_t header[FRAME_HEADER_LIMIT];
	int fd;

	open_pair();
	open_region(&b, allocate(8), 8, FI_REMOTE_READ, 1);
	for (size_t i = 0; i < sizeof(openers) / sizeof(*openers); i++) {
		put_frame(fd = connect_to_b(SOCK_STREAM), openers[i]);
		expect_hang_up(fd);
	}
	frame_encode(&(struct frame){ .type = FRAME_CONNECT, .tag = FRAME_MAGIC }, header);
	header[0]++;
	put(fd = connect_to_b(SOCK_STREAM), header, FRAME_FIXED_SIZE);
	expect_hang_up(fd);
	put(fd = connect_to_b(SOCK_STREAM), header, 5);
	shutdown(fd, SHUT_WR);
	expect_hang_up(fd);
	exchange(&a, &b);
}

SCENARIO(a_malformed_frame_fails_only_its_connection, SOCKETS | RDM)
{
	static const struct frame frames[] = {
		{ .type = FRAME_TYPES },
		{ .type = FRAME_REPLY },
		{ .type = FRAME_MESSAGE, .flags = 0x80 },
		{ .type = FRAME_MESSAGE, .length = UINT64_MAX },
		{ .type = FRAME_JOIN, .tag = FRAME_MAGIC, .length = ADDRESS_WIRE_SIZE },
		{ .type = FRAME_WRITE, .length = 9, .target_count = 1, .targets = { { 0, 8, 1 } } },
		{ .type = FRAME_WRITE,
		  .length = 7,
		  .target_count = 2,
		  .targets = { { 0, 8, 1 }, { 0, UINT64_MAX, 1 } } },
		{ .type = FRAME_READ, .target_count = 1, .targets = { { 0, 8, 1 } } },
		{ .type = FRAME_ATOMIC, .datatype = 200 },
		{ .type = FRAME_ATOMIC,
		  .datatype = FI_UINT64,
		  .length = 7,
		  .target_count = 1,
		  .targets = { { 0, 7, 1 } } },
		{ .type = FRAME_COMPARE,
		  .flags = FRAME_WANTS_REPLY,
		  .op = FI_CSWAP,
		  .length = 8,
		  .target_count = 1,
		  .targets = { { 0, 8, 1 } } },
	};

	open_pair();
	open_region(&b, allocate(8), 8, FI_REMOTE_READ | FI_REMOTE_WRITE, 1);
	for (size_t i = 0; i < sizeof(frames) / sizeof(*frames); i++) {
		int fd = join_b();

		put_frame(fd, frames[i]);
		expect_hang_up(fd);
	}
	exchange(&a, &b);
}

SCENARIO(a_sequel_needs_a_write_before_it_and_stays_in_its_region, SOCKETS | RDM)
{
	struct frame frame = {
		.type = FRAME_WRITE, .flags = FRAME_HAS_DATA, .length = 2, .target_count = 1, .targets = { { 0, 2, 1 } }
	};
	uint8_t *memory = allocate(8), sequel[FRAME_SEQUEL_SIZE];
	int fd;

	open_pair();
	memset(memory, '.', 8);
	open_region(&b, memory, 5, FI_REMOTE_WRITE, 1);
	frame_encode_sequel(&frame, sequel);
	put(fd = join_b(), sequel, sizeof(sequel));
	expect_hang_up(fd);
	put_frame(fd = join_b(), frame);
	put(fd, "ab", 2);
	for (int i = 0; i < 2; i++) {
		put(fd, sequel, sizeof(sequel));
		put(fd, "cd", 2);
	}
	shutdown(fd, SHUT_WR);
	expect_hang_up(fd);
	assert_memory_equal(memory, "abcd....", 8);
}

SCENARIO(frames_may_come_a_byte_at_a_time, SOCKETS | RDM)
{
	struct frame frame = {
		.type = FRAME_WRITE, .length = 2, .target_count = 2, .targets = { { 0, 1, 1 }, { 2, 1, 1 } }
	};
	uint8_t bytes[FRAME_HEADER_LIMIT + 2], *memory = allocate(3);
	size_t length = frame_encode(&frame, bytes);
	int fd;

	open_pair();
	open_region(&b, memory, 3, FI_REMOTE_WRITE, 1);
	bytes[length++] = 'a';
	bytes[length++] = 'b';
	fd = join_b();
	for (size_t i = 0; i < length; i++, pump_for(0))
		put(fd, bytes + i, 1);
	AWAIT(memory[2]);
	assert_memory_equal(memory, "a\0b", 3);
	close(fd);
}

SCENARIO(a_peer_that_never_reads_its_replies_is_dropped, SOCKETS | RDM)
{
	enum { SIZE = 1 << 20 };
	struct frame read = {
		.type = FRAME_READ, .flags = FRAME_WANTS_REPLY, .target_count = 1, .targets = { { 0, SIZE, 1 } }
	};
	uint8_t header[FRAME_HEADER_LIMIT];
	size_t length = frame_encode(&read, header);
	int fd;

	open_pair();
	open_region(&b, allocate(SIZE), SIZE, FI_REMOTE_READ, 1);
	fd = join_b();
	AWAIT(send(fd, header, length, MSG_NOSIGNAL) < 0);
	close(fd);
	exchange(&a, &b);
}

SCENARIO(stray_datagrams_change_nothing, RXD | CARRIED | RELIABLE)
{
	uint8_t *noise = pattern(2000, 1), header[PACKET_HEADER_SIZE + 1] = { 0 };
	int fd;

	open_pair();
	exchange(&a, &b);
	fd = connect_to_b(SOCK_DGRAM);
	for (size_t length = 0; length < 100; length++)
		put(fd, noise + length, length * 7 % 150);
	for (int type = 0; type <= PACKET_RESET + 1; type++) {
		packet_encode(&(struct packet){ .type = type, .identifier = 12345 }, header);
		put(fd, header, sizeof(header) - 1);
		put(fd, header, sizeof(header));
		header[1]++;
		put(fd, header, sizeof(header));
	}
	frame_encode(&(struct frame){ .type = FRAME_MESSAGE, .length = 2 }, header);
	put(fd, header, sizeof(header));
	exchange(&a, &b);
	exchange(&b, &a);
	close(fd);
}

SCENARIO(stray_datagrams_change_nothing_on_sockets, SOCKETS | DGRAM)
{
	stray_datagrams_change_nothing();
}

SCENARIO(replayed_packets_change_nothing, RXD | RELIABLE)
{
	struct fi_eq_cm_entry entry;
	uint64_t total = 0, one = 1;
	uint32_t type;

	wire_set(WIRE_RECORDING);
	open_pair();
	open_region(&b, &total, 8, FI_REMOTE_WRITE, 1);
	OK(fi_atomic(a.endpoint, &one, 1, NULL, a.peer, 0, 1, FI_UINT64, FI_SUM, NULL));
	completion(&a, NULL);
	assert_true(wire_replay() >= 4);
	exchange(&a, &b);
	close_now(&a.endpoint->fid);
	if (rig.type == FI_EP_MSG)
		next_event(&b, FI_SHUTDOWN);
	pump_for(10);
	wire_replay();
	pump_for(10);
	assert_int_equal(total, 1);
	assert_int_equal(fi_eq_read(b.events, &type, &entry, sizeof(entry), 0), -FI_EAGAIN);
}
