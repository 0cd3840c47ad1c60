/* Loopback connections, and what the kernel and the interposer say about them. */
#include <arpa/inet.h>
#include <linux/tcp.h>

#include "tests/lib/lib.h"

enum { TEST_LEVEL = 0xFAB5, TEST_PATH = 1, TEST_REASON, TEST_HAND_BACK, TEST_BUSY };

union address {
	struct sockaddr any;
	struct sockaddr_in ipv4;
	struct sockaddr_in6 ipv6;
};

static union address loopback_address(enum family family, uint16_t port)
{
	union address address = { .ipv6 = { .sin6_family = AF_INET6, .sin6_port = htons(port) } };

	if (family == FAMILY_IPV4)
		address.ipv4 = (struct sockaddr_in){ AF_INET, htons(port), { htonl(INADDR_LOOPBACK) }, { 0 } };
	else
		inet_pton(AF_INET6, family == FAMILY_IPV6 ? "::1" : "::ffff:127.0.0.1", &address.ipv6.sin6_addr);
	return address;
}

int listen_on(enum family family, uint16_t *port)
{
	union address address = loopback_address(family, 0);
	socklen_t size = sizeof(address);
	int fd = socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);

	if (bind(fd, &address.any, size)) {
		CHECK(family != FAMILY_IPV4);
		close(fd);
		return -1;
	}
	MUST(listen(fd, SOMAXCONN));
	MUST(getsockname(fd, &address.any, &size));
	*port = ntohs(address.ipv4.sin_port);
	return fd;
}

int dial(enum family family, uint16_t port)
{
	union address address = loopback_address(family == FAMILY_IPV6 ? FAMILY_IPV6 : FAMILY_IPV4, port);
	int fd = MUST(socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0));

	MUST(connect(fd, &address.any, sizeof(address)));
	set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	return fd;
}

int answer(int listener)
{
	int fd = MUST(accept4(listener, NULL, NULL, SOCK_CLOEXEC));

	set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	return fd;
}

void set_option(int fd, int level, int name, int value)
{
	MUST(setsockopt(fd, level, name, &value, sizeof(value)));
}

int option_of(int fd, int level, int name)
{
	int value = 0;

	MUST(getsockopt(fd, level, name, &value, &(socklen_t){ sizeof(value) }));
	return value;
}

void keep_alive(int fd, int idle, int interval, int count)
{
	set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, idle);
	set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, interval);
	set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, count);
	set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
}

void set_nonblocking(int fd, bool wanted)
{
	int flags = MUST(fcntl(fd, F_GETFL));

	MUST(fcntl(fd, F_SETFL, wanted ? flags | O_NONBLOCK : flags & ~O_NONBLOCK));
}

static int pass_descriptor(int channel, int fd)
{
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(sizeof(fd))];
	} control = { .space = { 0 } };
	struct msghdr message = { .msg_iov = &(struct iovec){ &(char){ 0 }, 1 },
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = sizeof(control) };

	control.header =
		(struct cmsghdr){ .cmsg_len = CMSG_LEN(sizeof(fd)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS };
	memcpy(CMSG_DATA(&control.header), &fd, sizeof(fd));
	CHECK((fd < 0 ? recvmsg(channel, &message, 0) : sendmsg(channel, &message, 0)) == 1);
	memcpy(&fd, CMSG_DATA(&control.header), sizeof(fd));
	return fd;
}

void send_descriptor(int channel, int fd)
{
	pass_descriptor(channel, fd);
}

int receive_descriptor(int channel)
{
	return pass_descriptor(channel, -1);
}

static struct tcp_info kernel_info(int fd)
{
	struct tcp_info info = { 0 };
	socklen_t size = sizeof(info);

	CHECK(sys(getsockopt, fd, IPPROTO_TCP, TCP_INFO, &info, &size) == 0);
	return info;
}

int kernel_state(int fd)
{
	return kernel_info(fd).tcpi_state;
}

int kernel_events(int fd)
{
	struct pollfd entry = { fd, POLLIN | POLLOUT | POLLRDHUP, 0 };

	sys(ppoll, &entry, 1, &(struct timespec){ 0 });
	return entry.revents;
}

uint64_t kernel_received(int fd)
{
	return kernel_info(fd).tcpi_bytes_received;
}

bool ask_kernel_consumed(int fd, uint64_t *consumed)
{
	struct tcp_info info = { 0 };
	int unread = 0;

	if (sys(ioctl, fd, FIONREAD, &unread) ||
	    sys(getsockopt, fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){ sizeof(info) }))
		return false;
	*consumed = info.tcpi_bytes_received - unread;
	return true;
}

uint64_t kernel_consumed(int fd)
{
	uint64_t consumed;

	CHECK(ask_kernel_consumed(fd, &consumed));
	return consumed;
}

uint64_t kernel_sent(int fd)
{
	return kernel_info(fd).tcpi_bytes_sent;
}

uint64_t kernel_bytes(int fd)
{
	return kernel_sent(fd) + kernel_received(fd);
}

uint64_t kernel_taken(int fd)
{
	struct tcp_info info = kernel_info(fd);

	return info.tcpi_bytes_sent + info.tcpi_notsent_bytes;
}

static int test_option(int fd, int name)
{
	int value = 0;
	socklen_t size = sizeof(value);

	return getsockopt(fd, TEST_LEVEL, name, &value, &size) ? 0 : value;
}

enum path path_of(int fd)
{
	return test_option(fd, TEST_PATH);
}

enum reason reason_of(int fd)
{
	return test_option(fd, TEST_REASON);
}

void force_hand_back(int fd)
{
	setsockopt(fd, TEST_LEVEL, TEST_HAND_BACK, &(int){ 1 }, sizeof(int));
}

bool force_busy(int fd)
{
	return setsockopt(fd, TEST_LEVEL, TEST_BUSY, &(int){ 1 }, sizeof(int)) == 0;
}
