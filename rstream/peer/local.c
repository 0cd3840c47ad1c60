#include "rstream/peer/local.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <string.h>

#include "rstream/base/anchor.h"
#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/sys.h"

enum { OVERFLOW_UID = 65534, CHANNEL_TYPE = SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK };

static int diag = -1;
static uint32_t window;

static void append_hex(struct local_name *name, const void *bytes, size_t count)
{
	char *at = (char *)&name->address + name->length;

	for (size_t i = 0; i < 2 * count; i++)
		at[i] = "0123456789abcdef"[((const uint8_t *)bytes)[i / 2] >> (i % 2 ? 0 : 4) & 15];
	name->length += 2 * count;
}

static struct local_name abstract_name(void)
{
	return (struct local_name){ { AF_UNIX, "\0fabsock/" }, offsetof(struct sockaddr_un, sun_path) + 9 };
}

struct local_name local_process_name(uint64_t number)
{
	struct local_name name = abstract_name();

	append_hex(&name, &number, sizeof number);
	return name;
}

static struct local_name stream_name(const struct tuple *tuple, bool connector)
{
	struct local_name name = abstract_name();

	for (int end = 0; end < 2; end++) {
		bool ours = connector == (end == 0);
		uint16_t port = htons(ours ? tuple->local_port : tuple->peer_port);

		append_hex(&name, ours ? &tuple->local : &tuple->peer, sizeof tuple->local);
		append_hex(&name, &port, sizeof port);
	}
	return name;
}

int local_open(void)
{
	int scratch = HIDDEN(sys(socket, AF_UNIX, CHANNEL_TYPE, 0));

	if (scratch < 0)
		return scratch;
	window = anchor_largest_window(scratch);
	hidden_close(&scratch);
	/* Where this is forbidden, no peer is found on this host. */
	diag = HIDDEN(sys(socket, AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG));
	return diag == -EMFILE ? diag : 0;
}

void local_close(void)
{
	hidden_close(&diag);
}

void local_forget(void)
{
	diag = -1;
}

uint32_t local_window(void)
{
	return window;
}

bool local_find_peer(const struct tuple *tuple, uint32_t *uid, uint64_t *inode)
{
	size_t skip = IN6_IS_ADDR_V4MAPPED(&tuple->peer) ? 12 : 0;
	struct {
		struct nlmsghdr header;
		struct inet_diag_req_v2 body;
	} request = {
		{ .nlmsg_len = sizeof request, .nlmsg_type = SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST },
		{ .sdiag_family = skip ? AF_INET : AF_INET6,
		  .sdiag_protocol = IPPROTO_TCP,
		  .idiag_states = ~0U,
		  .id = { .idiag_sport = htons(tuple->peer_port),
			  .idiag_dport = htons(tuple->local_port),
			  .idiag_if = tuple->scope,
			  .idiag_cookie = { INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE } } },
	};
	struct {
		struct nlmsghdr header;
		struct inet_diag_msg body;
	} answer = { 0 };
	struct sockaddr_nl sender = { 0 };

	memcpy(request.body.id.idiag_src, tuple->peer.s6_addr + skip, 16 - skip);
	memcpy(request.body.id.idiag_dst, tuple->local.s6_addr + skip, 16 - skip);
	if (sys(sendto, diag, &request, sizeof request, 0, NULL, 0) < 0 ||
	    sys(recvfrom, diag, &answer, sizeof answer, 0, &sender, &(socklen_t){ sizeof sender }) <
		    (long)sizeof answer)
		return false;
	*uid = answer.body.idiag_uid;
	*inode = answer.body.idiag_state == TCP_ESTABLISHED ? answer.body.idiag_inode : 0;
	/* For a connection that it does not have, the kernel may answer with a listener on that port. */
	return !sender.nl_pid && answer.header.nlmsg_type == SOCK_DIAG_BY_FAMILY &&
	       answer.body.idiag_state != TCP_LISTEN;
}

/* In a user namespace, all users that it does not map look like one. */
static bool some_users_are_unmapped(void)
{
	char map[64] = "";
	int fd = HIDDEN(sys(openat, AT_FDCWD, "/proc/self/uid_map", O_RDONLY | O_CLOEXEC));
	bool known = fd >= 0 && sys(read, fd, map, sizeof map - 1) >= 0;

	hidden_close(&fd);
	return known && !strstr(map, " 4294967295");
}

bool local_may_speak(uint32_t uid, uint32_t socket_uid)
{
	return uid == 0 || (uid == socket_uid && (uid != OVERFLOW_UID || !some_users_are_unmapped()));
}

static int unless_failed(int fd, long result)
{
	if (fd >= 0 && result < 0) {
		hidden_close(&fd);
		return result;
	}
	return fd;
}

static int with_credentials(int fd, struct ucred *who)
{
	return fd < 0 ? fd
		      : unless_failed(fd,
				      sys(getsockopt, fd, SOL_SOCKET, SO_PEERCRED, who, &(socklen_t){ sizeof *who }));
}

int local_listen(const struct tuple *tuple, bool connector)
{
	struct local_name name = stream_name(tuple, connector);
	int fd = HIDDEN(sys(socket, AF_UNIX, CHANNEL_TYPE, 0));

	return unless_failed(fd, sys(bind, fd, &name.address, name.length) ?: sys(listen, fd, 64));
}

int local_knock(const struct tuple *tuple, bool connector, struct ucred *who)
{
	struct local_name name = stream_name(tuple, connector);
	int fd = HIDDEN(sys(socket, AF_UNIX, CHANNEL_TYPE, 0));

	return with_credentials(unless_failed(fd, sys(connect, fd, &name.address, name.length)), who);
}

int local_accept(int listener, struct ucred *who)
{
	return with_credentials(HIDDEN(sys(accept4, listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK)), who);
}
