#include "util/api/address_vector.h"
#include "util/api/completion_queue.h"
#include "util/api/counter.h"
#include "util/api/endpoint.h"
#include "util/api/event_queue.h"
#include "util/api/object.h"
#include "util/api/poll_set.h"
#include "util/api/region.h"
#include "util/api/request.h"
#include "util/api/trigger.h"
#include "util/provider_controls.h"

static int close_domain(struct fid *fid)
{
	struct provider_domain *domain = owner_of(fid, struct provider_domain, fid.fid);
	struct provider_fabric *fabric = domain->fabric;

	if (fabric_release(fabric, &fabric->users, &domain->users))
		return -FI_EBUSY;
	loop_lock(&fabric->loop);
	if (domain->events)
		domain->events->users--;
	loop_unlock(&fabric->loop);
	free(domain);
	return 0;
}

static int bind_domain(struct fid *fid, struct fid *other, uint64_t flags)
{
	struct provider_domain *domain = owner_of(fid, struct provider_domain, fid.fid);
	int error;

	loop_lock(&domain->fabric->loop);
	error = event_queue_attach(&domain->events, other, domain->fabric);
	if (!error)
		domain->reports_regions = flags & LEGACY_REG_MR;
	loop_unlock(&domain->fabric->loop);
	return error;
}

static int pace_only_far(struct provider_fabric *fabric)
{
	loop_lock(&fabric->loop);
	fabric->network->paces_only_far = true;
	loop_unlock(&fabric->loop);
	return 0;
}

static int control_domain(struct fid *fid, int command, void *argument)
{
	struct provider_domain *domain = owner_of(fid, struct provider_domain, fid.fid);

	if (command == CONTROL_PACE_ONLY_FAR)
		return pace_only_far(domain->fabric);
	return domain->fabric->transport->extended ? trigger_control(domain, command, argument) : -FI_ENOSYS;
}

static int no_collectives(struct fid_domain *fid, enum fi_collective_op op, struct fi_collective_attr *attr,
			  uint64_t flags)
{
	return -FI_ENOSYS;
}

static struct fi_ops object_ops = OBJECT_OPS(close_domain, bind_domain, control_domain);

static struct fi_ops_domain domain_ops = {
	.size = sizeof(struct fi_ops_domain),
	.av_open = address_vector_open,
	.cq_open = completion_queue_open,
	.endpoint = endpoint_open,
	.scalable_ep = endpoint_open_scalable,
	.cntr_open = counter_open,
	.poll_open = poll_set_open,
	.stx_ctx = endpoint_open_shared_transmit,
	.srx_ctx = endpoint_open_shared_receive,
	.query_atomic = atomic_query,
	.query_collective = no_collectives,
};

int domain_open(struct fid_fabric *fid, struct fi_info *info, struct fid_domain **result, void *context)
{
	struct provider_fabric *fabric = owner_of(fid, struct provider_fabric, fid);
	struct provider_domain *domain;
	int error = info ? fabric_meet_progress(fabric, info) : -FI_EINVAL;
	int mode;

	if (error)
		return error;
	domain = calloc(1, sizeof(*domain));
	if (!domain)
		return -FI_ENOMEM;
	mode = info->domain_attr ? info->domain_attr->mr_mode : 0;
	domain->fid = (struct fid_domain){ { FI_CLASS_DOMAIN, context, &object_ops }, &domain_ops, &region_ops };
	domain->fabric = fabric;
	domain->address_format = info->addr_format;
	domain->virtual_addresses = mode & (LEGACY_MR_BASIC | FI_MR_VIRT_ADDR);
	domain->provider_keys = mode & (LEGACY_MR_BASIC | FI_MR_PROV_KEY);
	trigger_init(domain);
	fabric_hold(fabric, &fabric->users);
	*result = &domain->fid;
	return 0;
}
