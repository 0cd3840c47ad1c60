#include "rstream/peer/remote/route.h"

#include <errno.h>
#include <linux/rtnetlink.h>
#include <string.h>
#include <sys/socket.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/sys.h"

/* A tunnel's default route has no gateway either, and neither have the halves that a VPN splits it into. */
enum { SHORTEST_PREFIX = 8 };
enum { MOST_ROUTERS = 3 };

static const uint64_t REMEMBERED_FOR = 100 * MILLISECOND;

struct route_message {
	struct nlmsghdr header;
	struct rtmsg route;
	char attributes[1024];
};

static void add_attribute(struct route_message *message, int type, const void *value, size_t size)
{
	struct rtattr attribute = { .rta_len = RTA_LENGTH(size), .rta_type = type };

	memcpy(mempcpy((char *)message + message->header.nlmsg_len, &attribute, sizeof attribute), value, size);
	message->header.nlmsg_len += RTA_SPACE(size);
}

static void write_question(struct route_message *message, const struct tuple *anchor)
{
	size_t size = IN6_IS_ADDR_V4MAPPED(&anchor->peer) ? 4 : 16;

	*message = (struct route_message){
		.header = { .nlmsg_len = NLMSG_LENGTH(sizeof message->route),
			    .nlmsg_type = RTM_GETROUTE,
			    .nlmsg_flags = NLM_F_REQUEST },
		.route = { .rtm_family = size == 4 ? AF_INET : AF_INET6,
			   .rtm_dst_len = 8 * size,
			   .rtm_src_len = 8 * size,
			   .rtm_flags = RTM_F_FIB_MATCH },
	};
	add_attribute(message, RTA_DST, anchor->peer.s6_addr + 16 - size, size);
	add_attribute(message, RTA_SRC, anchor->local.s6_addr + 16 - size, size);
	if (anchor->scope)
		add_attribute(message, RTA_OIF, &anchor->scope, sizeof anchor->scope);
}

static bool is_direct(struct route_message *answer, long length)
{
	const struct rtmsg *route = &answer->route;

	length -= NLMSG_LENGTH(sizeof *route);
	if (length < 0 || answer->header.nlmsg_type != RTM_NEWROUTE)
		return false;
	for (struct rtattr *each = (struct rtattr *)answer->attributes; RTA_OK(each, length);
	     each = RTA_NEXT(each, length))
		if (each->rta_type == RTA_GATEWAY || each->rta_type == RTA_VIA || each->rta_type == RTA_MULTIPATH)
			return false;
	return route->rtm_type == RTN_LOCAL ||
	       (route->rtm_type == RTN_UNICAST && route->rtm_dst_len >= SHORTEST_PREFIX);
}

static enum reason ask_kernel(const struct tuple *anchor)
{
	struct route_message message;
	int fd = HIDDEN(sys(socket, AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_ROUTE));

	if (fd < 0)
		return fd == -EMFILE || fd == -ENFILE ? REASON_DESCRIPTORS : REASON_NO_NETLINK;
	write_question(&message, anchor);

	/* The kernel answers before the write returns. */
	long length = sys(write, fd, &message, message.header.nlmsg_len);

	if (length > 0)
		length = sys(read, fd, &message, sizeof message);
	hidden_close(&fd);
	return is_direct(&message, length) ? REASON_NONE : REASON_NETWORK;
}

/* A service's connections mostly go the same way as the one before. */
enum reason route_check_direct(const struct tuple *anchor)
{
	static THREAD_LOCAL struct tuple direct;
	static THREAD_LOCAL uint64_t valid_until;
	uint64_t now = clock_now();

	if (now < valid_until && IN6_ARE_ADDR_EQUAL(&anchor->peer, &direct.peer) &&
	    IN6_ARE_ADDR_EQUAL(&anchor->local, &direct.local) && anchor->scope == direct.scope)
		return REASON_NONE;

	enum reason reason = ask_kernel(anchor);

	direct = *anchor;
	valid_until = reason ? 0 : now + REMEMBERED_FOR;
	return reason;
}

static bool is_just_below(int hops, int usual_limit)
{
	return hops < usual_limit && hops >= usual_limit - MOST_ROUTERS;
}

/* An accepted socket keeps its SYN's hop limit where a multicast socket would keep its own. */
bool route_is_translated(int fd, const struct tuple *anchor)
{
	bool narrow = IN6_IS_ADDR_V4MAPPED(&anchor->peer);
	int hops = 0;

	sys(getsockopt, fd, narrow ? IPPROTO_IP : IPPROTO_IPV6, narrow ? IP_MULTICAST_TTL : IPV6_MULTICAST_HOPS, &hops,
	    &(socklen_t){ sizeof hops });

	bool passed_router = is_just_below(hops, 64) || is_just_below(hops, 128) || is_just_below(hops, 255);

	return passed_router && route_check_direct(anchor) == REASON_NONE;
}
