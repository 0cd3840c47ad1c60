/* Binding, enabling, options and cancelling. */
#include "util/api/address_vector.h"
#include "util/api/counter.h"
#include "util/api/event_queue.h"
#include "util/api/object.h"
#include "util/api/trigger.h"
#include "util/provider_controls.h"
#include "util/wire/connection.h"

static struct provider_endpoint *real_of(struct fid *fid)
{
	return owner_of(fid, struct provider_endpoint, fid.fid)->real;
}

static int bind_queue(struct provider_endpoint *endpoint, struct completion_queue *queue, uint64_t flags)
{
	struct binding binding = { queue, flags & FI_SELECTIVE_COMPLETION };

	if (queue->domain != endpoint->domain)
		return -FI_EDOMAIN;
	if (!(flags & (FI_TRANSMIT | FI_RECV)) || flags & ~(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION))
		return -FI_EBADFLAGS;
	if ((flags & FI_TRANSMIT && endpoint->transmit.queue) || (flags & FI_RECV && endpoint->receive.queue))
		return -FI_EINVAL;
	if (flags & FI_TRANSMIT)
		endpoint->transmit = binding;
	if (flags & FI_RECV)
		endpoint->receive = binding;
	queue->users += !!(flags & FI_TRANSMIT) + !!(flags & FI_RECV);
	return 0;
}

static int bind_counter(struct provider_endpoint *endpoint, struct counter *counter, uint64_t flags)
{
	static const uint64_t bits[COUNT_KINDS] = {
		FI_SEND, FI_RECV, FI_READ, FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE
	};
	uint64_t unknown = flags;

	if (!counter)
		return -FI_EDOMAIN;
	for (int kind = 0; kind < COUNT_KINDS; kind++) {
		if (flags & bits[kind] && endpoint->counters[kind])
			return -FI_EINVAL;
		unknown &= ~bits[kind];
	}
	if (unknown)
		return -FI_EBADFLAGS;
	for (int kind = 0; kind < COUNT_KINDS; kind++) {
		if (flags & bits[kind]) {
			endpoint->counters[kind] = counter;
			counter->users++;
		}
	}
	return 0;
}

static int bind_vector(struct provider_endpoint *endpoint, struct address_vector *vector)
{
	if (vector->domain != endpoint->domain)
		return -FI_EDOMAIN;
	if (endpoint->vector && endpoint->vector != vector)
		return -FI_EINVAL;
	vector->users += !endpoint->vector;
	endpoint->vector = vector;
	return 0;
}

static struct provider_endpoint *shared_receiver(const struct provider_endpoint *endpoint)
{
	return endpoint->inbox == &endpoint->own_inbox ? NULL
						       : owner_of(endpoint->inbox, struct provider_endpoint, own_inbox);
}

static int bind_shared(struct provider_endpoint *endpoint, struct provider_endpoint *shared)
{
	bool receiving = shared->fid.fid.fclass == FI_CLASS_SRX_CTX;

	if (shared->domain != endpoint->domain)
		return -FI_EDOMAIN;
	if (endpoint->fid.fid.fclass != FI_CLASS_EP ||
	    (receiving ? shared_receiver(endpoint) || endpoint->own_inbox.posted_count
		       : endpoint->transmitter != endpoint))
		return -FI_EINVAL;
	if (receiving)
		endpoint->inbox = shared->inbox;
	else
		endpoint->transmitter = shared;
	shared->users++;
	return 0;
}

static int bind_any(struct provider_endpoint *endpoint, struct fid *other, uint64_t flags)
{
	if (other->fclass == FI_CLASS_EQ)
		return event_queue_attach(&endpoint->events, other, endpoint->domain->fabric);
	if (endpoint->enabled && endpoint->fid.fid.fclass != FI_CLASS_SRX_CTX)
		return -FI_EOPBADSTATE;
	switch (other->fclass) {
	case FI_CLASS_CQ:
		return bind_queue(endpoint, owner_of(other, struct completion_queue, fid.fid), flags);
	case FI_CLASS_CNTR:
		return bind_counter(endpoint, counter_of(other, endpoint->domain), flags);
	case FI_CLASS_AV:
		return bind_vector(endpoint->owner, owner_of(other, struct address_vector, fid.fid));
	case FI_CLASS_STX_CTX:
	case FI_CLASS_SRX_CTX:
		return bind_shared(endpoint, real_of(other));
	default:
		return -FI_EINVAL;
	}
}

int endpoint_bind(struct fid *fid, struct fid *other, uint64_t flags)
{
	struct provider_endpoint *endpoint = real_of(fid);
	int error;

	loop_lock(endpoint_loop(endpoint));
	error = other ? bind_any(endpoint, other, flags) : -FI_EINVAL;
	loop_unlock(endpoint_loop(endpoint));
	return error;
}

void endpoint_unbind(struct provider_endpoint *endpoint)
{
	if (endpoint->transmit.queue)
		endpoint->transmit.queue->users--;
	if (endpoint->receive.queue)
		endpoint->receive.queue->users--;
	for (int kind = 0; kind < COUNT_KINDS; kind++)
		if (endpoint->counters[kind])
			endpoint->counters[kind]->users--;
	if (endpoint->vector)
		endpoint->vector->users--;
	if (endpoint->transmitter != endpoint)
		endpoint->transmitter->users--;
	if (shared_receiver(endpoint))
		shared_receiver(endpoint)->users--;
	event_queue_detach(endpoint->events, &endpoint->fid.fid);
}

/* A shared receive context reads directed receives' addresses with the vector of its first endpoint. */
static int start_connectionless(struct provider_endpoint *owner)
{
	struct provider_endpoint *shared = shared_receiver(owner);

	if (!owner->vector)
		return -FI_ENOAV;
	if (shared && !shared->vector)
		bind_vector(shared, owner->vector);
	return peers_start(owner);
}

int endpoint_enable(struct provider_endpoint *endpoint)
{
	struct provider_endpoint *owner = endpoint->owner;
	int error = 0;

	if (!owner->enabled && owner->type == FI_EP_MSG)
		error = owner->events ? 0 : -FI_ENOEQ;
	else if (!owner->enabled)
		error = start_connectionless(owner);
	if (error)
		return error;
	endpoint->enabled = owner->enabled = true;
	task_schedule_all(endpoint_loop(owner), &owner->stalled);
	return 0;
}

static uint64_t *flags_named(struct provider_endpoint *endpoint, uint64_t flags)
{
	if (!(flags & FI_TRANSMIT) == !(flags & FI_RECV))
		return NULL;
	return flags & FI_TRANSMIT ? &endpoint->transmit_flags : &endpoint->receive_flags;
}

int endpoint_set_flags(struct provider_endpoint *endpoint, uint64_t flags)
{
	uint64_t *field = flags_named(endpoint, flags);

	if (!field)
		return -FI_EINVAL;
	*field = flags & ~(FI_TRANSMIT | FI_RECV);
	return 0;
}

static int get_flags(struct provider_endpoint *endpoint, uint64_t *flags)
{
	const uint64_t *field = flags_named(endpoint, *flags);

	if (!field)
		return -FI_EINVAL;
	*flags = *field;
	return 0;
}

int endpoint_control(struct fid *fid, int command, void *argument)
{
	struct provider_endpoint *endpoint = owner_of(fid, struct provider_endpoint, fid.fid);
	int error;

	switch (command) {
	case FI_ALIAS:
		return endpoint_open_alias(endpoint, argument);
	case FI_GETOPSFLAG:
		return get_flags(endpoint, argument);
	case FI_SETOPSFLAG:
		return endpoint_set_flags(endpoint, *(uint64_t *)argument);
	case FI_ENABLE:
		loop_lock(endpoint_loop(endpoint));
		error = endpoint_enable(endpoint->real);
		loop_unlock(endpoint_loop(endpoint));
		return error;
	case CONTROL_WRITE_THROUGH ... CONTROL_HAS_ENDED_IN_ORDER:
		loop_lock(endpoint_loop(endpoint));
		error = endpoint->connection ? connection_control(endpoint->connection, command, argument)
					     : -FI_ENOTCONN;
		loop_unlock(endpoint_loop(endpoint));
		return error;
	default:
		return -FI_ENOSYS;
	}
}

int endpoint_give_option(size_t value, void *result, size_t *length)
{
	size_t room = *length;

	*length = sizeof(value);
	if (room < sizeof(value))
		return -FI_ETOOSMALL;
	memcpy(result, &value, sizeof(value));
	return 0;
}

static int get_option(struct fid *fid, int level, int name, void *result, size_t *length)
{
	if (level == FI_OPT_ENDPOINT && name == FI_OPT_MIN_MULTI_RECV)
		return endpoint_give_option(real_of(fid)->inbox->multi_minimum, result, length);
	if (level == FI_OPT_ENDPOINT && name == FI_OPT_CM_DATA_SIZE)
		return endpoint_give_option(CONNECTION_DATA_LIMIT, result, length);
	return -FI_ENOPROTOOPT;
}

static int set_option(struct fid *fid, int level, int name, const void *value, size_t length)
{
	struct provider_endpoint *endpoint = real_of(fid);

	if (level != FI_OPT_ENDPOINT || name != FI_OPT_MIN_MULTI_RECV)
		return -FI_ENOPROTOOPT;
	if (length != sizeof(size_t))
		return -FI_EINVAL;
	loop_lock(endpoint_loop(endpoint));
	memcpy(&endpoint->inbox->multi_minimum, value, length);
	loop_unlock(endpoint_loop(endpoint));
	return 0;
}

/* Receives and triggered operations can be cancelled. For anything else it is too late, which is no error. */
static ssize_t cancel(struct fid *fid, void *context)
{
	struct provider_endpoint *endpoint = real_of(fid);

	loop_lock(endpoint_loop(endpoint));
	if (!inbox_cancel(endpoint->inbox, context))
		trigger_cancel(endpoint, context);
	loop_unlock(endpoint_loop(endpoint));
	return 0;
}

static ssize_t room_left(const struct provider_endpoint *endpoint, const size_t *count, size_t limit)
{
	ssize_t left;

	loop_lock(endpoint_loop(endpoint));
	left = endpoint->enabled ? (ssize_t)(limit - smaller(*count, limit)) : -FI_EOPBADSTATE;
	loop_unlock(endpoint_loop(endpoint));
	return left;
}

static ssize_t receives_left(struct fid_ep *fid)
{
	const struct provider_endpoint *endpoint = real_of(&fid->fid);

	return room_left(endpoint, &endpoint->inbox->posted_count, endpoint->inbox->posted_limit);
}

static ssize_t transmits_left(struct fid_ep *fid)
{
	const struct provider_endpoint *endpoint = real_of(&fid->fid);

	return room_left(endpoint, &endpoint->transmitter->transmit_count, endpoint->transmitter->transmit_limit);
}

struct fi_ops_ep endpoint_option_ops = {
	.size = sizeof(struct fi_ops_ep),
	.cancel = cancel,
	.getopt = get_option,
	.setopt = set_option,
	.tx_ctx = endpoint_open_transmit_context,
	.rx_ctx = endpoint_open_receive_context,
	.rx_size_left = receives_left,
	.tx_size_left = transmits_left,
};
