#include "util/api/passive.h"

#include "util/api/event_queue.h"
#include "util/api/info.h"
#include "util/api/object.h"
#include "util/provider_controls.h"
#include "util/wire/connection.h"
#include "util/wire/place.h"

struct passive {
	struct fid_pep fid;
	struct provider_fabric *fabric;
	struct fi_info *info;
	struct event_queue *events;
	union inet_address local;
	struct transport_listener *listener;
	struct host_filter filter;
	int backlog;
	bool listening;
	struct list connections; /* until an endpoint takes them */
};

static struct passive *from_fid(struct fid *fid)
{
	return owner_of(fid, struct passive, fid.fid);
}

static bool take_channel(struct transport_listener *listener, struct transport_channel *channel)
{
	struct passive *passive = listener->owner;
	struct connection *connection;

	if (passive->filter.admits && !passive->filter.admits(passive->filter.context, &channel->peer.any))
		return false;
	connection = connection_answer(&passive->fabric->connections, channel, &passive->connections);
	if (connection)
		connection->passive = passive;
	return connection;
}

static int bind_address(struct passive *passive)
{
	int error;

	if (passive->listener)
		return 0;
	error = passive->fabric->transport->bind(passive->fabric->network, &passive->local, &passive->listener);
	if (error)
		return error;
	passive->listener->owner = passive;
	passive->listener->accepted = take_channel;
	passive->local = passive->listener->local;
	return 0;
}

static void unbind_address(struct passive *passive)
{
	if (passive->listener)
		passive->listener->close(passive->listener);
	passive->listener = NULL;
}

static struct connection *request_of(struct fid *handle, const struct provider_fabric *fabric)
{
	struct connection *connection = owner_of(handle, struct connection, handle);

	if (handle->fclass != FI_CLASS_CONNREQ || connection->set != &fabric->connections)
		return NULL;
	return connection->state == CONNECTION_REQUESTED && !connection->endpoint ? connection : NULL;
}

static int reject_request(struct provider_fabric *fabric, struct fid *handle, const void *data, size_t length)
{
	struct connection *connection;

	loop_lock(&fabric->loop);
	connection = handle ? request_of(handle, fabric) : NULL;
	if (connection)
		connection_reject(connection, data, length);
	loop_unlock(&fabric->loop);
	return connection ? 0 : -FI_EINVAL;
}

static int close_request(struct fid *handle)
{
	struct connection_set *set = owner_of(handle, struct connection, handle)->set;

	return reject_request(owner_of(set, struct provider_fabric, connections), handle, NULL, 0);
}

static struct fi_ops request_ops = OBJECT_OPS(close_request, object_no_bind, object_no_control);

int passive_report_request(struct connection *connection, const void *data, size_t length)
{
	struct passive *passive = connection->passive;
	struct fi_info *info = info_copy(passive->info, &connection->channel->local, &connection->peer);

	if (!info)
		return -FI_ENOMEM;
	connection->handle = (struct fid){ FI_CLASS_CONNREQ, NULL, &request_ops };
	info->handle = &connection->handle;
	if (event_report_connection(passive->events, FI_CONNREQ, &passive->fid.fid, info, data, length)) {
		fi_freeinfo(info);
		return -FI_ENOMEM;
	}
	connection->state = CONNECTION_REQUESTED;
	return 0;
}

int passive_hand_over(struct fid *handle, struct provider_endpoint *endpoint)
{
	struct connection *connection;

	if (handle->fclass == FI_CLASS_PEP) {
		struct passive *passive = from_fid(handle);

		if (passive->fabric != endpoint->domain->fabric || passive->listening)
			return -FI_EINVAL;
		endpoint->local = passive->local;
		unbind_address(passive);
		return 0;
	}
	connection = request_of(handle, endpoint->domain->fabric);
	if (!connection)
		return -FI_EINVAL;
	list_remove(&connection->in_owner);
	connection->passive = NULL;
	connection->endpoint = endpoint;
	endpoint->connection = connection;
	if (connection->channel)
		endpoint->local = connection->channel->local;
	return 0;
}

static int set_name(struct fid *fid, void *bytes, size_t length)
{
	struct passive *passive = from_fid(fid);
	union inet_address address;
	int error = address_import(&address, bytes, length) ? 0 : -FI_EINVAL;

	loop_lock(&passive->fabric->loop);
	if (passive->listening)
		error = -FI_EOPBADSTATE;
	if (!error) {
		unbind_address(passive);
		passive->local = address;
		error = bind_address(passive);
	}
	loop_unlock(&passive->fabric->loop);
	return error;
}

static int get_name(struct fid *fid, void *bytes, size_t *length)
{
	struct passive *passive = from_fid(fid);
	union inet_address name;
	int error;

	loop_lock(&passive->fabric->loop);
	error = bind_address(passive);
	name = place_reachable(&passive->local);
	loop_unlock(&passive->fabric->loop);
	return error ? error : address_export(&name, bytes, length);
}

static int start_listening(struct fid_pep *fid)
{
	struct passive *passive = from_fid(&fid->fid);
	int error;

	loop_lock(&passive->fabric->loop);
	error = passive->events ? bind_address(passive) : -FI_ENOEQ;
	if (!error)
		error = passive->listener->listen(passive->listener, passive->backlog);
	passive->listening |= !error;
	loop_unlock(&passive->fabric->loop);
	return error;
}

static int reject(struct fid_pep *fid, struct fid *handle, const void *data, size_t length)
{
	return reject_request(from_fid(&fid->fid)->fabric, handle, data, length);
}

static int bind_passive(struct fid *fid, struct fid *other, uint64_t flags)
{
	struct passive *passive = from_fid(fid);
	int error;

	loop_lock(&passive->fabric->loop);
	error = event_queue_attach(&passive->events, other, passive->fabric);
	loop_unlock(&passive->fabric->loop);
	return error;
}

static int control_passive(struct fid *fid, int command, void *argument)
{
	struct passive *passive = from_fid(fid);

	if (command == CONTROL_FILTER_HOSTS) {
		loop_lock(&passive->fabric->loop);
		passive->filter = *(struct host_filter *)argument;
		loop_unlock(&passive->fabric->loop);
		return 0;
	}
	if (command != FI_BACKLOG)
		return -FI_ENOSYS;
	if (!argument || *(int *)argument <= 0)
		return -FI_EINVAL;
	passive->backlog = *(int *)argument;
	return passive->listening ? start_listening(&passive->fid) : 0;
}

/* A request that the application has read stays valid. */
static int close_passive(struct fid *fid)
{
	struct passive *passive = from_fid(fid);
	struct provider_fabric *fabric = passive->fabric;

	loop_lock(&fabric->loop);
	while (!list_empty(&passive->connections)) {
		struct connection *connection = owner_of(list_pop(&passive->connections), struct connection, in_owner);

		connection->passive = NULL;
		if (connection->state == CONNECTION_ANSWERING ||
		    event_queue_holds(passive->events, &connection->handle))
			connection_close(connection, FI_ECANCELED);
	}
	unbind_address(passive);
	event_queue_detach(passive->events, fid);
	fabric->users--;
	loop_unlock(&fabric->loop);
	fi_freeinfo(passive->info);
	free(passive);
	return 0;
}

static int get_option(struct fid *fid, int level, int name, void *result, size_t *length)
{
	if (level == FI_OPT_ENDPOINT && name == FI_OPT_CM_DATA_SIZE)
		return endpoint_give_option(CONNECTION_DATA_LIMIT, result, length);
	return -FI_ENOPROTOOPT;
}

static int set_option(struct fid *fid, int level, int name, const void *value, size_t length)
{
	return -FI_ENOPROTOOPT;
}

static ssize_t no_cancel(struct fid *fid, void *context)
{
	return -FI_ENOSYS;
}

static struct fi_ops object_ops = OBJECT_OPS(close_passive, bind_passive, control_passive);

/* The calls that are left out take an active endpoint. */
static struct fi_ops_ep option_ops = {
	.size = sizeof(struct fi_ops_ep),
	.cancel = no_cancel,
	.getopt = get_option,
	.setopt = set_option,
};

static struct fi_ops_cm connect_ops = {
	.size = sizeof(struct fi_ops_cm),
	.setname = set_name,
	.getname = get_name,
	.listen = start_listening,
	.reject = reject,
};

int passive_open(struct fid_fabric *fid, struct fi_info *info, struct fid_pep **result, void *context)
{
	struct provider_fabric *fabric = owner_of(fid, struct provider_fabric, fid);
	union inet_address local = { .foreign = { 0 } };
	struct passive *passive;
	int error;

	if (!info || (info->src_addr && !address_import(&local, info->src_addr, info->src_addrlen)))
		return -FI_EINVAL;
	if (!info->src_addr)
		local.any.sa_family = info->addr_format == FI_SOCKADDR_IN6 ? AF_INET6 : AF_INET;
	error = fabric_meet_progress(fabric, info);
	if (error)
		return error;
	passive = calloc(1, sizeof(*passive));
	if (!passive || !(passive->info = info_copy(info, NULL, NULL))) {
		free(passive);
		return -FI_ENOMEM;
	}
	passive->fid = (struct fid_pep){ { FI_CLASS_PEP, context, &object_ops }, &option_ops, &connect_ops };
	passive->fabric = fabric;
	passive->local = local;
	passive->backlog = SOMAXCONN;
	list_init(&passive->connections);
	fabric_hold(fabric, &fabric->users);
	*result = &passive->fid;
	return 0;
}
