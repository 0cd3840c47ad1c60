/* The passive endpoint. */
#include <stdlib.h>

#include "rstream/provider/provider.h"

static struct rstream_listener *listener_of(struct fid *fid)
{
	return container_of(fid, struct rstream_listener, fid.fid);
}

static int start_listening(struct rstream_listener *listener)
{
	struct carrier *carrier;
	union address name;

	if (!listener->events)
		return -FI_ENOEQ;
	if (listener->carrier)
		return -FI_EOPBADSTATE;
	if (!address_parse(&name, listener->info->src_addr, listener->info->src_addrlen))
		return -FI_EADDRNOTAVAIL;

	int error = carrier_open(listener->fabric, listener->info, &carrier);

	if (error)
		return error;
	carrier->domain.local = name;
	if ((error = domain_listen(&carrier->domain, address_port(&name), address_port(&name)))) {
		carrier_release(listener->fabric, carrier);
		return error;
	}
	carrier->listener = listener;
	listener->carrier = carrier;
	return 0;
}

static int listen_for_requests(struct fid_pep *fid)
{
	struct rstream_listener *listener = listener_of(&fid->fid);

	pthread_mutex_lock(&listener->fabric->lock);
	int error = start_listening(listener);

	pthread_mutex_unlock(&listener->fabric->lock);
	return error;
}

static int reject(struct fid_pep *fid, struct fid *handle, const void *data, size_t length)
{
	struct rstream_fabric *fabric = listener_of(&fid->fid)->fabric;

	(void)data, (void)length;
	pthread_mutex_lock(&fabric->lock);
	struct rstream_request *request = request_find(fabric, handle);
	int error = request ? 0 : -FI_EINVAL;

	if (request)
		request_reject(fabric, request);
	pthread_mutex_unlock(&fabric->lock);
	return error;
}

static int set_name(struct fid *fid, void *name, size_t length)
{
	struct rstream_listener *listener = listener_of(fid);
	union address address;

	if (listener->carrier)
		return -FI_EOPBADSTATE;
	if (!address_parse(&address, name, length))
		return -FI_EINVAL;
	return library_store_address(&linked_library, &address, &listener->info->src_addr, &listener->info->src_addrlen)
		       ? 0
		       : -FI_ENOMEM;
}

static int get_name(struct fid *fid, void *name, size_t *length)
{
	struct rstream_listener *listener = listener_of(fid);
	union address address;

	if (listener->carrier)
		address = listener->carrier->domain.local;
	else
		address_parse(&address, listener->info->src_addr, listener->info->src_addrlen);
	return info_copy_address(&address, name, length);
}

static int bind_queue(struct fid *fid, struct fid *queue, uint64_t flags)
{
	(void)flags;
	return events_bind(listener_of(fid)->fabric, &listener_of(fid)->events, queue);
}

static void stop_listening(struct rstream_fabric *fabric, struct carrier *carrier)
{
	for (struct rstream_request *request = TAILQ_FIRST(&fabric->requests), *next; request; request = next) {
		next = TAILQ_NEXT(request, in_fabric);
		if (request->carrier == carrier)
			request_reject(fabric, request);
	}
	fi_close(&carrier->domain.passive->fid);
	carrier->domain.passive = NULL;
	carrier->listener = NULL;
	carrier_release(fabric, carrier);
}

static int close_listener(struct fid *fid)
{
	struct rstream_listener *listener = listener_of(fid);
	struct rstream_fabric *fabric = listener->fabric;

	pthread_mutex_lock(&fabric->lock);
	if (listener->carrier)
		stop_listening(fabric, listener->carrier);
	events_unbind(listener->events, fid);
	fabric->users--;
	pthread_mutex_unlock(&fabric->lock);
	fi_freeinfo(listener->info);
	free(listener);
	return 0;
}

static struct fi_ops fid_operations = FID_OPERATIONS(close_listener, bind_queue, no_control);

static struct fi_ops_cm operations = {
	.size = offsetof(struct fi_ops_cm, join),
	.setname = set_name,
	.getname = get_name,
	.listen = listen_for_requests,
	.reject = reject,
	UNSUPPORTED(fi_ops_cm, getpeer),
	UNSUPPORTED(fi_ops_cm, connect),
	UNSUPPORTED(fi_ops_cm, accept),
	UNSUPPORTED(fi_ops_cm, shutdown),
};

int listener_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_pep **fid, void *context)
{
	struct rstream_listener *listener = calloc(1, sizeof *listener);

	if (!listener || !(listener->info = fi_dupinfo(info))) {
		free(listener);
		return -FI_ENOMEM;
	}
	listener->fid = (struct fid_pep){ { FI_CLASS_PEP, context, &fid_operations }, &endpoint_options, &operations };
	listener->fabric = container_of(fabric, struct rstream_fabric, fid);
	pthread_mutex_lock(&listener->fabric->lock);
	listener->fabric->users++;
	pthread_mutex_unlock(&listener->fabric->lock);
	*fid = &listener->fid;
	return 0;
}
