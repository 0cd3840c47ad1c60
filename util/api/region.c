#include "util/api/region.h"

#include "util/api/counter.h"
#include "util/api/event_queue.h"
#include "util/api/object.h"
#include "util/wire/connection.h"

#define REMOTE_ACCESS (FI_REMOTE_READ | FI_REMOTE_WRITE)

static struct region *find_region(struct provider_domain *domain, uint64_t key)
{
	struct table_node *node = table_find(&domain->regions, key);

	return node ? owner_of(node, struct region, node) : NULL;
}

static bool permits(const struct region *region, const struct target *target, uint64_t access)
{
	uint64_t offset = target->address - region->origin;

	return (region->access & access) == access && target->address >= region->origin && offset <= region->length &&
	       target->length <= region->length - offset;
}

bool grant_take(struct grant *grant, struct provider_domain *domain, const struct frame *frame, uint64_t access,
		struct vector *memory)
{
	grant->count = 0;
	vector_clear(memory);
	for (unsigned i = 0; i < frame->target_count; i++) {
		const struct target *target = &frame->targets[i];
		struct region *region = find_region(domain, target->key);

		/* An empty target touches nothing, so its key does not matter; programs send CQ data that way. */
		if (!region || !permits(region, target, access)) {
			if (!target->length)
				continue;
			grant_release(grant);
			vector_clear(memory);
			return false;
		}
		region->grants++;
		grant->regions[grant->count++] = region;
		if (target->length)
			vector_add(memory, region->base + (target->address - region->origin), target->length);
	}
	return true;
}

void grant_count_write(const struct grant *grant)
{
	struct grant counted = { .count = 0 };

	for (unsigned i = 0; i < grant->count; i++) {
		if (grant_covers(&counted, grant->regions[i]))
			continue;
		counted.regions[counted.count++] = grant->regions[i];
		counter_complete(grant->regions[i]->counter, 0);
	}
}

void grant_release(struct grant *grant)
{
	while (grant->count)
		grant->regions[--grant->count]->grants--;
}

static int close_region(struct fid *fid)
{
	struct region *region = owner_of(fid, struct region, fid.fid);
	struct provider_domain *domain = region->domain;

	loop_lock(&domain->fabric->loop);
	if (region->access & REMOTE_ACCESS)
		table_remove(&domain->regions, &region->node);
	list_for_each(node, &domain->fabric->connections.members) {
		struct connection *connection = owner_of(node, struct connection, in_set);

		if (!region->grants)
			break;
		if (connection_uses_region(connection, region))
			connection_abort(connection, FI_EACCES);
	}
	if (region->counter)
		region->counter->users--;
	domain->users--;
	loop_unlock(&domain->fabric->loop);
	free(region);
	return 0;
}

static int bind_region(struct fid *fid, struct fid *other, uint64_t flags)
{
	struct region *region = owner_of(fid, struct region, fid.fid);
	struct counter *counter = counter_of(other, region->domain);

	if (other->fclass == FI_CLASS_EP)
		return 0; /* every endpoint of the domain can use it already */
	if (!counter || region->counter)
		return -FI_EINVAL;
	if (flags != FI_REMOTE_WRITE)
		return -FI_EBADFLAGS;
	loop_lock(&region->domain->fabric->loop);
	region->counter = counter;
	counter->users++;
	loop_unlock(&region->domain->fabric->loop);
	return 0;
}

static int control_region(struct fid *fid, int command, void *argument)
{
	return command == FI_ENABLE || command == FI_REFRESH ? 0 : -FI_ENOSYS;
}

static struct fi_ops object_ops = OBJECT_OPS(close_region, bind_region, control_region);

static int publish(struct region *region)
{
	struct provider_domain *domain = region->domain;
	struct fi_eq_entry entry = { &region->fid.fid, region->fid.fid.context, 0 };
	bool remote = region->access & REMOTE_ACCESS;

	if (domain->provider_keys) {
		do
			region->fid.key = random_identifier() >> 1;
		while (find_region(domain, region->fid.key));
	} else if (remote && find_region(domain, region->fid.key)) {
		return -FI_ENOKEY;
	}
	if (domain->reports_regions && event_report(domain->events, FI_MR_COMPLETE, entry))
		return -FI_ENOMEM;
	if (remote)
		table_insert(&domain->regions, &region->node, region->fid.key);
	domain->users++;
	return 0;
}

static int register_vector(struct fid *fid, const struct iovec *parts, size_t count, uint64_t access, uint64_t offset,
			   uint64_t key, uint64_t flags, struct fid_mr **result, void *context)
{
	struct provider_domain *domain = owner_of(fid, struct provider_domain, fid.fid);
	struct region *region;
	int error;

	if (fid->fclass != FI_CLASS_DOMAIN || count != 1 || offset ||
	    parts->iov_len > UINTPTR_MAX - (uintptr_t)parts->iov_base)
		return -FI_EINVAL;
	if (flags & ~FI_RMA_EVENT)
		return -FI_EBADFLAGS;
	region = calloc(1, sizeof(*region));
	if (!region)
		return -FI_ENOMEM;
	region->fid = (struct fid_mr){ { FI_CLASS_MR, context, &object_ops }, region, key };
	region->domain = domain;
	region->base = parts->iov_base;
	region->length = parts->iov_len;
	region->origin = domain->virtual_addresses ? (uintptr_t)parts->iov_base : 0;
	region->access = access;
	loop_lock(&domain->fabric->loop);
	error = publish(region);
	loop_unlock(&domain->fabric->loop);
	if (error)
		free(region);
	else
		*result = &region->fid;
	return error;
}

static int register_buffer(struct fid *fid, const void *buffer, size_t length, uint64_t access, uint64_t offset,
			   uint64_t key, uint64_t flags, struct fid_mr **result, void *context)
{
	struct iovec part = { (void *)buffer, length };

	return register_vector(fid, &part, 1, access, offset, key, flags, result, context);
}

/* Without FI_HMEM the interface field means nothing, and old programs do not have it. */
static int register_attributes(struct fid *fid, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **result)
{
	if (!attr)
		return -FI_EINVAL;
	return register_vector(fid, attr->mr_iov, attr->iov_count, attr->access, attr->offset, attr->requested_key,
			       flags, result, attr->context);
}

struct fi_ops_mr region_ops = {
	.size = sizeof(struct fi_ops_mr),
	.reg = register_buffer,
	.regv = register_vector,
	.regattr = register_attributes,
};
