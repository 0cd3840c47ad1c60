#include "rstream/peer/remote/route.h"

#include <linux/fib_rules.h>
#include <linux/rtnetlink.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "rstream/base/anchor.h"
#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/settings.h"
#include "rstream/base/sys.h"
#include "rstream/peer/remote/socket.h"

/* A tunnel's default route has no gateway either, and neither have the halves that a VPN splits it into. */
enum { SHORTEST_PREFIX = 8 };
enum { MOST_ROUTERS = 3, MOST_EDGES = 64, DUMP_SIZE = 4096, SOME_CLIENT_PORT = 49152 };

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

static int open_netlink(void)
{
	return HIDDEN(sys(socket, AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_ROUTE));
}

/* The kernel answers before the write returns. */
static long exchange(int netlink, struct route_message *message)
{
	long length = sys(write, netlink, message, message->header.nlmsg_len);

	return length > 0 ? sys(read, netlink, message, sizeof *message) : length;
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
	int fd = open_netlink();

	if (fd < 0)
		return sys_lacks_descriptors(fd) ? REASON_DESCRIPTORS : REASON_NO_NETLINK;
	write_question(&message, anchor);

	long length = exchange(fd, &message);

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
static int hops_of_syn(int fd, const struct tuple *anchor)
{
	return IN6_IS_ADDR_V4MAPPED(&anchor->peer) ? anchor_option(fd, IPPROTO_IP, IP_MULTICAST_TTL, 0)
						   : anchor_option(fd, IPPROTO_IPV6, IPV6_MULTICAST_HOPS, 0);
}

/* And likewise its interface, which IPv4 shows only as packet information. */
static int interface_of_syn(int fd, const struct tuple *anchor)
{
	if (!IN6_IS_ADDR_V4MAPPED(&anchor->peer))
		return anchor_option(fd, IPPROTO_IPV6, IPV6_MULTICAST_IF, 0);

	struct {
		struct cmsghdr header;
		struct in_pktinfo packet;
		char others[64];
	} control = { 0 };
	int was = anchor_option(fd, IPPROTO_IP, IP_PKTINFO, 0);

	sys(setsockopt, fd, IPPROTO_IP, IP_PKTINFO, &(int){ 1 }, sizeof(int));
	sys(getsockopt, fd, IPPROTO_IP, IP_PKTOPTIONS, &control, &(socklen_t){ sizeof control });
	sys(setsockopt, fd, IPPROTO_IP, IP_PKTINFO, &was, sizeof was);
	return control.packet.ipi_ifindex;
}

struct route_signs route_signs_of(int fd, const struct tuple *anchor, bool connector)
{
	if (connector)
		return (struct route_signs){ .mtu = anchor_info(fd).path_mtu };
	return (struct route_signs){ anchor_info(fd).path_mtu, interface_of_syn(fd, anchor), hops_of_syn(fd, anchor) };
}

bool route_is_translated(int fd, const struct tuple *anchor)
{
	int hops = hops_of_syn(fd, anchor);
	bool passed_router = is_just_below(hops, 64) || is_just_below(hops, 128) || is_just_below(hops, 255);

	return passed_router && route_check_direct(anchor) == REASON_NONE;
}

/* All that a routing rule can select by. The tuple's scope is the bound device. */
struct route_flow {
	struct tuple tuple;
	uint32_t mark, uid, tos, protocol, mtu;
};

static struct route_flow flow_of(int fd, const struct tuple *anchor)
{
	struct route_flow flow = { *anchor, anchor_option(fd, SOL_SOCKET, SO_MARK, 0), .protocol = IPPROTO_TCP,
				   .mtu = anchor_info(fd).path_mtu };
	struct stat file = { .st_uid = -1 };

	flow.tuple.scope = anchor_option(fd, SOL_SOCKET, SO_BINDTOIFINDEX, 0) ?: (int)anchor->scope;
	flow.tos = anchor_traffic_class(fd, anchor);
	sys(fstat, fd, &file);
	flow.uid = file.st_uid;
	return flow;
}

/* The kernel answers with the routing table's entry, so equal answers are one route, even with several next hops. */
static bool look_up(int netlink, const struct route_flow *flow, struct route_message *answer)
{
	uint16_t from = htons(flow->tuple.local_port), to = htons(flow->tuple.peer_port);

	write_question(answer, &flow->tuple);
	answer->route.rtm_tos = flow->tos;
	add_attribute(answer, RTA_MARK, &flow->mark, sizeof flow->mark);
	add_attribute(answer, RTA_UID, &flow->uid, sizeof flow->uid);
	add_attribute(answer, RTA_IP_PROTO, &(uint8_t){ flow->protocol }, 1);
	add_attribute(answer, RTA_SPORT, &from, sizeof from);
	add_attribute(answer, RTA_DPORT, &to, sizeof to);

	long length = exchange(netlink, answer);

	return length >= (long)NLMSG_LENGTH(sizeof answer->route) && answer->header.nlmsg_type == RTM_NEWROUTE &&
	       answer->header.nlmsg_len == length;
}

static bool goes_by(int netlink, const struct route_flow *flow, const struct route_message *route)
{
	struct route_message answer;

	return look_up(netlink, flow, &answer) && answer.header.nlmsg_len == route->header.nlmsg_len &&
	       !memcmp(&answer.route, &route->route, route->header.nlmsg_len - NLMSG_HDRLEN);
}

/* The side ports at which some rule's range begins or ends. Between two of them, all ports are routed alike. */
struct port_edges {
	bool any_rule;
	unsigned count;
	uint16_t ports[MOST_EDGES];
};

static bool add_edge(struct port_edges *edges, unsigned port)
{
	if (port <= settings.side_port_first || port > settings.side_port_last)
		return true;
	if (edges->count == MOST_EDGES)
		return false;
	edges->ports[edges->count++] = port;
	return true;
}

static bool read_rule(struct nlmsghdr *rule, struct port_edges *edges)
{
	long length = (long)rule->nlmsg_len - (long)NLMSG_SPACE(sizeof(struct fib_rule_hdr));
	struct rtattr *each = (struct rtattr *)((char *)rule + NLMSG_SPACE(sizeof(struct fib_rule_hdr)));

	for (; RTA_OK(each, length); each = RTA_NEXT(each, length)) {
		const struct fib_rule_port_range *range = RTA_DATA(each);

		if (each->rta_type != FRA_SPORT_RANGE && each->rta_type != FRA_DPORT_RANGE)
			continue;
		edges->any_rule = true;
		if (!add_edge(edges, range->start) || !add_edge(edges, range->end + 1U))
			return false;
	}
	return true;
}

static bool read_rules(int netlink, const struct tuple *anchor, struct port_edges *edges)
{
	struct {
		struct nlmsghdr header;
		struct fib_rule_hdr rule;
	} question = {
		{ .nlmsg_len = sizeof question, .nlmsg_type = RTM_GETRULE, .nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP },
		{ .family = IN6_IS_ADDR_V4MAPPED(&anchor->peer) ? AF_INET : AF_INET6 }
	};
	struct nlmsghdr answers[DUMP_SIZE / sizeof(struct nlmsghdr)];
	long length = sys(write, netlink, &question, sizeof question);

	while (length >= 0 && (length = sys(recvfrom, netlink, answers, sizeof answers, MSG_TRUNC, NULL, NULL)) > 0 &&
	       length <= (long)sizeof answers) {
		for (struct nlmsghdr *each = answers; NLMSG_OK(each, length); each = NLMSG_NEXT(each, length)) {
			/* A kernel without policy routing answers with an error. */
			if (each->nlmsg_type != RTM_NEWRULE)
				return true;
			if (!read_rule(each, edges))
				return false;
		}
	}
	return false;
}

static bool has_one_route(int netlink, const struct route_flow *own, struct route_flow side, bool connector,
			  bool *by_port)
{
	struct port_edges edges = { .count = 1, .ports = { settings.side_port_first } };
	struct route_message route;
	bool same = read_rules(netlink, &own->tuple, &edges) && look_up(netlink, own, &route);

	for (unsigned i = 0; same && i < 2 * edges.count; i++) {
		*(connector ? &side.tuple.peer_port : &side.tuple.local_port) = edges.ports[i / 2];
		side.protocol = i % 2 ? IPPROTO_UDP : IPPROTO_TCP;
		same = goes_by(netlink, &side, &route);
	}
	*by_port = edges.any_rule;
	return same;
}

/* Without netlink no rule can be read, so the socket must have nothing but its ports for one to select by. */
static enum reason compare_flows(const struct route_flow *own, const struct route_flow *side, bool connector,
				 bool *by_port)
{
	long mtu = side_mtu(&side->tuple, connector ? settings.side_port_first : side->tuple.peer_port);

	if (mtu != own->mtu)
		return sys_lacks_descriptors(mtu) ? REASON_DESCRIPTORS : REASON_ROUTE;

	int netlink = open_netlink();

	if (sys_lacks_descriptors(netlink))
		return REASON_DESCRIPTORS;

	bool same = netlink >= 0
			    ? has_one_route(netlink, own, *side, connector, by_port)
			    : !own->mark && !own->tos && own->uid == side->uid && own->tuple.scope == side->tuple.scope;

	hidden_close(&netlink);
	return same ? REASON_NONE : REASON_ROUTE;
}

enum reason route_check_side(int fd, const struct tuple *anchor, bool connector, uint16_t client_port)
{
	static THREAD_LOCAL struct route_flow proven;
	static THREAD_LOCAL uint64_t valid_until;
	struct route_flow own = flow_of(fd, anchor), portless = own;
	uint64_t now = clock_now();

	portless.tuple.local_port = portless.tuple.peer_port = 0;
	if (now < valid_until && !memcmp(&portless, &proven, sizeof proven))
		return REASON_NONE;

	struct route_flow side = { .tuple = *anchor, .uid = sys(geteuid) };
	bool by_port = false;

	*(connector ? &side.tuple.local_port : &side.tuple.peer_port) = client_port ?: SOME_CLIENT_PORT;

	enum reason reason = compare_flows(&own, &side, connector, &by_port);

	proven = portless;
	valid_until = reason || by_port ? 0 : now + REMEMBERED_FOR;
	return reason;
}
