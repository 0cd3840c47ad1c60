#include "tests/random/mass/network.h"

#include <linux/if_ether.h>
#include <netinet/ip.h>

#define SIDE(protocol) "iifname wire meta l4proto " protocol " th sport != 5000-5999 th dport != 5000-5999"

_Static_assert(FIRST_SERVICE_PORT == 5000 && SERVICE_PORTS == 1000, "the rules name these ports");

static bool has_rules[2];
static int capture = -1, delivery = -1;

void network_make(void)
{
	hosts_make();
	/* With one segment at a time, a rule or the relay sees the packets that a real wire would carry. */
	for (enum host host = SERVER; host <= CLIENT; host++)
		run_on(host, "ip link set wire gso_max_segs 1 && nft 'add table ip test; "
			     "add chain ip test faults { type filter hook input priority 0; }'");
}

static void add_rule(enum host host, const char *rule)
{
	run_on(host, "nft 'add rule ip test faults %s'", rule);
	has_rules[host] = true;
}

/* Counted, since chance would now and then lose one segment so often that TCP itself gives up. */
void network_lose(enum host host, unsigned one_in)
{
	char rule[64];

	snprintf(rule, sizeof(rule), "iifname wire numgen inc mod %u 0 drop", one_in);
	add_rule(host, rule);
}

void network_drop_side(enum host host)
{
	add_rule(host, SIDE("{ tcp, udp }") " drop");
}

void network_reset_side(enum host host)
{
	add_rule(host, SIDE("tcp") " tcp flags & rst == 0 reject with tcp reset");
	add_rule(host, SIDE("udp") " reject");
}

void network_mend(void)
{
	for (enum host host = SERVER; host <= CLIENT; host++) {
		if (has_rules[host])
			run_on(host, "nft flush chain ip test faults");
		has_rules[host] = false;
	}
}

/* A packet socket sees a packet before the firewall drops it. The copy then comes in by loopback. */
void network_intercept(enum host host)
{
	network_drop_side(host);
	capture = MUST(socket(AF_PACKET, SOCK_DGRAM | SOCK_CLOEXEC, htons(ETH_P_IP)));
	delivery = MUST(socket(AF_INET, SOCK_RAW | SOCK_CLOEXEC, IPPROTO_RAW));
}

static bool is_service(const uint8_t *port)
{
	return (unsigned)(port[0] << 8 | port[1]) - FIRST_SERVICE_PORT < SERVICE_PORTS;
}

static uint32_t sum_of(const uint8_t *bytes, size_t length)
{
	uint32_t sum = 0;

	for (size_t i = 0; i < length; i++)
		sum += i % 2 ? bytes[i] : bytes[i] << 8;
	return sum;
}

static void set_checksum(const struct iphdr *ip, uint8_t *segment, size_t length)
{
	uint8_t *field = segment + (ip->protocol == IPPROTO_TCP ? 16 : 6);

	field[0] = field[1] = 0;

	uint32_t sum = sum_of((const uint8_t *)ip + offsetof(struct iphdr, saddr), 8) + ip->protocol + length +
		       sum_of(segment, length);

	while (sum >> 16)
		sum = (sum & 0xffff) + (sum >> 16);
	field[0] = ~sum >> 8;
	field[1] = ~sum;
}

static bool relay_one(uint64_t *dice)
{
	enum { TTL_OF_COPY = 7 };
	static union {
		struct iphdr ip;
		uint8_t bytes[IP_MAXPACKET];
	} packet;
	size_t size = MUST(recv(capture, &packet, sizeof(packet), 0));
	struct iphdr *ip = &packet.ip;
	uint8_t *segment = packet.bytes + (size_t)4 * ip->ihl;
	size_t length = packet.bytes + size - segment, header = ip->protocol == IPPROTO_TCP ? segment[12] / 16 * 4 : 8;

	if ((ip->protocol != IPPROTO_TCP && ip->protocol != IPPROTO_UDP) || ip->ttl == TTL_OF_COPY ||
	    is_service(segment) || is_service(segment + 2))
		return false;

	bool damaged = length > header && random_below(dice, 4) == 0;

	if (damaged)
		segment[header + random_below(dice, length - header)] ^= 1 << random_below(dice, 8);
	ip->ttl = TTL_OF_COPY;
	set_checksum(ip, segment, length);

	struct sockaddr_in to = { .sin_family = AF_INET, .sin_addr = { ip->daddr } };

	return sendto(delivery, &packet, size, 0, (struct sockaddr *)&to, sizeof(to)) > 0 && damaged;
}

unsigned network_relay(uint64_t *dice, uint64_t time)
{
	unsigned damaged = 0;

	for (uint64_t deadline = clock_now() + time; clock_left(deadline);)
		if (poll(&(struct pollfd){ capture, POLLIN, 0 }, 1, 10) > 0)
			damaged += relay_one(dice);
	network_mend();
	close(capture);
	close(delivery);
	return damaged;
}
