/* Calls that no scan can see, and a kernel that does not count or does not obey. */
#include <linux/bpf.h>
#include <linux/seccomp.h>

#include "tests/scenarios/samples.h"

enum { SIZE = 64, ROUNDS = 3000 };

static long unseen(long number, long a, const void *b, long c)
{
	return unseen_call(a, (long)b, c, 0, 0, 0, number);
}

static void read_unseen(int fd, uint64_t from, size_t length)
{
	uint8_t bytes[SIZE] = { 0 };

	CHECK(unseen(SYS_read, fd, bytes, length) == (long)length && !memcmp(bytes, pattern_at(from), length));
}

static void mirror(int fd)
{
	uint8_t bytes[SIZE];

	for (ssize_t length; (length = MUST(read(fd, bytes, sizeof bytes)));)
		CHECK(write(fd, bytes, length) == length);
}

static void converse_half_unseen(int fd, bool writes)
{
	for (uint64_t at = 0, end = clock_now() + SECOND; at < (uint64_t)ROUNDS * SIZE || clock_left(end); at += SIZE) {
		if (writes) {
			CHECK(unseen(SYS_write, fd, pattern_at(at), SIZE) == SIZE);
			expect_range(fd, at, at + SIZE);
		} else {
			send_range(fd, at, at + SIZE);
			read_unseen(fd, at, SIZE);
		}
	}
}

static void use_unseen_from_the_start(int number)
{
	int fd = open_cold(mirror);

	hand_over(fd);
	/* Bytes that the library has not seen might be a relative's. */
	if (number & 2) {
		pid_t child = MUST(fork());

		if (child) {
			close(fd);
			CHECK(reap(child) == 0);
			return;
		}
	}
	converse_half_unseen(fd, number & 1);
	CHECK(path_of(fd) == PATH_KERNEL);
	CHECK(!is_preloaded() || number & 2 || is_on_fabric() || reason_of(fd) == REASON_INLINE);
}

SCENARIO(unseen_calls_keep_a_stream_on_the_kernel)
{
	side_by_side(use_unseen_from_the_start, 4);
}

static void begin_unseen_on_a_link(int number)
{
	int fd = open_stream(mirror), set = MUST(epoll_create1(0));
	uint64_t deadline = clock_now() + A_FEW_SECONDS;
	struct epoll_event event = { 0 };

	MUST(watch(set, EPOLL_CTL_ADD, fd, EPOLLIN));
	send_range(fd, 0, SIZE);
	expect_range(fd, 0, SIZE);
	send_range(fd, SIZE, 2 * SIZE);
	if (number == 0)
		CHECK(unseen(SYS_ppoll, (long)&(struct pollfd){ fd, POLLIN, 0 }, (void *)1, 0) == 1);
	while (number == 1 && !ready(set, 0))
		CHECK(unseen(SYS_epoll_pwait, set, &event, 1) >= 0);
	if (number == 2)
		read_unseen(fd, SIZE, SIZE / 2);
	else
		expect_range(fd, SIZE, SIZE + SIZE / 2);
	expect_range(fd, SIZE + SIZE / 2, 2 * SIZE);
	for (uint64_t at = 2UL * SIZE; at < 100UL * SIZE; at += SIZE) {
		send_range(fd, at, at + SIZE);
		expect_range(fd, at, at + SIZE);
	}
	CHECK(clock_left(deadline));
}

SCENARIO(unseen_reader_of_a_link_gets_each_byte_once)
{
	side_by_side(begin_unseen_on_a_link, 3);
}

static void expect_order_or_an_error(int fd)
{
	char bytes[8] = "";
	ssize_t length = 0, more;

	while ((more = read(fd, bytes + length, sizeof bytes - 1 - length)) > 0)
		length += more;
	CHECK(more < 0 || !strcmp(bytes, "ABC"));
}

static void write_unseen_on_a_link(int number)
{
	int fd = open_stream(expect_order_or_an_error);

	if (number & 1)
		deny(SYS_connect, SECCOMP_FILTER_FLAG_TSYNC);
	CHECK(write(fd, "A", 1) == 1 && unseen(SYS_write, fd, "B", 1) == 1 && write(fd, "C", 1) == 1);
	if (!(number & 2) || !is_preloaded())
		shutdown(fd, SHUT_WR);
	CHECK(reap(peer) == 0);
}

SCENARIO(unseen_write_on_a_link_never_ends_cleanly)
{
	side_by_side(write_unseen_on_a_link, 4);
}

SCENARIO(stream_that_could_not_be_reset_stays_on_the_kernel)
{
	int fd = open_cold(NULL);

	deny(SYS_connect, SECCOMP_FILTER_FLAG_TSYNC);
	for (int i = 0; i < ROUNDS; i++)
		round_trip(fd);
	CHECK(path_of(fd) == PATH_KERNEL && (!is_preloaded() || reason_of(fd) == REASON_SANDBOX));
	finish(fd);
}

static void send_load(int fd)
{
	send_range(fd, 0, LOAD);
	expect_end(fd);
}

SCENARIO(unread_bytes_come_to_lie_in_the_kernel)
{
	int fd = open_stream(send_load);

	EVENTUALLY(kernel_received(fd) - kernel_consumed(fd) == LOAD);
	expect_range(fd, 0, LOAD);
	close(fd);
	CHECK(reap(peer) == 0);
}

static int bpf(int command, union bpf_attr *attributes)
{
	int result = (int)syscall(SYS_bpf, command, attributes, sizeof *attributes);

	if (result < 0)
		skip("it needs the right to use a sockmap");
	memset(attributes, 0, sizeof *attributes);
	return result;
}

/* Sends all that is written to `from` straight to the queue of `to`, as the accelerators of service meshes do. */
static void redirect(int from, int to)
{
	static union bpf_attr with;
	int maps[2], sockets[] = { from, to };

	for (int i = 0; i < 2; i++) {
		with.map_type = BPF_MAP_TYPE_SOCKMAP;
		with.key_size = with.value_size = sizeof(int);
		with.max_entries = 1;
		maps[i] = bpf(BPF_MAP_CREATE, &with);
	}
	const struct bpf_insn code[] = {
		{ BPF_LD | BPF_DW, BPF_REG_2, BPF_PSEUDO_MAP_FD, 0, maps[1] },
		{ 0 },
		{ BPF_ALU64 | BPF_MOV, BPF_REG_3, 0, 0, 0 },
		{ BPF_ALU64 | BPF_MOV, BPF_REG_4, 0, 0, BPF_F_INGRESS },
		{ BPF_JMP | BPF_CALL, 0, 0, 0, BPF_FUNC_msg_redirect_map },
		{ BPF_JMP | BPF_EXIT, 0, 0, 0, 0 },
	};

	with.prog_type = BPF_PROG_TYPE_SK_MSG;
	with.insns = (uintptr_t)code;
	with.insn_cnt = ARRAY_LENGTH(code);
	with.license = (uintptr_t) "BSD";
	int program_fd = bpf(BPF_PROG_LOAD, &with);

	with.target_fd = maps[0];
	with.attach_bpf_fd = program_fd;
	with.attach_type = BPF_SK_MSG_VERDICT;
	bpf(BPF_PROG_ATTACH, &with);
	for (int i = 0; i < 2; i++) {
		with.map_fd = maps[i];
		with.key = (uintptr_t) & (int){ 0 };
		with.value = (uintptr_t)&sockets[i];
		bpf(BPF_MAP_UPDATE_ELEM, &with);
	}
}

SCENARIO(redirected_bytes_are_not_skipped)
{
	uint16_t port;
	int listener = listen_on(FAMILY_IPV4, &port), writer = dial(FAMILY_IPV4, port), reader = answer(listener);

	redirect(writer, reader);
	/* The reader lags, so that bytes are under way at any upgrade. */
	send_range(writer, 0, 10UL * SIZE);
	for (uint64_t at = 0, end = clock_now() + SECOND; at < (uint64_t)ROUNDS * SIZE || clock_left(end); at += SIZE) {
		send_range(writer, at + 10UL * SIZE, at + 11UL * SIZE);
		expect_range(reader, at, at + SIZE);
	}
	CHECK(kernel_received(reader) == 0);
	CHECK(!is_preloaded() || is_on_fabric() || reason_of(reader) == REASON_COUNTERS);
}

static void set_highest_hop_limit(int number)
{
	int fd = number ? open_stream(NULL) : open_cold(NULL);

	set_option(fd, IPPROTO_IP, IP_TTL, UINT8_MAX);

	uint64_t before = kernel_received(fd);

	for (int i = 0; i < ROUNDS; i++)
		round_trip(fd);
	CHECK(kernel_received(fd) - before >= ROUNDS);
	finish(fd);
}

SCENARIO(packets_that_would_pass_a_fence_keep_the_kernel)
{
	side_by_side(set_highest_hop_limit, 2);
}
