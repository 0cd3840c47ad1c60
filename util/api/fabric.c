#include "util/api/fabric.h"

#include "util/api/event_queue.h"
#include "util/api/object.h"
#include "util/api/passive.h"
#include "util/api/provider.h"
#include "util/api/serve.h"

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { SPARE_LIMIT = 1024 };

void fabric_hold(struct provider_fabric *fabric, unsigned *parent_users)
{
	loop_lock(&fabric->loop);
	++*parent_users;
	loop_unlock(&fabric->loop);
}

int fabric_release(struct provider_fabric *fabric, unsigned *parent_users, const unsigned *own_users)
{
	int error;

	loop_lock(&fabric->loop);
	error = *own_users ? -FI_EBUSY : 0;
	*parent_users -= !error;
	loop_unlock(&fabric->loop);
	return error;
}

static void *progress_thread(void *argument)
{
	struct provider_fabric *fabric = argument;
	struct pollfd fds[] = { { fabric->stop_fd, POLLIN, 0 }, { fabric->loop.epoll_fd, POLLIN, 0 } };

	while (poll(fds, 2, -1) < 0 || !fds[0].revents) {
		loop_lock(&fabric->loop);
		loop_survey(&fabric->loop);
		loop_prepare_sleep(&fabric->loop);
		loop_unlock(&fabric->loop);
	}
	return NULL;
}

/* A program may unload libfabric, and so this plug-in, without closing the fabric whose thread runs in it. */
static void stay_loaded(void)
{
	static char here;
	Dl_info self;

	if (dladdr(&here, &self) && self.dli_fname)
		dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
}

static int start_thread(struct provider_fabric *fabric)
{
	sigset_t all, before;
	int error;

	fabric->stop_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (fabric->stop_fd < 0)
		return -errno;
	stay_loaded();
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	error = pthread_create(&fabric->thread, NULL, progress_thread, fabric);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	if (error) {
		close(fabric->stop_fd);
		fabric->stop_fd = -1;
	}
	return -error;
}

int fabric_meet_progress(struct provider_fabric *fabric, const struct fi_info *info)
{
	const struct fi_domain_attr *attr = info->domain_attr;
	int error = 0;

	if (!attr || (attr->data_progress != FI_PROGRESS_AUTO && attr->control_progress != FI_PROGRESS_AUTO))
		return 0;
	loop_lock(&fabric->loop);
	if (fabric->stop_fd < 0)
		error = start_thread(fabric);
	loop_unlock(&fabric->loop);
	return error;
}

static void release(struct provider_fabric *fabric)
{
	heap_give(&fabric->connections.heap, fabric->network);
	heap_close(&fabric->connections.heap);
	free(fabric);
}

static int close_fabric(struct fid *fid)
{
	struct provider_fabric *fabric = owner_of(fid, struct provider_fabric, fid.fid);
	unsigned no_parent = 1;

	if (fabric_release(fabric, &no_parent, &fabric->users))
		return -FI_EBUSY;
	if (fabric->stop_fd >= 0) {
		eventfd_write(fabric->stop_fd, 1);
		pthread_join(fabric->thread, NULL);
		close(fabric->stop_fd);
	}
	/* What remains are requests that were neither accepted nor rejected. */
	while (!list_empty(&fabric->connections.members))
		connection_close(owner_of(list_pop(&fabric->connections.members), struct connection, in_set),
				 FI_ECANCELED);
	if (fabric->transport->close)
		fabric->transport->close(fabric->network);
	loop_close(&fabric->loop);
	buffer_pool_drain(&fabric->receives);
	release(fabric);
	return 0;
}

static struct fi_ops object_ops = OBJECT_OPS(close_fabric, object_no_bind, object_no_control);

static struct fi_ops_fabric fabric_ops = {
	.size = sizeof(struct fi_ops_fabric),
	.domain = domain_open,
	.passive_ep = passive_open,
	.eq_open = event_queue_open,
	.wait_open = wait_set_open,
	.trywait = wait_try,
};

int provider_open_fabric(const struct provider_transport *transport, const struct fi_fabric_attr *attr,
			 struct fid_fabric **result, void *context)
{
	struct provider_fabric *fabric = calloc(1, sizeof(*fabric));

	if (!fabric)
		return -FI_ENOMEM;
	heap_init(&fabric->connections.heap);

	struct transport_network *network = heap_take(&fabric->connections.heap, transport->network_size);
	int error = network ? 0 : -FI_ENOMEM;

	fabric->network = network;
	if (network)
		memset(network, 0, transport->network_size);
	if (!error && transport->open)
		error = transport->open(network);
	if (!error)
		error = loop_open(&fabric->loop);
	if (error) {
		release(fabric);
		return error;
	}
	fabric->fid = (struct fid_fabric){ { FI_CLASS_FABRIC, context, &object_ops }, &fabric_ops, attr->api_version };
	fabric->transport = transport;
	fabric->stop_fd = -1;
	fabric->connections.callbacks = &serve_callbacks;
	fabric->connections.provider = transport->provider;
	fabric->connections.loop = &fabric->loop;
	list_init(&fabric->connections.members);
	buffer_pool_init(&fabric->receives, sizeof(struct posted_receive), SPARE_LIMIT);
	network->loop = &fabric->loop;
	*result = &fabric->fid;
	return 0;
}
