/*
 * The verbs libraries get descriptors from open and from ioctl, which leaves them with low numbers that programs count
 * on. libfabric is therefore loaded as a dependency of this file. That puts these functions ahead of the real ones for
 * libfabric and what it links, and for nothing else in the process. They also set the options of a connection that
 * libfabric has no word for.
 */
#include "rstream/link/fabric/verbs_shim.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <unistd.h>

#include "rstream/base/common.h"

/* Before glibc 2.36, dlsym with RTLD_NEXT gives the oldest version, whose structures are laid out differently. */
#define NEXT(name, version) ((typeof(name) *)dlvsym(RTLD_NEXT, #name, version))

/*
 * 4.096 us << 14 is 67 ms. Linux's default for RoCE is 0.5 to 2.1 s, which a trunk takes for a stall. A shorter one
 * would use up the seven retries in a brief pause of the network.
 */
enum { ROCE_ACK_TIMEOUT = 14 };

EXPORT struct verbs_host fabsock_verbs_host;

/* Inside the library, the preload's dup gives a hidden descriptor. */
static void move_high(int *fd)
{
	int copy = *fd < 0 ? -1 : dup(*fd);

	if (copy < 0)
		return;
	fcntl(copy, F_SETFD, FD_CLOEXEC);
	close(*fd);
	*fd = copy;
}

EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct ibv_context *context = NEXT(ibv_open_device, "IBVERBS_1.1")(device);

	if (context) {
		move_high(&context->cmd_fd);
		move_high(&context->async_fd);
		if (fabsock_verbs_host.note_device)
			fabsock_verbs_host.note_device(NULL, context);
	}
	return context;
}

EXPORT int ibv_close_device(struct ibv_context *context)
{
	if (fabsock_verbs_host.note_device)
		fabsock_verbs_host.note_device(context, NULL);
	return NEXT(ibv_close_device, "IBVERBS_1.1")(context);
}

EXPORT struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	struct ibv_comp_channel *channel = NEXT(ibv_create_comp_channel, "IBVERBS_1.0")(context);

	if (channel)
		move_high(&channel->fd);
	return channel;
}

EXPORT struct rdma_event_channel *rdma_create_event_channel(void)
{
	struct rdma_event_channel *channel = NEXT(rdma_create_event_channel, "RDMACM_1.0")();

	if (channel)
		move_high(&channel->fd);
	return channel;
}

static bool is_ours(const struct rdma_cm_id *id)
{
	return id->verbs && fabsock_verbs_host.is_our_call && fabsock_verbs_host.is_our_call();
}

/* A kernel that lacks the option refuses it, and the connection works without. */
static void set_option(struct rdma_cm_id *id, int name, uint8_t value)
{
	NEXT(rdma_set_option, "RDMACM_1.0")(id, RDMA_OPTION_ID, name, &value, sizeof value);
}

/* InfiniBand's timeout comes from its subnet manager, and iWARP has TCP's. */
static void shorten_timeout(struct rdma_cm_id *id)
{
	struct ibv_port_attr port;

	if (id->verbs->device->transport_type == IBV_TRANSPORT_IB && !ibv_query_port(id->verbs, id->port_num, &port) &&
	    port.link_layer == IBV_LINK_LAYER_ETHERNET)
		set_option(id, RDMA_OPTION_ID_ACK_TIMEOUT, ROCE_ACK_TIMEOUT);
}

/* Without a class of the socket's, the device's default stays. On RoCE the end that accepts takes over the class. */
EXPORT int rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms)
{
	if (is_ours(id)) {
		uint8_t traffic_class = fabsock_verbs_host.traffic_class(rdma_get_peer_addr(id));

		if (traffic_class)
			set_option(id, RDMA_OPTION_ID_TOS, traffic_class);
		shorten_timeout(id);
	}
	return NEXT(rdma_resolve_route, "RDMACM_1.0")(id, timeout_ms);
}

EXPORT int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
	if (is_ours(id))
		shorten_timeout(id);
	return NEXT(rdma_accept, "RDMACM_1.0")(id, conn_param);
}
