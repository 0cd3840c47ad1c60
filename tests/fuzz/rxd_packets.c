/*
 * rxd's packets, through its sessions and reliability core to an endpoint. The first byte chooses MSG or RDM. Then come
 * steps of a kind byte and an argument byte; for the kinds that deliver, a packet of that many bytes follows.
 */
#include "rxd/session.h"
#include "tests/fuzz/provider_host.h"

enum step { DELIVER, DELIVER_UNSIGNED, BOUNCE, ACT, WAIT, STEPS };

static struct rxd_port *port;
static uint64_t now, tick;

/* Time moves only when the input says so, and races while the fabric closes. */
uint64_t loop_now(void)
{
	return now += tick;
}

#pragma GCC diagnostic ignored "-Wunused-parameter"

static int open_route(struct rxd_port *unused, struct rxd_route *route, union inet_address *local)
{
	route->packet_size = 300;
	return 0;
}

static void close_route(struct rxd_port *unused, struct rxd_route *route)
{
}

static void check_packets(struct rxd_port *unused, struct rxd_route *route, const struct iovec *packets, unsigned count)
{
	struct packet packet;

	for (unsigned i = 0; i < count; i++)
		fuzz_check(packets[i].iov_len <= route->packet_size &&
			   packet_decode(&packet, packets[i].iov_base, packets[i].iov_len));
}

static void close_port(struct rxd_port *closed)
{
	free(closed);
	port = NULL;
}

/* These take the place of the real ports. */
int udp_port_open(struct rxd_network *network, const union inet_address *local, struct rxd_port **result)
{
	static const struct port_ops ops = { open_route, close_route, check_packets, close_port };

	*result = port = malloc(sizeof(*port));
	fuzz_check(port);
	*port = (struct rxd_port){ .ops = &ops, .network = network, .local = *local, .capacity = 5000 };
	return 0;
}

int carrier_port_open(struct rxd_network *network, const union inet_address *local, struct rxd_port **result)
{
	return -FI_ENOSYS;
}

static int open_network(struct transport_network *base)
{
	struct rxd_network *network = rxd_network_of(base);

	network->settings = (struct rxd_settings){ .window = 40, .retries = 5, .peer_limit = 3, .packet_size = 300 };
	session_init_all(network);
	return 0;
}

static void expire_timers(struct loop *loop, uint8_t doublings)
{
	now += 1ULL << doublings % 38;
	loop->clock.ready(&loop->clock, 0);
}

static void deliver(enum step step, uint8_t length, struct fuzz_input *input)
{
	uint8_t *bytes = malloc(length + !length);

	fuzz_check(bytes);
	fuzz_take(input, bytes, length);
	if (step == BOUNCE)
		session_bounced(port, bytes, length);
	else
		session_receive(port, step == DELIVER ? &host_peer : NULL, bytes, length, now);
	free(bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct fi_provider provider = { .name = "fuzz" };
	static const struct provider_transport transport = { .provider = &provider,
							     .network_size = sizeof(struct rxd_network),
							     .open = open_network,
							     .close = session_close_all,
							     .bind = port_bind,
							     .connect = session_connect };
	struct fuzz_input input = { data, size };
	struct host host;

	now = 1ULL << 60; /* so far ahead that the real timer never fires */
	tick = 0;
	host_open(&host, &transport, fuzz_byte(&input) % 2 ? FI_EP_RDM : FI_EP_MSG);
	while (input.size) {
		struct loop *loop = port->network->network.loop;
		enum step step = fuzz_byte(&input) % STEPS;
		uint8_t argument = fuzz_byte(&input);

		if (step == ACT) {
			host_act(&host, argument);
			continue;
		}
		loop_lock(loop);
		if (step == WAIT)
			expire_timers(loop, argument);
		else
			deliver(step, argument, &input);
		loop_unlock(loop);
	}
	tick = 10 * SECOND;
	host_close(&host);
	tick = 0;
	fuzz_check(!port);
	return 0;
}
