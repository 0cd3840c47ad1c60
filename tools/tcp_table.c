#include "tools/tcp_table.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/inet_diag.h>
#include <linux/nsfs.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/tcp.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rstream/base/sys.h"
#include "tools/command.h"
#include "tools/process.h"

/* <netinet/tcp.h> has these, but cannot be included beside the kernel's full tcp_info. */
enum { ESTABLISHED = 1, FIN_WAIT1 = 4, FIN_WAIT2, CLOSE_WAIT = 8, LAST_ACK, LISTEN, CLOSING };
enum { GOT_FIN = 1 << CLOSE_WAIT | 1 << LAST_ACK | 1 << CLOSING };
enum { CONNECTED = 1 << ESTABLISHED | 1 << FIN_WAIT1 | 1 << FIN_WAIT2 | GOT_FIN };

static int open_namespace(pid_t pid)
{
	char path[64];

	snprintf(path, sizeof(path), "/proc/%d/ns/net", pid);
	return open(path, O_RDONLY | O_CLOEXEC);
}

ino_t tcp_namespace_of(pid_t pid)
{
	struct stat file = { 0 };
	int fd = open_namespace(pid);

	if (fd >= 0) {
		fstat(fd, &file);
		close(fd);
	}
	return file.st_ino;
}

/* Enters the namespace, through its user namespace if need be, and replaces the descriptor by a socket of it. */
static int replace_by_socket(int namespace, int domain, int type, int protocol)
{
	if (sys(setns, namespace, CLONE_NEWNET)) {
		long user = sys(ioctl, namespace, NS_GET_USERNS);

		sys(setns, user, CLONE_NEWUSER);
		sys(close, user);
		if (sys(setns, namespace, CLONE_NEWNET))
			return EPERM;
	}
	long fd = sys(socket, domain, type, protocol);

	if (fd < 0)
		return -fd;
	sys(dup3, fd, namespace, O_CLOEXEC);
	sys(close, fd);
	return 0;
}

/* There is no way back from a user namespace, so a child that shares our descriptors goes there. */
int open_socket_beside(pid_t pid, int domain, int type, int protocol)
{
	if (tcp_namespace_of(pid) == tcp_namespace_of(getpid()))
		return sys(socket, domain, type | SOCK_CLOEXEC, protocol);
	int fd = open_namespace(pid), status = 0;

	if (fd < 0)
		return -errno;
	long child = sys(clone, CLONE_FILES | SIGCHLD);

	if (child == 0)
		sys(exit_group, replace_by_socket(fd, domain, type, protocol));
	if (child > 0 && waitpid(child, &status, 0) == child && !status)
		return fd;
	close(fd);
	return child < 0 ? child : -EPERM;
}

static struct in6_addr mapped(int family, const uint32_t words[4])
{
	struct in6_addr address = { .s6_addr32 = { 0, 0, htonl(0xffff), words[0] } };

	if (family == AF_INET6)
		memcpy(&address, words, sizeof(address));
	return address;
}

static void add_connection(struct tcp_table *table, const struct nlmsghdr *header)
{
	const struct inet_diag_msg *found = NLMSG_DATA(header);
	int length = header->nlmsg_len - NLMSG_LENGTH(sizeof(*found));
	struct tcp_info info = { 0 };

	for (struct rtattr *item = (struct rtattr *)(found + 1); RTA_OK(item, length); item = RTA_NEXT(item, length))
		if (item->rta_type == INET_DIAG_INFO)
			memcpy(&info, RTA_DATA(item), least(RTA_PAYLOAD(item), sizeof(info)));
	table->connections = resize(table->connections, table->count + 1, sizeof(*table->connections));
	table->connections[table->count++] = (struct tcp_connection){
		.inode = found->idiag_inode,
		.tuple = { .local = mapped(found->idiag_family, found->id.idiag_src),
			   .peer = mapped(found->idiag_family, found->id.idiag_dst),
			   .local_port = ntohs(found->id.idiag_sport),
			   .peer_port = ntohs(found->id.idiag_dport) },
		.queued = (uint64_t)found->idiag_rqueue + found->idiag_wqueue,
		.sent = info.tcpi_bytes_sent - info.tcpi_bytes_retrans,
		.received = info.tcpi_bytes_received - (info.tcpi_bytes_received && GOT_FIN >> found->idiag_state & 1),
		.cookie = (uint64_t)found->id.idiag_cookie[1] << 32 | found->id.idiag_cookie[0],
		.segments_sent = info.tcpi_data_segs_out - least(info.tcpi_total_retrans, info.tcpi_data_segs_out),
		.segments_received = info.tcpi_data_segs_in,
		.segment_size = info.tcpi_snd_mss,
		.shortest_round_trip = info.tcpi_min_rtt,
		.listening = found->idiag_state == LISTEN,
	};
}

static int dump_family(struct tcp_table *table, int diag, int family, unsigned states)
{
	struct {
		struct nlmsghdr header;
		struct inet_diag_req_v2 body;
	} request = {
		{ .nlmsg_len = sizeof(request),
		  .nlmsg_type = SOCK_DIAG_BY_FAMILY,
		  .nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP },
		{ .sdiag_family = family,
		  .sdiag_protocol = IPPROTO_TCP,
		  .idiag_ext = 1 << (INET_DIAG_INFO - 1),
		  .idiag_states = states },
	};
	alignas(struct nlmsghdr) char buffer[32768];

	if (write(diag, &request, sizeof(request)) < 0)
		return -errno;
	for (ssize_t length; (length = read(diag, buffer, sizeof(buffer))) > 0;) {
		for (struct nlmsghdr *header = (void *)buffer; NLMSG_OK(header, length);
		     header = NLMSG_NEXT(header, length)) {
			if (header->nlmsg_type == NLMSG_DONE || header->nlmsg_type == NLMSG_ERROR)
				return *(int *)NLMSG_DATA(header);
			add_connection(table, header);
		}
	}
	return -errno;
}

int compare_inodes(const void *first, const void *second)
{
	uint64_t a = *(const uint64_t *)first, b = *(const uint64_t *)second;

	return (a > b) - (a < b);
}

static int dump(struct tcp_table *table, int diag, unsigned states)
{
	/* This fails on a kernel without IPv6. */
	dump_family(table, diag, AF_INET6, states);
	return dump_family(table, diag, AF_INET, states);
}

static int ask_diag(struct tcp_table *table, pid_t pid)
{
	int diag = open_socket_beside(pid, AF_NETLINK, SOCK_RAW, NETLINK_SOCK_DIAG);

	if (diag < 0)
		return diag;
	int error = dump(table, diag, CONNECTED);

	close(diag);
	return error;
}

int tcp_table_add_all(struct tcp_table *table, int diag)
{
	return dump(table, diag, CONNECTED | 1 << LISTEN);
}

int tcp_watch_endings(int diag)
{
	struct sockaddr_nl groups = { .nl_family = AF_NETLINK,
				      .nl_groups = 1 << (SKNLGRP_INET_TCP_DESTROY - 1) |
						   1 << (SKNLGRP_INET6_TCP_DESTROY - 1) };
	int room = 4 << 20;

	if (setsockopt(diag, SOL_SOCKET, SO_RCVBUFFORCE, &room, sizeof(room)))
		setsockopt(diag, SOL_SOCKET, SO_RCVBUF, &room, sizeof(room));
	return bind(diag, (struct sockaddr *)&groups, sizeof(groups)) ? -errno : 0;
}

bool tcp_table_add_endings(struct tcp_table *table, int diag)
{
	alignas(struct nlmsghdr) char buffer[4096];
	ssize_t length = recv(diag, buffer, sizeof(buffer), MSG_DONTWAIT);
	const struct nlmsghdr *header = (void *)buffer;

	if (length >= (ssize_t)NLMSG_LENGTH(sizeof(struct inet_diag_msg)) && NLMSG_OK(header, length))
		add_connection(table, header);
	/* The kernel says once that it has dropped some. */
	return length > 0 || (length < 0 && errno == ENOBUFS);
}

static int read_listing(struct tcp_table *table, pid_t pid, const char *name)
{
	FILE *file = process_open(pid, name);
	struct listing listing = { 0 };

	if (!file)
		return -errno;
	listing_read(&listing, fileno(file));
	fclose(file);
	table->connections = resize(table->connections, table->count + listing.count, sizeof(*table->connections));
	for (size_t index = 0; index < listing.count; index++) {
		const struct listed_socket *each = &listing.sockets[index];

		if (each->state <= CLOSING && CONNECTED >> each->state & 1)
			table->connections[table->count++] =
				(struct tcp_connection){ .inode = each->inode, .tuple = each->tuple };
	}
	listing_free(&listing);
	return 0;
}

int tcp_table_read(struct tcp_table *table, pid_t pid)
{
	int error = 0;

	*table = (struct tcp_table){ .namespace = tcp_namespace_of(pid),
				     .connections = resize(NULL, 0, sizeof(*table->connections)) };
	table->diag_error = ask_diag(table, pid);
	if (table->diag_error) {
		table->count = 0;
		error = read_listing(table, pid, "net/tcp");
		read_listing(table, pid, "net/tcp6");
	}
	qsort(table->connections, table->count, sizeof(*table->connections), compare_inodes);
	return error;
}

const struct tcp_connection *tcp_table_find(const struct tcp_table *table, uint64_t inode)
{
	return bsearch(&inode, table->connections, table->count, sizeof(*table->connections), compare_inodes);
}
