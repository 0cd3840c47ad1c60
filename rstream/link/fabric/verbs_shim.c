/*
 * The verbs libraries get descriptors from open and from ioctl, which leaves them with low numbers that programs count
 * on. libfabric is therefore loaded as a dependency of this file. That puts these functions ahead of the real ones for
 * libfabric and what it links, and for nothing else in the process.
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <unistd.h>

#include "rstream/base/common.h"

/* Before glibc 2.36, dlsym with RTLD_NEXT gives the oldest version, whose structures are laid out differently. */
#define NEXT(name, version) ((typeof(name) *)dlvsym(RTLD_NEXT, #name, version))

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
	}
	return context;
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
