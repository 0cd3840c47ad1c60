/* The provider's entry point, and the fabric and domain objects. */
#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "rstream/provider/provider.h"

static int close_domain(struct fid *fid)
{
	struct rstream_domain *domain = container_of(fid, struct rstream_domain, fid.fid);
	struct rstream_fabric *fabric = domain->fabric;

	pthread_mutex_lock(&fabric->lock);
	bool busy = domain->users;

	if (!busy) {
		carrier_release(fabric, domain->carrier);
		fabric->users--;
		fi_freeinfo(domain->info);
		free(domain);
	}
	pthread_mutex_unlock(&fabric->lock);
	return busy ? -FI_EBUSY : 0;
}

static struct fi_ops domain_fid_operations = FID_OPERATIONS(close_domain, no_bind, no_control);

static struct fi_ops_domain domain_operations = {
	.size = offsetof(struct fi_ops_domain, query_atomic),
	.endpoint = connection_open,
	UNSUPPORTED(fi_ops_domain, av_open),
	UNSUPPORTED(fi_ops_domain, cq_open),
	UNSUPPORTED(fi_ops_domain, scalable_ep),
	UNSUPPORTED(fi_ops_domain, cntr_open),
	UNSUPPORTED(fi_ops_domain, poll_open),
	UNSUPPORTED(fi_ops_domain, stx_ctx),
	UNSUPPORTED(fi_ops_domain, srx_ctx),
};

static struct fi_ops_mr memory_operations = {
	.size = sizeof memory_operations,
	UNSUPPORTED(fi_ops_mr, reg),
	UNSUPPORTED(fi_ops_mr, regv),
	UNSUPPORTED(fi_ops_mr, regattr),
};

static int open_domain(struct fid_fabric *parent, struct fi_info *info, struct fid_domain **fid, void *context)
{
	struct rstream_domain *domain = calloc(1, sizeof *domain);

	if (!domain || !(domain->info = fi_dupinfo(info))) {
		free(domain);
		return -FI_ENOMEM;
	}
	domain->fid = (struct fid_domain){ { FI_CLASS_DOMAIN, context, &domain_fid_operations },
					   &domain_operations,
					   &memory_operations };
	domain->fabric = container_of(parent, struct rstream_fabric, fid);
	pthread_mutex_lock(&domain->fabric->lock);
	domain->fabric->users++;
	pthread_mutex_unlock(&domain->fabric->lock);
	*fid = &domain->fid;
	return 0;
}

static int arm(struct fid *fid)
{
	if (fid->fclass == FI_CLASS_EQ) {
		struct rstream_event_queue *queue = container_of(fid, struct rstream_event_queue, fid.fid);

		waiter_arm(&queue->waiter);
		return TAILQ_EMPTY(&queue->events) ? 0 : -FI_EAGAIN;
	}
	if (fid->fclass == FI_CLASS_EP) {
		struct rstream_connection *connection = container_of(fid, struct rstream_connection, fid.fid);

		waiter_arm(&connection->waiter);
		return data_is_ready(connection) ? -FI_EAGAIN : 0;
	}
	return -FI_EINVAL;
}

static int try_wait(struct fid_fabric *fid, struct fid **objects, int count)
{
	struct rstream_fabric *fabric = container_of(fid, struct rstream_fabric, fid);

	pthread_mutex_lock(&fabric->lock);
	int error = engine_may_sleep(fabric) ? 0 : -FI_EAGAIN;

	for (int i = 0; i < count && !error; i++)
		error = arm(objects[i]);
	pthread_mutex_unlock(&fabric->lock);
	return error;
}

static int close_fabric(struct fid *fid)
{
	struct rstream_fabric *fabric = container_of(fid, struct rstream_fabric, fid.fid);

	if (fabric->users)
		return -FI_EBUSY;
	close(fabric->wait_set);
	pthread_mutex_destroy(&fabric->lock);
	free(fabric);
	return 0;
}

static struct fi_ops fabric_fid_operations = FID_OPERATIONS(close_fabric, no_bind, no_control);

static struct fi_ops_fabric fabric_operations = {
	.size = offsetof(struct fi_ops_fabric, domain2),
	.domain = open_domain,
	.passive_ep = listener_open,
	.eq_open = events_open,
	.trywait = try_wait,
	UNSUPPORTED(fi_ops_fabric, wait_open),
};

static int open_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **fid, void *context)
{
	struct rstream_fabric *fabric = calloc(1, sizeof *fabric);

	if (!fabric || (fabric->wait_set = epoll_create1(EPOLL_CLOEXEC)) < 0) {
		int error = -errno;

		free(fabric);
		return error;
	}
	fabric->fid = (struct fid_fabric){ { FI_CLASS_FABRIC, context, &fabric_fid_operations },
					   &fabric_operations,
					   attributes->api_version };
	pthread_mutex_init(&fabric->lock, NULL);
	TAILQ_INIT(&fabric->carriers);
	TAILQ_INIT(&fabric->requests);
	*fid = &fabric->fid;
	return 0;
}

EXPORT struct fi_provider *fi_prov_ini(void);

struct fi_provider *fi_prov_ini(void)
{
	struct fi_provider *provider = info_describe_provider();

	provider->fabric = open_fabric;
	return provider;
}
