#include "rstream/peer/local.h"

#include <errno.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <stdlib.h>
#include <string.h>

#include "rstream/base/anchor.h"
#include "rstream/base/hidden.h"
#include "rstream/base/limits.h"
#include "rstream/base/random.h"
#include "rstream/base/sys.h"
#include "rstream/peer/fdinfo.h"
#include "rstream/peer/foreign.h"
#include "rstream/peer/listing.h"
#include "rstream/protocol/message.h"

enum { LOOPBACK_INDEX = 1, BACKLOG = 64, CHANNEL_TYPE = SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK };
static const uint32_t CHANNEL_NAME_BITS = INT32_MAX;

/* Where the kernel tells of its sockets. */
static struct socket_sources {
	struct lock lock; /* over a question to `diag` */
	int diag; /* any socket, unless `has_diag` */
	struct listing listings[LISTING_FAMILIES];
} sources = { LOCK_OF(RANK_DIAG), .diag = -1 };
static bool has_diag;
static uint64_t home; /* its namespace; 0 before Linux 5.14 */
static bool diag_works; /* it has found a TCP socket */
static int listing_error;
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

static uint64_t namespace_of(int fd)
{
	uint64_t cookie = 0;

	sys(getsockopt, fd, SOL_SOCKET, SO_NETNS_COOKIE, &cookie, &(socklen_t){ sizeof cookie });
	return cookie;
}

int local_open(void)
{
	/* Where this is forbidden, /proc tells the same, more slowly. */
	sources.diag = HIDDEN(sys(socket, AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG));
	has_diag = sources.diag >= 0;

	int scratch = HIDDEN(sys(socket, AF_UNIX, CHANNEL_TYPE, 0));

	if (scratch < 0)
		return scratch;
	window = anchor_largest_window(scratch, LINK_LARGEST_WINDOW);
	home = namespace_of(scratch);
	if (has_diag)
		hidden_close(&scratch);
	else
		sources.diag = scratch;
	foreign_open(sources.diag);
	return 0;
}

void local_close(void)
{
	fdinfo_close();
	hidden_close(&sources.diag);
	for (unsigned family = 0; family < LISTING_FAMILIES; family++)
		listing_free(&sources.listings[family]);
}

void local_forget(void)
{
	sources = (struct socket_sources){ LOCK_OF(RANK_DIAG), .diag = -1 };
	foreign_forget();
}

uint32_t local_window(void)
{
	return least(window, LINK_WINDOW);
}

uint32_t local_largest_window(void)
{
	return window;
}

/* About the socket at the other end of this connection. */
static bool ask_diag(const struct tuple *tuple, uint32_t *uid, uint64_t *inode)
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
	lock(&sources.lock);
	bool answered = has_diag && sys(sendto, sources.diag, &request, sizeof request, 0, NULL, 0) >= 0 &&
			sys(recvfrom, sources.diag, &answer, sizeof answer, 0, &sender,
			    &(socklen_t){ sizeof sender }) >= (long)sizeof answer;

	unlock(&sources.lock);
	if (!answered)
		return false;
	*uid = answer.body.idiag_uid;
	*inode = answer.body.idiag_state == TCP_ESTABLISHED ? answer.body.idiag_inode : 0;
	/* For a connection that it does not have, the kernel may answer with a listener on that port. */
	return !sender.nl_pid && answer.header.nlmsg_type == SOCK_DIAG_BY_FAMILY &&
	       answer.body.idiag_state != TCP_LISTEN;
}

/* A kernel without tcp_diag says of every socket that there is none, even of our own. */
static bool can_ask_diag(const struct tuple *tuple)
{
	struct tuple ours = tuple_reversed(tuple);

	diag_works = diag_works || ask_diag(&ours, &(uint32_t){ 0 }, &(uint64_t){ 0 });
	return has_diag && diag_works;
}

static void refresh_listing(unsigned family)
{
	int fd = listing_open(family);

	if (family == LISTING_IPV4)
		listing_error = fd < 0 ? fd : 0;
	listing_read(&sources.listings[family], fd);
	hidden_close(&fd);
}

static bool ask_listings(const struct tuple *tuple, uint64_t since, uint32_t *uid, uint64_t *inode)
{
	struct tuple other_end = tuple_reversed(tuple);

	*inode = 0;
	for (unsigned family = 0; family < LISTING_FAMILIES; family++) {
		struct listing *listing = &sources.listings[family];
		const struct listed_socket *found = listing_find(listing, &other_end);
		bool known = listing->read_at >= since && found && found->inode;

		/* A socket goes missing from a listing when others come and go during the reading. */
		if (!known && listing_is_rested(listing)) {
			refresh_listing(family);
			found = listing_find(listing, &other_end);
		}
		if (listing->read_at < since)
			return true;
		if (found) {
			*uid = found->uid;
			*inode = found->state == TCP_ESTABLISHED ? found->inode : 0;
			return true;
		}
	}
	return false;
}

static bool is_to_this_host(const struct tuple *tuple)
{
	return IN6_ARE_ADDR_EQUAL(&tuple->peer, &tuple->local) || tuple_is_loopback(tuple);
}

static bool find_by_diag(const struct tuple *tuple, uint32_t *uid, uint64_t *inode)
{
	struct tuple on_loopback = *tuple;

	/* A socket that is bound to a device is found only under that device. */
	on_loopback.scope = LOOPBACK_INDEX;
	return ask_diag(tuple, uid, inode) || (is_to_this_host(tuple) && ask_diag(&on_loopback, uid, inode));
}

static bool diag_finds(const struct local_socket *ours)
{
	struct tuple reversed = tuple_reversed(ours->tuple);
	uint64_t inode;

	return find_by_diag(&reversed, &(uint32_t){ 0 }, &inode) && inode == ours->inode;
}

bool local_ask_kernel(const struct local_socket *ours, uint32_t *uid, uint64_t *inode)
{
	return (home ? namespace_of(ours->fd) == home : diag_finds(ours)) && ask_diag(ours->tuple, uid, inode);
}

/* A service that was parked during a setns goes on with a thread in one namespace, and descriptors of another. */
static bool is_thread_at_home(void)
{
	static THREAD_LOCAL uint64_t here;

	if (!here) {
		int scratch = HIDDEN(sys(socket, AF_UNIX, CHANNEL_TYPE, 0));

		here = namespace_of(scratch);
		hidden_close(&scratch);
	}
	return !here || here == home;
}

enum reason local_check_home(const struct local_socket *ours, uint64_t since)
{
	struct tuple reversed = tuple_reversed(ours->tuple);
	uint64_t inode;

	if (home)
		return namespace_of(ours->fd) == home && is_thread_at_home() ? REASON_NONE : REASON_NO_DIAG;
	if (diag_finds(ours))
		return REASON_NONE;
	if (!ask_listings(&reversed, since, &(uint32_t){ 0 }, &inode))
		return listing_error == -EMFILE ? REASON_DESCRIPTORS : REASON_NO_DIAG;
	if (!inode)
		return REASON_UPGRADING;
	return inode == ours->inode ? REASON_NONE : REASON_NO_DIAG;
}

bool local_find_peer(const struct tuple *tuple, uint64_t since, uint32_t *uid, uint64_t *inode)
{
	return find_by_diag(tuple, uid, inode) || (!can_ask_diag(tuple) && ask_listings(tuple, since, uid, inode));
}

enum reason local_why_unseen(const struct tuple *tuple)
{
	if (!is_to_this_host(tuple))
		return REASON_NONE;
	if (can_ask_diag(tuple) || !listing_error)
		return REASON_NAT;
	return listing_error == -EMFILE ? REASON_DESCRIPTORS : REASON_NO_DIAG;
}

bool local_may_speak(uint32_t uid, uint32_t socket_uid)
{
	return uid == 0 || uid == socket_uid;
}

static struct local_name knocker_name(uint32_t number)
{
	struct local_name name = abstract_name();
	uint32_t bytes = htonl(number & CHANNEL_NAME_BITS);

	append_hex(&name, &bytes, sizeof bytes);
	return name;
}

/* Only abstract names are unique, and only within the namespace that a channel between two of them lies in. */
bool local_channel_name(int fd, bool knocked, uint32_t *name)
{
	struct local_name ends[2] = { { .length = sizeof ends->address - 1 }, { .length = sizeof ends->address - 1 } };
	const struct local_name *knocker = &ends[!knocked], *listener = &ends[knocked];

	if (sys(getsockname, fd, &ends[0].address, &ends[0].length) ||
	    sys(getpeername, fd, &ends[1].address, &ends[1].length) || listener->address.sun_path[0])
		return false;
	*name = strtoul((const char *)&knocker->address + abstract_name().length, NULL, 16);

	struct local_name expected = knocker_name(*name);

	return knocker->length == expected.length && !memcmp(&knocker->address, &expected.address, expected.length);
}

static int with_credentials(int fd, struct ucred *who)
{
	return fd < 0 ? fd
		      : hidden_unless_failed(
				fd, sys(getsockopt, fd, SOL_SOCKET, SO_PEERCRED, who, &(socklen_t){ sizeof *who }));
}

int local_listen(const struct tuple *tuple, bool connector)
{
	struct local_name name = stream_name(tuple, connector);
	int fd = HIDDEN(sys(socket, AF_UNIX, CHANNEL_TYPE, 0));

	return hidden_unless_failed(fd, sys(bind, fd, &name.address, name.length) ?: sys(listen, fd, BACKLOG));
}

int local_knock(const struct tuple *tuple, bool connector, struct ucred *who)
{
	struct local_name name = stream_name(tuple, connector), own = knocker_name(random_number());
	int fd = HIDDEN(sys(socket, AF_UNIX, CHANNEL_TYPE, 0));

	sys(bind, fd, &own.address, own.length);
	return with_credentials(hidden_unless_failed(fd, sys(connect, fd, &name.address, name.length)), who);
}

int local_accept(int listener, struct ucred *who)
{
	return with_credentials(foreign_accept(listener, local_turn_away), who);
}

void local_turn_away(int *fd)
{
	struct message message = { .version = MESSAGE_VERSION, .type = MESSAGE_UNPROVEN, .bytes = { 0 } };

	sys(sendto, *fd, &message, sizeof message, MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);
	foreign_hang_up(fd);
}

void local_drop_listener(int *listener, struct source *source)
{
	int fd = -EMFILE;

	if (*listener < 0)
		return;
	sys(shutdown, *listener, SHUT_RD);
	for (int i = 0; i < 2 * BACKLOG && fd != -EAGAIN && fd != -EINVAL; i++) {
		fd = foreign_accept(*listener, local_turn_away);
		if (fd >= 0)
			local_turn_away(&fd);
	}
	loop_unwatch(*listener);
	loop_silence(source);
	if (fd == -EAGAIN || fd == -EINVAL)
		hidden_close(listener);
	else
		foreign_close(listener);
}
