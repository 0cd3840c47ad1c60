/* What a program can learn about a stream, and the buffers that it sets. */
#include <linux/sockios.h>

#include "tests/scenarios/samples.h"

enum { SMALL = 4096 };

/* The kernel's tcp_info, of which glibc's is only the beginning. */
struct info {
	union {
		struct tcp_info head;
		struct {
			uint8_t before_the_rates[104];
			uint64_t pacing_rate, max_pacing_rate, bytes_acked, bytes_received;
		};
	};
};

static struct info info_of(int fd)
{
	struct info info = { 0 };

	MUST(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){ sizeof(info) }));
	return info;
}

static int queue_of(int fd, unsigned long request)
{
	int count;

	MUST(ioctl(fd, request, &count));
	return count;
}

static void shrink(int fd)
{
	set_option(fd, SOL_SOCKET, SO_SNDBUF, SMALL);
	set_option(fd, SOL_SOCKET, SO_RCVBUF, SMALL);
}

static void shrink_and_echo(int fd)
{
	shrink(fd);
	CHECK(write(fd, "", 1) == 1 && echo(fd));
	read_what_is_promised(fd);
}

/* Room may come back for a while, as acknowledgements arrive or the stream changes its path. */
static uint64_t fill_for_good(int fd)
{
	uint64_t total = 0;

	do {
		for (ssize_t sent; (sent = send(fd, pattern_at(total), 1000, MSG_DONTWAIT)) > 0;)
			total += sent;
		CHECK(errno == EAGAIN);
	} while (MUST(poll(&(struct pollfd){ fd, POLLOUT, 0 }, 1, 600)));
	return total;
}

static void fill_small_buffers(int after_upgrade)
{
	promised = shared_new(sizeof(*promised), NULL);
	int fd = open_cold(shrink_and_echo);

	if (after_upgrade)
		expect_fast(fd);
	hand_over(fd);
	CHECK(read(fd, &(char){ 0 }, 1) == 1);
	shrink(fd);
	expect_fast(fd);
	hand_over(fd);

	uint64_t total = fill_for_good(fd);

	/* TCP does not take back a window that it has offered, which is 64 KiB at first. */
	if (total > 128 << 10)
		fail("%ju bytes are in flight", total);
	CHECK(option_of(fd, SOL_SOCKET, SO_SNDBUF) == 2 * SMALL && option_of(fd, SOL_SOCKET, SO_RCVBUF) == 2 * SMALL);
	word_set(promised, total);
	finish(fd);
}

SCENARIO(small_buffers_bound_the_bytes_in_flight)
{
	side_by_side(fill_small_buffers, 2);
}

SCENARIO(output_queue_fills_and_drains)
{
	int fd = open_to_late_reader();

	EVENTUALLY(queue_of(fd, SIOCOUTQ) == 0);
	uint64_t total = fill(fd);
	int unsent = queue_of(fd, SIOCOUTQNSD), queued = queue_of(fd, SIOCOUTQ);

	CHECK(unsent > 0 && queued > 0 && (uint64_t)queued <= total);
	word_set(promised, total);
	EVENTUALLY(queue_of(fd, SIOCOUTQ) == 0);
	finish(fd);
}

/* Programs wait for this before they close. */
SCENARIO(output_queue_empties_although_the_peer_does_not_read)
{
	int fd = open_to_late_reader();

	send_range(fd, 0, LOAD);
	EVENTUALLY(queue_of(fd, SIOCOUTQ) == 0);
	word_set(promised, LOAD);
	finish(fd);
}

static void expect_counts(int fd, const struct info *before, uint64_t more)
{
	/* During a hand-back, the count waits for the acknowledgement of the replay. */
	EVENTUALLY(info_of(fd).bytes_acked - before->bytes_acked >= more);
	struct info now = info_of(fd);

	if (now.bytes_received - before->bytes_received != more || now.bytes_acked - before->bytes_acked != more)
		fail("%ju bytes count as %ju received and %ju acknowledged", more,
		     now.bytes_received - before->bytes_received, now.bytes_acked - before->bytes_acked);
}

SCENARIO(tcp_info_counts_every_byte_once)
{
	int fd = open_stream(NULL);
	struct info before = info_of(fd);
	uint64_t total = 0;

	for (int stay = 0; stay < 3; stay++) {
		for (int i = 0; i < 10; i++) {
			load(fd);
			expect_counts(fd, &before, total += LOAD);
			expect_pattern(fd, LOAD);
		}
		load(fd);
		force_hand_back(fd);
		expect_counts(fd, &before, total += LOAD);
		expect_pattern(fd, LOAD);
		pause_for(50 * MILLISECOND);
		expect_counts(fd, &before, total);
		force_busy(fd);
	}
	finish(fd);
}

/* The times are about as long as the pause, and not much longer than the whole wait. */
static void expect_idle_times(int fd, uint64_t pause, bool hand_back)
{
	uint64_t began = clock_now();

	round_trip(fd);
	pause_for(pause);
	if (hand_back) {
		force_hand_back(fd);
		pause_for(50 * MILLISECOND);
	}
	struct tcp_info info = info_of(fd).head;
	uint64_t longest = clock_now() - began + 400 * MILLISECOND;
	/* On a fabric, a hand-back sends the last bytes again, and the kernel counts from then. */
	uint64_t shortest = hand_back && is_on_fabric() ? 0 : pause / 2;
	uint32_t times[] = { info.tcpi_last_data_sent, info.tcpi_last_data_recv, info.tcpi_last_ack_recv };

	for (size_t i = 0; i < ARRAY_LENGTH(times); i++)
		if (times[i] * MILLISECOND > longest || times[i] * MILLISECOND < shortest)
			fail("idle time %zu is %u ms after %ju", i, times[i], pause / MILLISECOND);
}

static void look_at_idle_times(int number)
{
	int fd = open_stream(NULL);

	for (uint64_t end = clock_now() + SECOND; clock_left(end); pause_for(10 * MILLISECOND))
		round_trip(fd);
	expect_idle_times(fd, number & 1 ? 500 * MILLISECOND : 0, number & 2);
	finish(fd);
}

SCENARIO(tcp_info_tells_how_long_a_stream_has_been_idle)
{
	side_by_side(look_at_idle_times, 4);
}

/* Reads this much, and returns the count in the control message. */
static int left_after(int fd, size_t length, int flags)
{
	static uint8_t bytes[LOAD];
	union {
		struct cmsghdr header;
		char space[2 * CMSG_SPACE(sizeof(int))];
	} control;
	struct msghdr message = { .msg_iov = &(struct iovec){ bytes, length },
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = sizeof(control) };
	int left;

	CHECK(recvmsg(fd, &message, flags) == (ssize_t)length && message.msg_controllen == CMSG_SPACE(sizeof(left)));
	CHECK(control.header.cmsg_level == IPPROTO_TCP && control.header.cmsg_type == TCP_CM_INQ);
	memcpy(&left, CMSG_DATA(&control.header), sizeof(left));
	return left;
}

static void ask_what_is_left(int number)
{
	int fd = open_cold(NULL);
	char byte, cramped[4];
	struct msghdr message = { .msg_iov = &(struct iovec){ &byte, 1 },
				  .msg_iovlen = 1,
				  .msg_control = cramped,
				  .msg_controllen = sizeof(cramped) };

	if (number & 1)
		expect_fast(fd);
	set_option(fd, IPPROTO_TCP, TCP_INQ, 1);
	expect_fast(fd);
	load(fd);
	CHECK(left_after(fd, 100, MSG_PEEK) == LOAD && left_after(fd, 100, 0) == LOAD - 100);
	if (number & 2)
		force_hand_back(fd);
	CHECK(recvmsg(fd, &message, 0) == 1 && message.msg_flags == MSG_CTRUNC);
	CHECK(left_after(fd, 99, 0) == LOAD - 200 && left_after(fd, LOAD - 200, MSG_WAITALL) == 0);

	/* After the last byte, 1 says that the end of the stream is still to be read. */
	load(fd);
	MUST(shutdown(fd, SHUT_WR));
	CHECK(reap(peer) == 0 && poll(&(struct pollfd){ fd, POLLRDHUP, 0 }, 1, PATIENCE) == 1);
	CHECK(left_after(fd, LOAD, MSG_WAITALL) == 1);
	expect_end(fd);
}

SCENARIO(tcp_inq_tells_what_is_left)
{
	side_by_side(ask_what_is_left, 4);
}

SCENARIO(option_set_to_its_own_value_leaves_a_stream_fast)
{
	static const int options[][2] = {
		{ SOL_SOCKET, SO_TIMESTAMP },	    { SOL_SOCKET, SO_TIMESTAMPING },  { SOL_SOCKET, SO_ZEROCOPY },
		{ SOL_SOCKET, SO_RCVLOWAT },	    { SOL_SOCKET, SO_PEEK_OFF },      { SOL_SOCKET, SO_NO_CHECK },
		{ SOL_SOCKET, SO_MAX_PACING_RATE }, { IPPROTO_TCP, TCP_THIN_DUPACK }, { IPPROTO_TCP, TCP_INQ },
	};
	int fd = open_stream(NULL), value;
	uint64_t before = kernel_received(fd);

	for (size_t i = 0; i < ARRAY_LENGTH(options); i++) {
		if (!getsockopt(fd, options[i][0], options[i][1], &value, &(socklen_t){ sizeof(value) }))
			set_option(fd, options[i][0], options[i][1], value);
		round_trip(fd);
		if (is_preloaded() && kernel_received(fd) != before)
			fail("option %d at level %d takes the stream to the kernel", options[i][1], options[i][0]);
	}
	finish(fd);
}
