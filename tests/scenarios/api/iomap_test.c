/* riomap, riounmap and riowrite. Both ends are in this process; a liar speaks docs/formats/iomap.md by hand. */
#include <arpa/inet.h>
#include <dlfcn.h>
#include <fabsock/rsocket.h>
#include <linux/tcp.h>
#include <sys/wait.h>

#include "rstream/base/sys.h"
#include "rstream/protocol/iomap.h"
#include "rstream/socket/engine.h"
#include "tests/lib/unit.h"

enum { DEADLINE_SECONDS = 100, PAGE = 4096, LARGE = IOMAP_LONGEST_WRITE + PAGE, LAST_FD = 64 };

static int client, server;
static char area[3 * PAGE], *const page = area + PAGE, bytes[2 * PAGE];

#define assert_fails(call, error)                                                                                      \
	do {                                                                                                           \
		long result = (call), cause = errno;                                                                   \
		assert_int_equal(result, -1);                                                                          \
		assert_int_equal(cause, error);                                                                        \
	} while (0)

static int set_limit(int fd, int limit)
{
	return rsetsockopt(fd, SOL_RDMA, RDMA_IOMAPSIZE, &limit, sizeof limit);
}

static struct sockaddr_in loopback(uint16_t port)
{
	return (struct sockaddr_in){ AF_INET, htons(port), { htonl(INADDR_LOOPBACK) }, { 0 } };
}

static int listen_with(int limit, struct sockaddr_in *address)
{
	int fd = rsocket(AF_INET, SOCK_STREAM, 0);

	*address = loopback(0);
	assert_int_equal(set_limit(fd, limit) || rbind(fd, (struct sockaddr *)address, sizeof *address) ||
				 rlisten(fd, 4) ||
				 rgetsockname(fd, (struct sockaddr *)address, &(socklen_t){ sizeof *address }),
			 0);
	return fd;
}

static int connect_with(int limit, struct sockaddr_in address)
{
	int fd = rsocket(AF_INET, SOCK_STREAM, 0);

	assert_int_equal(set_limit(fd, limit) || rconnect(fd, (struct sockaddr *)&address, sizeof address), 0);
	return fd;
}

static void open_pair(int client_limit, int server_limit)
{
	struct sockaddr_in address;
	int listener = listen_with(server_limit, &address);

	alarm(DEADLINE_SECONDS);
	memset(area, 0, sizeof area);
	memset(bytes, 'x', sizeof bytes);
	client = connect_with(client_limit, address);
	server = raccept(listener, NULL, NULL);
	rclose(listener);
}

/* Nothing but the program's bytes was ever in the stream. */
static void close_pair(void)
{
	char got[4];

	for (int turn = 0; turn < 2; turn++) {
		int from = turn ? client : server, to = turn ? server : client;

		assert_int_equal(rsend(from, "end", 3, 0), 3);
		assert_int_equal(rshutdown(from, SHUT_WR), 0);
		assert_int_equal(rrecv(to, got, sizeof got, MSG_WAITALL), 3);
		assert_memory_equal(got, "end", 3);
	}
	assert_int_equal(rclose(client) || rclose(server), 0);
}

/* The area holds `count` written bytes from `from` on in the page, and nothing else. */
static void assert_written(size_t from, size_t count)
{
	for (size_t i = 0; i < sizeof area; i++)
		assert_int_equal(area[i], i - PAGE - from < count ? 'x' : 0);
}

/* One of the program's streams, or a lane; not a connection that carries links. */
static bool is_stream(int fd)
{
	return !rgetsockopt(fd, SOL_FABSOCK, FABSOCK_OPTION_SIDE_PORT, &(int){ 0 }, &(socklen_t){ sizeof(int) });
}

static uint64_t kernel_bytes(void)
{
	uint64_t sum = 0;

	for (int fd = 0; fd < LAST_FD; fd++) {
		struct tcp_info info = { 0 };

		sys(getsockopt, fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){ sizeof info });
		sum += is_stream(fd) ? info.tcpi_bytes_received : 0;
	}
	return sum;
}

/* It comes first, because cmocka replaces the library's handler of faults after each test. */
TEST(missing_memory_is_an_error_at_either_end)
{
	char *missing = mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	open_pair(1, 2);
	assert_int_equal(riomap(server, missing, PAGE, PROT_WRITE, 0, 0), 0);
	assert_int_equal(riomap(server, page, PAGE, PROT_WRITE, 0, PAGE), PAGE);
	for (uint64_t before = UINT64_MAX; before != kernel_bytes();) {
		before = kernel_bytes();
		assert_fails(riowrite(client, bytes, PAGE, 0, 0), EREMOTEIO);
	}
	assert_int_equal(riowrite(client, bytes, 7, PAGE, 0), 7);
	assert_fails(riowrite(client, missing, PAGE, PAGE, 0), EFAULT);
	assert_written(0, 7);
	close_pair();
}

TEST(long_writes_go_both_ways_and_leave_the_kernel)
{
	char *source = malloc(LARGE), *target = malloc(LARGE);

	open_pair(1, 1);
	for (int turn = 0; turn < 2; turn++) {
		int from = turn ? client : server, to = turn ? server : client, round = 0;
		off_t offset = riomap(to, target, LARGE, PROT_WRITE, 0, -1);
		uint64_t before;

		do {
			for (int i = 0; i < LARGE; i++)
				source[i] = i % 251 + turn + round;
			round++;
			before = kernel_bytes();
			errno = EDOM;
			assert_int_equal(riowrite(from, source, LARGE, offset, 0), LARGE);
			assert_int_equal(errno, EDOM);
			assert_int_equal(memcmp(source, target, LARGE), 0);
		} while (kernel_bytes() != before);
		assert_int_equal(riounmap(to, target, LARGE), 0);
	}
	close_pair();
	free(source);
	free(target);
}

TEST(a_write_is_placed_before_later_bytes_across_hand_backs)
{
	uint32_t placed = 0, heard;

	open_pair(1, 1);
	assert_int_equal(riomap(server, &placed, sizeof placed, PROT_WRITE, 0, 8), 8);
	for (uint32_t count = 1; count <= 200; count++) {
		for (int fd = 0; count % 50 == 0 && fd < LAST_FD; fd++)
			rsetsockopt(fd, SOL_FABSOCK, FABSOCK_OPTION_HAND_BACK, &(int){ 1 }, sizeof(int));
		assert_int_equal(riowrite(client, &count, sizeof count, 8, MSG_DONTWAIT), sizeof count);
		assert_int_equal(rsend(client, &count, sizeof count, 0), sizeof count);
		assert_int_equal(rrecv(server, &heard, sizeof heard, MSG_WAITALL), sizeof heard);
		assert_int_equal(placed, heard);
	}
	close_pair();
}

TEST(only_mapped_bytes_are_reached)
{
	open_pair(1, 2);
	assert_int_equal(riomap(server, page, PAGE, PROT_WRITE, 0, PAGE), PAGE);
	assert_int_equal(riomap(server, area, PAGE, PROT_NONE, 0, 0), 0);
	assert_fails(riowrite(client, bytes, 2, PAGE - 1, 0), ENXIO);
	assert_fails(riowrite(client, bytes, 1, 2L * PAGE, 0), ENXIO);
	assert_fails(riowrite(client, bytes, 1, (off_t)page, 0), ENXIO);
	assert_fails(riowrite(server, bytes, 1, PAGE, 0), ENXIO);
	assert_fails(riowrite(client, bytes, 1, -1, 0), EINVAL);
	assert_fails(riowrite(client, bytes, 2, INT64_MAX, 0), EINVAL);
	assert_fails(riowrite(client, bytes, SIZE_MAX, PAGE, 0), EINVAL);
	assert_int_equal(riowrite(client, bytes, 0, PAGE, 0), 0);
	assert_written(0, 0);
	assert_int_equal(riowrite(client, bytes, PAGE, 2L * PAGE - 10, 0), 10);
	assert_written(PAGE - 10, 10);
	assert_int_equal(riomap(server, page + PAGE, 5, PROT_WRITE, 0, 2L * PAGE), 2L * PAGE);
	assert_int_equal(riowrite(client, bytes, PAGE, 2L * PAGE - 10, 0), 15);
	assert_int_equal(riounmap(server, page, PAGE) || riounmap(server, area, PAGE), 0);
	assert_fails(riowrite(client, bytes, 1, PAGE, 0), ENXIO);
	assert_written(PAGE - 10, 15);
	close_pair();
}

TEST(bad_arguments_are_refused)
{
	int fresh = rsocket(AF_INET, SOCK_STREAM, 0), datagram = rsocket(AF_INET, SOCK_DGRAM, 0), limit = 0;

	assert_int_equal(set_limit(fresh, 1), 0);
	assert_fails(set_limit(fresh, -1), EINVAL);
	assert_fails(set_limit(datagram, 1), EOPNOTSUPP);
	assert_fails(riomap(fresh, page, 1, PROT_WRITE, 0, 0), ENOTCONN);
	assert_fails(riowrite(fresh, page, 1, 0, 0), ENOTCONN);
	assert_int_equal(rclose(fresh) || rclose(datagram), 0);
	assert_fails(riomap(-1, page, 1, PROT_WRITE, 0, 0), EBADF);
	assert_fails(riounmap(-1, page, 1), EBADF);
	assert_fails(riowrite(-1, page, 1, 0, 0), EBADF);
	open_pair(1, 2);
	assert_int_equal(rgetsockopt(server, SOL_RDMA, RDMA_IOMAPSIZE, &limit, &(socklen_t){ sizeof limit }), 0);
	assert_int_equal(limit, 2);
	assert_int_equal(set_limit(server, 2), 0);
	assert_fails(set_limit(server, 3), EISCONN);
	assert_fails(riomap(server, page, 0, PROT_WRITE, 0, 0), EINVAL);
	assert_fails(riomap(server, NULL, 1, PROT_WRITE, 0, 0), EINVAL);
	assert_fails(riomap(server, page, 1, PROT_READ, 0, 0), EINVAL);
	assert_fails(riomap(server, page, 1, PROT_WRITE, 0, -2), EINVAL);
	assert_fails(riomap(server, page, 2, PROT_WRITE, 0, INT64_MAX), EINVAL);
	assert_int_equal(riomap(server, page, 10, PROT_WRITE, 0, 10), 10);
	assert_fails(riomap(server, area, 10, PROT_WRITE, 0, 1), EEXIST);
	assert_int_equal(riomap(server, area, 10, PROT_WRITE, 0, 0), 0);
	assert_fails(riomap(server, bytes, 10, PROT_WRITE, 0, 100), ENOMEM);
	assert_fails(riounmap(server, page, 9), EINVAL);
	close_pair();
}

TEST(a_server_may_accept_after_the_search_has_failed)
{
	struct sockaddr_in address;
	int listener = listen_with(1, &address);
	char reason[FABSOCK_NAME_SIZE] = "";

	for (client = connect_with(1, address); strcmp(reason, "no-peer") != 0; usleep(1000))
		rgetsockopt(client, SOL_RDMA, FABSOCK_SO_REASON, reason, &(socklen_t){ sizeof reason });
	server = raccept(listener, NULL, NULL);
	assert_int_equal(riomap(client, page, 1, PROT_WRITE, 0, 0), 0);
	assert_int_equal(riowrite(server, bytes, 1, 0, 0), 1);
	assert_int_equal(rclose(listener), 0);
	close_pair();
}

TEST(a_child_is_refused_and_the_parent_goes_on)
{
	int status = -1;

	open_pair(1, 1);
	assert_int_equal(riomap(server, page, PAGE, PROT_WRITE, 0, 0), 0);
	assert_int_equal(riowrite(client, bytes, 1, 0, 0), 1);
	pid_t child = fork();

	if (!child)
		_exit(riowrite(client, bytes, 9, 0, 0) != SIZE_MAX || errno != EOPNOTSUPP ||
		      riomap(client, page, 1, PROT_WRITE, 0, 0) != -1 || errno != EOPNOTSUPP || rclose(client) ||
		      rclose(server));
	waitpid(child, &status, 0);
	assert_int_equal(status, 0);
	assert_int_equal(riowrite(client, bytes, 2, 0, 0), 2);
	assert_written(0, 2);
	close_pair();
}

static bool has_sockets(void)
{
	for (int fd = 3; fd < LAST_FD; fd++)
		if (is_stream(fd))
			return true;
	return false;
}

TEST(a_close_unmaps_and_leaves_no_descriptor)
{
	open_pair(1, 1);
	assert_int_equal(riomap(server, page, PAGE, PROT_WRITE, 0, 0), 0);
	assert_int_equal(riowrite(client, bytes, 1, 0, 0), 1);
	assert_int_equal(rshutdown(server, SHUT_WR), 0);
	assert_fails(riowrite(server, bytes, 1, 0, 0), EPIPE);
	assert_int_equal(dlsym(RTLD_DEFAULT, "fabsock_engine_1") ? close(server) : rclose(server), 0);
	assert_fails(riowrite(client, bytes, 2, 0, 0), ECONNRESET);
	assert_written(0, 1);
	assert_int_equal(rclose(client), 0);
	while (has_sockets())
		usleep(1000);
}

static int dial(uint16_t port, const uint8_t *token)
{
	int fd = connect_with(0, loopback(port));

	assert_int_equal(rsend(fd, token, IOMAP_TOKEN_SIZE, 0), IOMAP_TOKEN_SIZE);
	return fd;
}

static void assert_dropped(int fd)
{
	assert_true(rrecv(fd, &(char){ 0 }, 1, 0) <= 0);
	rclose(fd);
}

/* The client makes its lanes by hand, among strangers. */
static void open_lying_client(int lanes[LANES])
{
	struct iomap_invitation invitation;
	uint8_t answer[IOMAP_TOKEN_SIZE];

	open_pair(0, 1);
	assert_int_equal(riomap(server, page, PAGE, PROT_WRITE, 0, 0), 0);
	while (rgetsockopt(client, SOL_FABSOCK, FABSOCK_OPTION_INVITATION, &invitation,
			   &(socklen_t){ sizeof invitation }))
		usleep(1000);
	int silent = connect_with(0, loopback(invitation.port));

	for (int lane = 0; lane < LANES; lane++) {
		assert_dropped(dial(invitation.port, lane ? invitation.calls[0] : invitation.answers[0]));
		lanes[lane] = dial(invitation.port, invitation.calls[lane]);
		assert_int_equal(rrecv(lanes[lane], answer, sizeof answer, MSG_WAITALL), sizeof answer);
		assert_memory_equal(answer, invitation.answers[lane], sizeof answer);
	}
	assert_dropped(silent);
}

TEST(a_lie_ends_its_lane_and_writes_nothing)
{
	const struct iomap_request requests[] = {
		{ UINT64_MAX, 2, 0 }, { 0, IOMAP_LONGEST_WRITE + 1, 0 }, { 0, 0, 0 }, { 0, 1, 1 }
	};
	const struct iomap_reply replies[] = {
		{ 5, IOMAP_PLACED }, { 3, IOMAP_PLACED }, { 4, IOMAP_UNMAPPED }, { 0, IOMAP_OUTCOMES }
	};
	int lanes[LANES];

	for (size_t i = 0; i < ARRAY_LENGTH(requests); i++) {
		open_lying_client(lanes);
		rsend(lanes[LANE_TO_SERVER], &requests[i], sizeof *requests, 0);
		rsend(lanes[LANE_TO_SERVER], bytes, 2, MSG_NOSIGNAL);
		assert_dropped(lanes[LANE_TO_SERVER]);
		rsend(lanes[LANE_TO_CLIENT], &replies[i], sizeof *replies, 0);
		assert_fails(riowrite(server, bytes, 4, 0, 0), EPROTO);
		assert_fails(riowrite(server, bytes, 4, 0, 0), ECONNRESET);
		rclose(lanes[LANE_TO_CLIENT]);
		assert_written(0, 0);
		close_pair();
	}
}

TEST(riounmap_ends_a_write_that_stalls)
{
	struct iomap_reply reply;
	int lanes[LANES];

	open_lying_client(lanes);
	rsend(lanes[LANE_TO_SERVER], &(struct iomap_request){ 0, 100, 0 }, sizeof(struct iomap_request), 0);
	rsend(lanes[LANE_TO_SERVER], bytes, 1, 0);
	while (!*(volatile char *)page)
		usleep(1000);
	assert_int_equal(riounmap(server, page, PAGE), 0);
	rsend(lanes[LANE_TO_SERVER], bytes, 99, 0);
	assert_int_equal(rrecv(lanes[LANE_TO_SERVER], &reply, sizeof reply, MSG_WAITALL), sizeof reply);
	assert_memory_equal(&reply, (&(struct iomap_reply){ 1, IOMAP_UNMAPPED }), sizeof reply);
	assert_written(0, 1);
	assert_int_equal(rclose(lanes[0]) || rclose(lanes[1]), 0);
	close_pair();
}

TEST(a_listener_without_the_answer_gets_no_lane)
{
	struct sockaddr_in address;
	int listener = listen_with(0, &address);
	struct iomap_invitation invitation = { .address = { [10] = 0xff, 0xff, 127, 0, 0, 1 },
					       .port = ntohs(address.sin_port) };

	open_pair(1, 0);
	do
		rsetsockopt(server, SOL_FABSOCK, FABSOCK_OPTION_INVITATION, &invitation, sizeof invitation);
	while (!rpoll(&(struct pollfd){ listener, POLLIN, 0 }, 1, 5));
	int fd = raccept(listener, NULL, NULL);

	rsend(fd, bytes, IOMAP_TOKEN_SIZE, 0);
	assert_fails(riowrite(client, bytes, 1, 0, 0), EHOSTUNREACH);
	assert_int_equal(rclose(fd) || rclose(listener), 0);
	close_pair();
}

/* It waits out the library's patience, so it runs only when it is asked for. */
static void a_peer_without_the_option_gets_no_byte(void **state)
{
	(void)state;
	open_pair(0, 1);
	assert_fails(riowrite(client, bytes, 1, 0, 0), EOPNOTSUPP);
	assert_fails(riowrite(server, bytes, 1, 0, 0), EOPNOTSUPP);
	close_pair();
}

int main(int argc, char **argv)
{
	const struct CMUnitTest slow[] = { cmocka_unit_test(a_peer_without_the_option_gets_no_byte) };

	(void)argv;
	return argc > 1 ? cmocka_run_group_tests(slow, NULL, NULL) : unit_run("iomap", NULL, NULL);
}
