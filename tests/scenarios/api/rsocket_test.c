#include <arpa/inet.h>
#include <dlfcn.h>
#include <fabsock/rsocket.h>
#include <fcntl.h>
#include <linux/tcp.h>
#include <signal.h>
#include <sys/wait.h>
#include <time.h>

#include "rstream/base/sys.h"
#include "tests/lib/unit.h"

enum { SMALL_WINDOW = 1 << 15, DEADLINE_SECONDS = 120 };

struct pair {
	int fd;
	pid_t peer;
	struct sockaddr_in address;
};

static int option(int fd, int name)
{
	int value = -1;

	assert_int_equal(rgetsockopt(fd, SOL_RDMA, name, &value, &(socklen_t){ sizeof(value) }), 0);
	return value;
}

static int set_option(int fd, int name, int value)
{
	return rsetsockopt(fd, SOL_RDMA, name, &value, sizeof(value));
}

static const char *text_option(int fd, int name)
{
	static char text[FABSOCK_NAME_SIZE];

	assert_int_equal(rgetsockopt(fd, SOL_RDMA, name, text, &(socklen_t){ sizeof(text) }), 0);
	return text;
}

static uint64_t kernel_bytes(int fd)
{
	struct tcp_info info = { 0 };

	assert_int_equal(sys(getsockopt, fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){ sizeof(info) }), 0);
	return info.tcpi_bytes_acked + info.tcpi_bytes_received;
}

static int bound(int type, struct sockaddr_in *address)
{
	int fd = rsocket(AF_INET, type, 0);

	*address = (struct sockaddr_in){ .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	assert_int_equal(rbind(fd, (struct sockaddr *)address, sizeof(*address)), 0);
	assert_int_equal(rgetsockname(fd, (struct sockaddr *)address, &(socklen_t){ sizeof(*address) }), 0);
	return fd;
}

static void echo(const struct sockaddr_in *address)
{
	int fd = rsocket(AF_INET, SOCK_STREAM, 0);
	char buffer[4096];
	ssize_t size;

	alarm(DEADLINE_SECONDS);
	if (rconnect(fd, (const struct sockaddr *)address, sizeof(*address)))
		_exit(1);
	while ((size = rread(fd, buffer, sizeof(buffer))) > 0)
		rwrite(fd, buffer, size);
	_exit(size || rclose(fd));
}

static void expect(int fd, const char *text)
{
	char buffer[64] = "";

	assert_int_equal(rrecv(fd, buffer, strlen(text), MSG_WAITALL), strlen(text));
	assert_string_equal(buffer, text);
}

/* Accepts from a listener with the smallest queues, and returns once the kernel's counters stand still. */
static int connect_pair(void **state)
{
	static struct pair pair;
	int listener = bound(SOCK_STREAM, &pair.address);

	alarm(DEADLINE_SECONDS);
	assert_int_equal(set_option(listener, FABSOCK_SO_WINDOW, SMALL_WINDOW - 1) ||
				 set_option(listener, RDMA_SQSIZE, 1) || set_option(listener, RDMA_RQSIZE, 1) ||
				 set_option(listener, RDMA_INLINE, 0) || rlisten(listener, 1),
			 0);
	pair.peer = fork();
	if (pair.peer == 0)
		echo(&pair.address);
	pair.fd = raccept(listener, NULL, NULL);
	rclose(listener);
	assert_string_not_equal(text_option(pair.fd, FABSOCK_SO_REASON), "not-busy");
	for (uint64_t before = UINT64_MAX;
	     before != kernel_bytes(pair.fd) || strcmp(text_option(pair.fd, FABSOCK_SO_PATH), "kernel") == 0;) {
		before = kernel_bytes(pair.fd);
		for (int count = 0; count < 100; count++) {
			rsend(pair.fd, "ping", 4, 0);
			expect(pair.fd, "ping");
		}
	}
	*state = &pair;
	return 0;
}

static int close_pair(void **state)
{
	struct pair *pair = *state;
	int status = -1;
	char byte;

	assert_int_equal(rshutdown(pair->fd, SHUT_WR), 0);
	assert_int_equal(rread(pair->fd, &byte, 1), 0);
	assert_int_equal(rclose(pair->fd), 0);
	waitpid(pair->peer, &status, 0);
	return status;
}

TEST(every_transfer_call_uses_the_link)
{
	int fd = ((struct pair *)*state)->fd;
	uint64_t before = kernel_bytes(fd);
	char got[3] = "";
	struct iovec out[] = { { "a", 1 }, { "b", 1 } }, in[] = { { got, 1 }, { got + 1, 1 } };

	assert_int_equal(rwritev(fd, out, 2), 2);
	assert_int_equal(rrecvfrom(fd, got, 2, MSG_PEEK, NULL, NULL), 2);
	assert_string_equal(got, "ab");
	memset(got, 0, sizeof(got));
	assert_int_equal(rreadv(fd, in, 2), 2);
	assert_string_equal(got, "ab");
	assert_int_equal(rsendto(fd, "cd", 2, 0, NULL, 0), 2);
	assert_int_equal(rrecvmsg(fd, &(struct msghdr){ .msg_iov = in, .msg_iovlen = 2 }, MSG_WAITALL), 2);
	assert_string_equal(got, "cd");
	assert_int_equal(rsendmsg(fd, &(struct msghdr){ .msg_iov = out, .msg_iovlen = 2 }, 0), 2);
	expect(fd, "ab");
	assert_int_equal(kernel_bytes(fd), before);
}

TEST(a_burst_passes_the_smallest_queues)
{
	int fd = ((struct pair *)*state)->fd;
	uint32_t words[1000];

	for (uint32_t index = 0; index < 1000; index++)
		assert_int_equal(rsend(fd, &index, sizeof(index), 0), sizeof(index));
	assert_int_equal(rrecv(fd, words, sizeof(words), MSG_WAITALL), sizeof(words));
	for (uint32_t index = 0; index < 1000; index++)
		assert_int_equal(words[index], index);
	assert_string_equal(text_option(fd, FABSOCK_SO_PATH), getenv("FABSOCK_TRANSPORT") ?: "shm");
}

TEST(every_waiting_call_sees_the_link)
{
	int fd = ((struct pair *)*state)->fd, set = repoll_create(0);
	struct epoll_event event = { .events = EPOLLIN, .data.u64 = 7 };
	struct pollfd entry = { .fd = fd, .events = POLLIN };
	uint64_t before = kernel_bytes(fd);
	fd_set readable;

	assert_int_equal(repoll_ctl(set, EPOLL_CTL_ADD, fd, &event), 0);
	assert_int_equal(repoll_wait(set, &event, 1, 1) + rpoll(&entry, 1, 1), 0);
	rwrite(fd, "1", 1);
	event.data.u64 = 0;
	assert_int_equal(repoll_wait(set, &event, 1, -1), 1);
	assert_int_equal(event.data.u64, 7);
	assert_int_equal(rpoll(&entry, 1, -1), 1);
	FD_ZERO(&readable);
	FD_SET(fd, &readable);
	assert_int_equal(rselect(fd + 1, &readable, NULL, NULL, NULL), 1);
	expect(fd, "1");
	assert_int_equal(kernel_bytes(fd), before);
	assert_int_equal(rclose(set), 0);
}

static void assert_fails(long result, int error)
{
	assert_int_equal(errno, error);
	assert_int_equal(result, -1);
}

static void do_nothing(int number)
{
	(void)number;
}

TEST(a_wait_ends_on_a_signal_or_without_blocking)
{
	int fd = ((struct pair *)*state)->fd;
	struct sigevent by_signal = { .sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1 };
	struct pollfd entry = { .fd = fd, .events = POLLIN };
	timer_t timer;
	char byte;

	sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = do_nothing }, NULL);
	timer_create(CLOCK_MONOTONIC, &by_signal, &timer);
	timer_settime(timer, 0, &(struct itimerspec){ { 0, 20000000 }, { 0, 20000000 } }, NULL);
	assert_fails(rread(fd, &byte, 1), EINTR);
	assert_fails(rpoll(&entry, 1, -1), EINTR);
	timer_delete(timer);
	assert_int_equal(rfcntl(fd, F_SETFL, O_NONBLOCK), 0);
	assert_fails(rread(fd, &byte, 1), EAGAIN);
	assert_int_equal(rfcntl(fd, F_SETFL, 0), 0);
}

TEST(options_are_inherited_and_checked)
{
	int fd = ((struct pair *)*state)->fd;
	struct sockaddr_in peer;

	assert_int_equal(option(fd, FABSOCK_SO_WINDOW), SMALL_WINDOW);
	assert_int_equal(option(fd, RDMA_SQSIZE), 8);
	assert_int_equal(option(fd, RDMA_RQSIZE), 8);
	assert_int_equal(option(fd, RDMA_INLINE), 0);
	assert_string_equal(text_option(fd, FABSOCK_SO_REASON), "none");
	assert_int_equal(rgetpeername(fd, (struct sockaddr *)&peer, &(socklen_t){ sizeof(peer) }), 0);
	assert_fails(set_option(fd, RDMA_SQSIZE, -1), EINVAL);
	assert_fails(set_option(fd, FABSOCK_SO_PATH, 1), ENOPROTOOPT);
	assert_fails(set_option(fd, 999, 1), ENOPROTOOPT);
	assert_fails(set_option(-1, RDMA_SQSIZE, 8), EBADF);
	assert_fails(rgetsockopt(fd, SOL_RDMA, FABSOCK_SO_PATH, &peer, &(socklen_t){ 2 }), EINVAL);
	assert_fails(set_option(fd, RDMA_ROUTE, 1), EOPNOTSUPP);
	assert_int_equal(option(fd, RDMA_IOMAPSIZE), 0);
	assert_fails(set_option(fd, RDMA_IOMAPSIZE, 1), EISCONN);
	assert_fails(riomap(fd, &peer, 1, PROT_WRITE, 0, -1), EOPNOTSUPP);
	assert_fails(riounmap(fd, &peer, 1), EINVAL);
	assert_fails(riowrite(fd, &peer, 1, 0, 0), EOPNOTSUPP);
}

TEST(repoll_create_takes_flags_or_a_size)
{
	const int arguments[] = { 0, 1, 1024, O_NONBLOCK, O_CLOEXEC, O_CLOEXEC | O_NONBLOCK };

	for (size_t i = 0; i < sizeof(arguments) / sizeof(*arguments); i++) {
		int set = repoll_create(arguments[i]);

		assert_int_equal(rfcntl(set, F_GETFD), arguments[i] & O_CLOEXEC ? FD_CLOEXEC : 0);
		assert_int_equal(rclose(set), 0);
	}
	assert_fails(repoll_create(-1), EINVAL);
}

static void libc_calls_share_the_engine(void **state)
{
	int fd = ((struct pair *)*state)->fd;
	uint64_t before = kernel_bytes(fd);

	assert_int_equal(write(fd, "mixed", 5), 5);
	expect(fd, "mixed");
	assert_int_equal(kernel_bytes(fd), before);
}

TEST(datagrams_go_to_the_kernel)
{
	struct sockaddr_in address;
	int fd = bound(SOCK_DGRAM, &address);

	assert_int_equal(rsendto(fd, "dgram", 5, 0, (struct sockaddr *)&address, sizeof(address)), 5);
	expect(fd, "dgram");
	assert_string_equal(text_option(fd, FABSOCK_SO_PATH), "kernel");
	assert_int_equal(rclose(fd), 0);
}

int main(void)
{
	const struct CMUnitTest with_preload[] = { cmocka_unit_test(libc_calls_share_the_engine) };
	int failures = unit_run("rsocket", connect_pair, close_pair);

	if (dlsym(RTLD_DEFAULT, "fabsock_engine_1"))
		failures += cmocka_run_group_tests(with_preload, connect_pair, close_pair);
	return failures;
}
