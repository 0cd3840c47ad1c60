/* A port on another provider's FI_EP_DGRAM endpoint. */
#include "rxd/session.h"
#include "util/wire/place.h"

#include <errno.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>

#define CARRIER_API FI_VERSION(1, 17)

enum {
	SLOT_LIMIT = 256, /* in each direction */
	COMPLETION_BATCH = 32,
	READ_ROUNDS = 4,
	CAPACITY_LIMIT = 128 << 10, /* a carrier on a socket may have only the kernel's default buffer */
	CARRIER_OVERHEAD = 32, /* allowed for the carrier's own header when its packets travel in UDP */
};

/* A registered buffer, with the carrier's prefix in front of the packet. */
struct carrier_buffer {
	struct fi_context2 context;
	struct list link;
	uint8_t *bytes;
};

struct carrier_port {
	struct rxd_port port;
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *vector;
	struct fid_cq *sends, *receives;
	struct fid_mr *region;
	struct fid_ep *endpoint;
	struct fd_watch watch;
	struct loop_timer again; /* for work that the carrier's descriptor will not announce */
	size_t prefix, send_prefix, packet_size;
	uint8_t *memory;
	struct carrier_buffer slots[2 * SLOT_LIMIT];
	struct list free_slots, unposted;
};

static struct carrier_port *from_port(struct rxd_port *port)
{
	return owner_of(port, struct carrier_port, port);
}

static bool is_ip(uint32_t format)
{
	return format == FI_SOCKADDR || format == FI_SOCKADDR_IN || format == FI_SOCKADDR_IN6;
}

static bool from_carrier(union inet_address *address, uint32_t format, const void *name, size_t length)
{
	return is_ip(format) ? address_import(address, name, length) : address_wrap(address, name, length);
}

static bool to_carrier(const void *bytes, size_t length, void **name, size_t *name_length, uint32_t *format)
{
	union inet_address address;
	bool foreign;

	if (!bytes)
		return true;
	if (!address_import(&address, bytes, length))
		return false;
	foreign = address.any.sa_family == AF_FOREIGN;
	*name_length = foreign ? address.foreign.length : address_length(&address);
	if (!*name_length)
		return true;
	*name = malloc(*name_length);
	if (!*name)
		return false;
	memcpy(*name, foreign ? (void *)address.foreign.bytes : &address, *name_length);
	if (!foreign)
		*format = address.any.sa_family == AF_INET ? FI_SOCKADDR_IN : FI_SOCKADDR_IN6;
	return true;
}

/* Of the query's hints, only the addresses count. */
static int ask_carrier(const char *carrier, const struct query *query, struct fi_info **infos)
{
	const struct fi_info *wanted = query->hints;
	struct fi_info *hints = fi_allocinfo();
	int error = -FI_ENODATA;

	if (!hints)
		return -FI_ENOMEM;
	hints->caps = FI_MSG;
	hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_MSG_PREFIX;
	hints->addr_format = wanted ? wanted->addr_format : FI_FORMAT_UNSPEC;
	hints->ep_attr->type = FI_EP_DGRAM;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->prov_name = strdup(carrier);
	if (hints->fabric_attr->prov_name &&
	    (!wanted || (to_carrier(wanted->src_addr, wanted->src_addrlen, &hints->src_addr, &hints->src_addrlen,
				    &hints->addr_format) &&
			 to_carrier(wanted->dest_addr, wanted->dest_addrlen, &hints->dest_addr, &hints->dest_addrlen,
				    &hints->addr_format))))
		error = fi_getinfo(CARRIER_API, query->node, query->service,
				   query->flags & (FI_SOURCE | FI_NUMERICHOST), hints, infos);
	fi_freeinfo(hints);
	if (error)
		FI_INFO(&rxd_provider, FI_LOG_CORE, "the carrier \"%s\" offers no datagram endpoint here\n", carrier);
	return error;
}

int carrier_find_places(const char *carrier, const struct query *query, struct places *places)
{
	struct fi_info *infos;
	int error = ask_carrier(carrier, query, &infos);

	if (error)
		return error;
	places->count = 0;
	for (const struct fi_info *info = infos; info && places->count < PLACE_LIMIT; info = info->next) {
		struct local_place *place = &places->list[places->count];

		from_carrier(&place->destination, info->addr_format, info->dest_addr, info->dest_addrlen);
		snprintf(place->fabric, sizeof(place->fabric), "%s", info->fabric_attr->name);
		snprintf(place->domain, sizeof(place->domain), "%s", info->domain_attr->name);
		places->count += from_carrier(&place->source, info->addr_format, info->src_addr, info->src_addrlen);
	}
	fi_freeinfo(infos);
	return 0;
}

static void *descriptor_of(const struct carrier_port *carrier)
{
	return carrier->region ? fi_mr_desc(carrier->region) : NULL;
}

static void post_receives(struct carrier_port *carrier)
{
	list_for_each(node, &carrier->unposted) {
		struct carrier_buffer *slot = owner_of(node, struct carrier_buffer, link);

		if (fi_recv(carrier->endpoint, slot->bytes, carrier->prefix + carrier->packet_size,
			    descriptor_of(carrier), FI_ADDR_UNSPEC, &slot->context))
			return;
		list_remove(node);
	}
}

/* A failure comes back as a completion without length. */
static ssize_t read_queue(struct fid_cq *queue, struct fi_cq_msg_entry entries[COMPLETION_BATCH])
{
	struct fi_cq_err_entry errors[2] = { 0 }; /* the second is room for a libfabric whose entry is larger */
	ssize_t count = fi_cq_read(queue, entries, COMPLETION_BATCH);

	if (count != -FI_EAVAIL || fi_cq_readerr(queue, errors, 0) != 1 || !errors->op_context)
		return larger(count, 0);
	*entries = (struct fi_cq_msg_entry){ .op_context = errors->op_context };
	return 1;
}

/* Returns whether there was anything. */
static bool receive_batch(struct carrier_port *carrier)
{
	struct fi_cq_msg_entry entries[COMPLETION_BATCH];
	ssize_t count = read_queue(carrier->receives, entries);
	uint64_t now = loop_now();

	for (ssize_t i = 0; i < count; i++) {
		struct carrier_buffer *slot = entries[i].op_context;
		size_t length = entries[i].len - carrier->prefix;

		if (length <= carrier->packet_size)
			session_receive(&carrier->port, NULL, slot->bytes + carrier->prefix, length, now);
		list_append(&carrier->unposted, &slot->link);
	}
	post_receives(carrier);
	return count;
}

/* The carrier's descriptor is left armed, since any caller may sleep next. */
static void ready(struct fd_watch *watch, uint32_t events)
{
	struct carrier_port *carrier = owner_of(watch, struct carrier_port, watch);
	struct fid *queue = &carrier->receives->fid;
	bool armed = false;

	(void)events;
	for (int i = 0; i < READ_ROUNDS && !armed; i++)
		armed = !receive_batch(carrier) && !fi_trywait(carrier->fabric, &queue, 1);
	if (!armed || !list_empty(&carrier->unposted))
		timer_start(carrier->port.network->network.loop, &carrier->again,
			    loop_now() + (armed ? MILLISECOND : 1));
}

static void look_again(struct loop_timer *timer)
{
	ready(&owner_of(timer, struct carrier_port, again)->watch, EPOLLIN);
}

static void reap_sends(struct carrier_port *carrier)
{
	struct fi_cq_msg_entry entries[COMPLETION_BATCH];
	ssize_t count;

	while ((count = read_queue(carrier->sends, entries)))
		for (ssize_t i = 0; i < count; i++)
			list_append(&carrier->free_slots, &((struct carrier_buffer *)entries[i].op_context)->link);
}

static bool send_one(struct carrier_port *carrier, const struct rxd_route *route, const struct iovec *packet)
{
	struct carrier_buffer *slot = owner_of(carrier->free_slots.next, struct carrier_buffer, link);

	if (list_empty(&carrier->free_slots) || packet->iov_len > carrier->packet_size)
		return false;
	payload_copy(slot->bytes + carrier->send_prefix, packet->iov_base, packet->iov_len);
	if (fi_send(carrier->endpoint, slot->bytes, carrier->send_prefix + packet->iov_len, descriptor_of(carrier),
		    route->handle, &slot->context))
		return false;
	list_remove(&slot->link);
	return true;
}

static void send_packets(struct rxd_port *port, struct rxd_route *route, const struct iovec *packets, unsigned count)
{
	struct carrier_port *carrier = from_port(port);

	for (unsigned i = 0; i < count; i++) {
		if (send_one(carrier, route, &packets[i]))
			continue;
		reap_sends(carrier);
		if (!send_one(carrier, route, &packets[i]))
			return;
	}
}

static int open_route(struct rxd_port *port, struct rxd_route *route, union inet_address *local)
{
	struct carrier_port *carrier = from_port(port);
	const union inet_address *peer = &route->peer;
	bool foreign = peer->any.sa_family == AF_FOREIGN;

	if (peer->any.sa_family != port->local.any.sa_family ||
	    (foreign && peer->foreign.length != port->local.foreign.length))
		return -EAFNOSUPPORT;
	route->packet_size = carrier->packet_size;
	if (!foreign && local) {
		size_t path = port_path_size(peer, local) - CARRIER_OVERHEAD;

		route->packet_size = smaller(route->packet_size, larger(path, PACKET_SIZE_MINIMUM));
	}
	if (fi_av_insert(carrier->vector, foreign ? (const void *)peer->foreign.bytes : peer, 1, &route->handle, 0,
			 NULL) != 1)
		return -EADDRNOTAVAIL;
	return 0;
}

static void close_route(struct rxd_port *port, struct rxd_route *route)
{
	reap_sends(from_port(port));
	fi_av_remove(from_port(port)->vector, &route->handle, 1, 0);
}

static void close_port(struct rxd_port *port)
{
	struct carrier_port *carrier = from_port(port);
	/* Each of these starts with its fid. */
	void *objects[] = { carrier->endpoint, carrier->region, carrier->sends, carrier->receives,
			    carrier->vector,   carrier->domain, carrier->fabric };

	loop_watch(port->network->network.loop, &carrier->watch, 0);
	timer_stop(port->network->network.loop, &carrier->again);
	for (size_t i = 0; i < sizeof(objects) / sizeof(*objects); i++)
		if (objects[i])
			fi_close(objects[i]);
	fi_freeinfo(carrier->info);
	heap_give(&port->network->heap, carrier->memory);
	free(carrier);
}

static const struct port_ops port_ops = { open_route, close_route, send_packets, close_port };

static int open_endpoint(struct carrier_port *carrier)
{
	struct fi_cq_attr sends = { .size = SLOT_LIMIT, .format = FI_CQ_FORMAT_MSG };
	struct fi_cq_attr receives = { .size = SLOT_LIMIT, .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_FD };
	struct fi_av_attr vector = { .type = carrier->info->domain_attr->av_type };
	int error = fi_fabric(carrier->info->fabric_attr, &carrier->fabric, NULL);

	error = error ? error : fi_domain(carrier->fabric, carrier->info, &carrier->domain, NULL);
	error = error ? error : fi_av_open(carrier->domain, &vector, &carrier->vector, NULL);
	error = error ? error : fi_cq_open(carrier->domain, &sends, &carrier->sends, NULL);
	error = error ? error : fi_cq_open(carrier->domain, &receives, &carrier->receives, NULL);
	error = error ? error : fi_endpoint(carrier->domain, carrier->info, &carrier->endpoint, NULL);
	error = error ? error : fi_ep_bind(carrier->endpoint, &carrier->vector->fid, 0);
	error = error ? error : fi_ep_bind(carrier->endpoint, &carrier->sends->fid, FI_TRANSMIT);
	error = error ? error : fi_ep_bind(carrier->endpoint, &carrier->receives->fid, FI_RECV);
	error = error ? error : fi_enable(carrier->endpoint);
	return error ? error : fi_control(&carrier->receives->fid, FI_GETWAIT, &carrier->watch.fd);
}

static int learn_name(struct carrier_port *carrier)
{
	union inet_address name;
	size_t length = sizeof(name);
	int error = fi_getname(&carrier->endpoint->fid, &name, &length);

	if (error)
		return error;
	return from_carrier(&carrier->port.local, carrier->info->addr_format, &name, length) ? 0 : -FI_EINVAL;
}

/* If either direction names the prefix, only those that do have it: verbs has one for receiving alone. */
static size_t prefix_for(const struct fi_info *info, uint64_t mode)
{
	if (!((info->tx_attr->mode | info->rx_attr->mode) & FI_MSG_PREFIX))
		mode = info->mode;
	return mode & FI_MSG_PREFIX ? info->ep_attr->msg_prefix_size : 0;
}

static int make_slots(struct carrier_port *carrier)
{
	const struct fi_info *info = carrier->info;
	size_t receives = smaller(info->rx_attr->size, SLOT_LIMIT), sends = smaller(info->tx_attr->size, SLOT_LIMIT);
	size_t size;

	carrier->prefix = prefix_for(info, info->rx_attr->mode);
	carrier->send_prefix = prefix_for(info, info->tx_attr->mode);
	carrier->packet_size = smaller(info->ep_attr->max_msg_size, PACKET_SIZE_LIMIT);
	if (carrier->packet_size < PACKET_SIZE_MINIMUM || !receives || !sends)
		return -FI_EMSGSIZE;
	size = (info->ep_attr->msg_prefix_size + carrier->packet_size + 63) & ~(size_t)63;
	carrier->memory = heap_take(&carrier->port.network->heap, (receives + sends) * size);
	if (!carrier->memory)
		return -FI_ENOMEM;
	for (size_t i = 0; i < receives + sends; i++) {
		carrier->slots[i].bytes = carrier->memory + i * size;
		list_append(i < receives ? &carrier->unposted : &carrier->free_slots, &carrier->slots[i].link);
	}
	carrier->port.capacity = smaller(receives / 2 * packet_cost(0), CAPACITY_LIMIT);
	if (!(info->domain_attr->mr_mode & FI_MR_LOCAL))
		return 0;
	return fi_mr_reg(carrier->domain, carrier->memory, (receives + sends) * size, FI_SEND | FI_RECV, 0, 0, 0,
			 &carrier->region, NULL);
}

int carrier_port_open(struct rxd_network *network, const union inet_address *local, struct rxd_port **result)
{
	struct fi_info wanted = { .src_addr = (void *)local, .src_addrlen = sizeof(*local) };
	struct carrier_port *carrier = calloc(1, sizeof(*carrier));
	int error;

	if (!carrier)
		return -FI_ENOMEM;
	carrier->port = (struct rxd_port){ .ops = &port_ops, .network = network };
	carrier->watch.ready = ready;
	carrier->again.expired = look_again;
	list_init(&carrier->free_slots);
	list_init(&carrier->unposted);
	error = ask_carrier(network->settings.carrier, &(struct query){ .hints = &wanted }, &carrier->info);
	error = error ? error : open_endpoint(carrier);
	error = error ? error : learn_name(carrier);
	error = error ? error : make_slots(carrier);
	error = error ? error : loop_watch(network->network.loop, &carrier->watch, EPOLLIN);
	if (error) {
		close_port(&carrier->port);
		return error;
	}
	post_receives(carrier);
	timer_start(network->network.loop, &carrier->again, loop_now());
	*result = &carrier->port;
	return 0;
}
