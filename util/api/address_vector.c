#include "util/api/address_vector.h"

#include "util/api/event_queue.h"
#include "util/api/object.h"

#include <ctype.h>
#include <limits.h>
#include <netdb.h>
#include <stdio.h>

enum { CONTEXT_BITS_LIMIT = 16 };

/* One call's worth of insertions. */
struct insertion {
	struct address_vector *vector;
	fi_addr_t *handles;
	uint64_t flags;
	void *context;
	size_t tried;
	int inserted;
};

static struct address_vector *from_fid(struct fid_av *fid)
{
	return owner_of(fid, struct address_vector, fid);
}

static fi_addr_t index_of(const struct address_vector *vector, fi_addr_t handle)
{
	return handle & UINT64_MAX >> vector->context_bits;
}

bool address_vector_get(const struct address_vector *vector, fi_addr_t handle, union inet_address *address,
			uint8_t *context)
{
	uint64_t number = vector->context_bits ? handle >> (64 - vector->context_bits) : 0;

	if (context)
		*context = number;
	return number <= UINT8_MAX && address_store_get(&vector->store, index_of(vector, handle), address);
}

static int family_of(const struct address_vector *vector)
{
	uint32_t format = vector->domain->address_format;

	if (format == FI_SOCKADDR_IN)
		return AF_INET;
	return format == FI_SOCKADDR_IN6 ? AF_INET6 : AF_UNSPEC;
}

static int check_insertion(const struct insertion *insertion)
{
	if (insertion->flags & ~(FI_MORE | FI_SYNC_ERR))
		return -FI_EBADFLAGS;
	if (insertion->flags & FI_SYNC_ERR && (insertion->vector->asynchronous || !insertion->context))
		return -FI_EBADFLAGS;
	return insertion->vector->asynchronous && !insertion->vector->events ? -FI_ENOEQ : 0;
}

/* `address` is NULL where the caller's was not valid. */
static void insert_next(struct insertion *insertion, const union inet_address *address)
{
	struct address_vector *vector = insertion->vector;
	struct fi_eq_entry entry = { &vector->fid.fid, insertion->context, insertion->tried };
	fi_addr_t handle = FI_ADDR_NOTAVAIL;
	int error = -FI_EADDRNOTAVAIL;

	loop_lock(&vector->domain->fabric->loop);
	if (address && !address_is_wildcard(address))
		error = address_store_add(&vector->store, address, &handle);
	if (insertion->handles)
		insertion->handles[insertion->tried] = handle;
	if (error && vector->asynchronous)
		event_report_error(vector->events, entry, -error, NULL, 0);
	loop_unlock(&vector->domain->fabric->loop);
	if (insertion->flags & FI_SYNC_ERR)
		((int *)insertion->context)[insertion->tried] = -error;
	insertion->tried++;
	insertion->inserted += !error;
}

static int finish_insertion(const struct insertion *insertion)
{
	struct address_vector *vector = insertion->vector;
	struct fi_eq_entry entry = { &vector->fid.fid, insertion->context, insertion->inserted };
	int error;

	if (!vector->asynchronous)
		return insertion->inserted;
	loop_lock(&vector->domain->fabric->loop);
	error = event_report(vector->events, FI_AV_COMPLETE, entry);
	loop_unlock(&vector->domain->fabric->loop);
	return error;
}

static int insert_addresses(struct fid_av *fid, const void *addresses, size_t count, fi_addr_t *handles, uint64_t flags,
			    void *context)
{
	struct insertion insertion = { from_fid(fid), handles, flags, context, 0, 0 };
	union inet_address address = { .any.sa_family = family_of(insertion.vector) };
	size_t fixed = address_length(&address), stride = fixed ? fixed : sizeof(struct sockaddr);
	int error = count > INT_MAX || (count && !addresses) ? -FI_EINVAL : check_insertion(&insertion);

	if (error)
		return error;
	for (const char *next = addresses; count--; next += stride) {
		bool valid = address_import(&address, next, fixed ? fixed : sizeof(address));

		if (valid && !fixed)
			stride = address_length(&address);
		insert_next(&insertion, valid ? &address : NULL);
	}
	return finish_insertion(&insertion);
}

static void step_host(union inet_address *address, size_t steps)
{
	bool v4 = address->any.sa_family == AF_INET;
	uint32_t *low = v4 ? &address->v4.sin_addr.s_addr : &address->v6.sin6_addr.s6_addr32[3];

	*low = htonl(ntohl(*low) + steps);
}

/* The node `steps` after this one: the next addresses, or for a name such as "node08" the next numbers. */
static bool resolve_nth(union inet_address *address, const char *node, size_t steps, const char *service, int family)
{
	char name[NI_MAXHOST];
	int length = strnlen(node, sizeof(name)), stem = length;

	if (!address_resolve(address, node, service, family, AI_NUMERICHOST)) {
		step_host(address, steps);
		return true;
	}
	if (!steps)
		return !address_resolve(address, node, service, family, 0);
	while (stem && isdigit((unsigned char)node[stem - 1]))
		stem--;
	snprintf(name, sizeof(name), "%.*s%0*llu", stem, node, length - stem, strtoull(node + stem, NULL, 10) + steps);
	return stem < length && !address_resolve(address, name, service, family, 0);
}

static int insert_range(struct fid_av *fid, const char *node, size_t nodes, const char *service, size_t services,
			fi_addr_t *handles, uint64_t flags, void *context)
{
	struct insertion insertion = { from_fid(fid), handles, flags, context, 0, 0 };
	int error = check_insertion(&insertion);

	if (error)
		return error;
	if (!node || !service || services > UINT16_MAX || nodes > INT_MAX / larger(services, 1))
		return -FI_EINVAL;
	for (size_t i = 0; i < nodes; i++) {
		union inet_address address = { .foreign = { 0 } };
		bool valid = resolve_nth(&address, node, i, service, family_of(insertion.vector));
		size_t first = address_port(&address);

		for (size_t port = first; port < first + services; port++) {
			address_set_port(&address, port);
			insert_next(&insertion, valid && port <= UINT16_MAX ? &address : NULL);
		}
	}
	return finish_insertion(&insertion);
}

static int insert_service(struct fid_av *fid, const char *node, const char *service, fi_addr_t *handle, uint64_t flags,
			  void *context)
{
	return insert_range(fid, node, 1, service, 1, handle, flags, context);
}

static int remove_addresses(struct fid_av *fid, fi_addr_t *handles, size_t count, uint64_t flags)
{
	struct address_vector *vector = from_fid(fid);
	int result = 0;

	if (flags)
		return -FI_EBADFLAGS;
	loop_lock(&vector->domain->fabric->loop);
	for (size_t i = 0; i < count; i++) {
		int error = address_store_remove(&vector->store, index_of(vector, handles[i]));

		result = result ? result : error;
	}
	loop_unlock(&vector->domain->fabric->loop);
	return result;
}

static int look_up(struct fid_av *fid, fi_addr_t handle, void *bytes, size_t *length)
{
	struct address_vector *vector = from_fid(fid);
	union inet_address address;
	bool found;

	loop_lock(&vector->domain->fabric->loop);
	found = address_vector_get(vector, handle, &address, NULL);
	loop_unlock(&vector->domain->fabric->loop);
	if (!found)
		return -FI_EINVAL;
	address_export(&address, bytes, length); /* here a short buffer is no error */
	return 0;
}

static const char *print(struct fid_av *fid, const void *bytes, char *buffer, size_t *length)
{
	char text[ADDRESS_TEXT_SIZE];
	union inet_address address;

	address_import(&address, bytes, sizeof(address));
	address_print(&address, text);
	*length = snprintf(buffer, *length, "%s", text) + 1;
	return buffer;
}

static int bind_vector(struct fid *fid, struct fid *other, uint64_t flags)
{
	struct address_vector *vector = owner_of(fid, struct address_vector, fid.fid);
	int error;

	loop_lock(&vector->domain->fabric->loop);
	error = event_queue_attach(&vector->events, other, vector->domain->fabric);
	loop_unlock(&vector->domain->fabric->loop);
	return error;
}

static int close_vector(struct fid *fid)
{
	struct address_vector *vector = owner_of(fid, struct address_vector, fid.fid);
	struct provider_fabric *fabric = vector->domain->fabric;

	if (fabric_release(fabric, &vector->domain->users, &vector->users))
		return -FI_EBUSY;
	loop_lock(&fabric->loop);
	event_queue_detach(vector->events, fid);
	loop_unlock(&fabric->loop);
	address_store_close(&vector->store);
	free(vector);
	return 0;
}

static struct fi_ops object_ops = OBJECT_OPS(close_vector, bind_vector, object_no_control);

static struct fi_ops_av vector_ops = {
	.size = sizeof(struct fi_ops_av),
	.insert = insert_addresses,
	.insertsvc = insert_service,
	.insertsym = insert_range,
	.remove = remove_addresses,
	.lookup = look_up,
	.straddr = print,
};

int address_vector_open(struct fid_domain *fid, struct fi_av_attr *attr, struct fid_av **result, void *context)
{
	struct provider_domain *domain = owner_of(fid, struct provider_domain, fid);
	struct address_vector *vector;
	int error = 0;

	if (!attr || attr->type > FI_AV_TABLE || attr->rx_ctx_bits < 0 || attr->rx_ctx_bits > CONTEXT_BITS_LIMIT ||
	    attr->flags & ~(FI_EVENT | FI_READ | FI_SYMMETRIC) || (attr->flags & FI_READ && !attr->name))
		return -FI_EINVAL;
	if (attr->name && !domain->fabric->transport->extended)
		return -FI_ENOSYS;
	vector = calloc(1, sizeof(*vector));
	if (!vector)
		return -FI_ENOMEM;
	if (attr->name)
		error = address_store_share(&vector->store, attr->name, attr->count, attr->flags & FI_READ,
					    &attr->map_addr);
	if (error) {
		free(vector);
		return error;
	}
	if (attr->type == FI_AV_UNSPEC)
		attr->type = FI_AV_TABLE;
	vector->fid = (struct fid_av){ { FI_CLASS_AV, context, &object_ops }, &vector_ops };
	vector->domain = domain;
	vector->context_bits = attr->rx_ctx_bits;
	vector->asynchronous = attr->flags & FI_EVENT;
	fabric_hold(domain->fabric, &domain->users);
	*result = &vector->fid;
	return 0;
}
