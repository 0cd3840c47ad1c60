/* Names, and the connection calls of a MSG endpoint. */
#include "util/api/endpoint.h"
#include "util/api/event_queue.h"
#include "util/api/object.h"

int endpoint_dial(struct provider_endpoint *endpoint, struct transport_channel *channel, enum frame_type type,
		  const void *data, size_t length, struct connection **result)
{
	int error = connection_dial(&endpoint->domain->fabric->connections, channel, &endpoint->connections, type, data,
				    length, result);

	if (!error)
		(*result)->endpoint = endpoint;
	return error;
}

static struct provider_endpoint *owner_behind(struct fid *fid)
{
	return owner_of(fid, struct provider_endpoint, fid.fid)->real->owner;
}

static int set_name(struct fid *fid, void *bytes, size_t length)
{
	struct provider_endpoint *endpoint = owner_behind(fid);
	union inet_address address;
	int error = address_import(&address, bytes, length) ? 0 : -FI_EINVAL;

	loop_lock(endpoint_loop(endpoint));
	if (endpoint->connection || endpoint->listener || endpoint->mailbox)
		error = -FI_EOPBADSTATE;
	if (!error) {
		endpoint->local = address;
		error = peers_bind(endpoint);
	}
	loop_unlock(endpoint_loop(endpoint));
	return error;
}

static int get_name(struct fid *fid, void *bytes, size_t *length)
{
	struct provider_endpoint *endpoint = owner_behind(fid);
	int error;

	loop_lock(endpoint_loop(endpoint));
	error = peers_bind(endpoint);
	if (!error)
		error = address_export(&endpoint->local, bytes, length);
	loop_unlock(endpoint_loop(endpoint));
	return error;
}

static int get_peer(struct fid_ep *fid, void *bytes, size_t *length)
{
	struct provider_endpoint *endpoint = owner_behind(&fid->fid);
	int error;

	loop_lock(endpoint_loop(endpoint));
	error = endpoint->connection ? address_export(&endpoint->connection->peer, bytes, length) : -FI_ENOTCONN;
	loop_unlock(endpoint_loop(endpoint));
	return error;
}

static int start_connecting(struct provider_endpoint *endpoint, const void *bytes, const void *data, size_t length)
{
	struct provider_fabric *fabric = endpoint->domain->fabric;
	struct connection *connection;
	struct transport_channel *channel;
	int error;

	if (endpoint->connection)
		return -FI_EISCONN;
	if (bytes ? !address_import(&endpoint->peer, bytes, sizeof(union inet_address)) : !endpoint->peer.any.sa_family)
		return -FI_EINVAL;
	error = endpoint_enable(endpoint);
	if (!error)
		error = fabric->transport->connect(fabric->network, &endpoint->local, NULL, &endpoint->peer, &channel);
	if (!error)
		error = endpoint_dial(endpoint, channel, FRAME_CONNECT, data, length, &connection);
	if (error)
		return error;
	endpoint->connection = connection;
	endpoint->local = channel->local;
	return 0;
}

/* Connection data beyond the limit is cut off, as fi_cm(3) says. */
static int connect_endpoint(struct fid_ep *fid, const void *address, const void *data, size_t length)
{
	struct provider_endpoint *endpoint = owner_behind(&fid->fid);
	int error;

	if (endpoint->type != FI_EP_MSG)
		return -FI_ENOSYS;
	loop_lock(endpoint_loop(endpoint));
	error = start_connecting(endpoint, address, data, length);
	loop_unlock(endpoint_loop(endpoint));
	return error;
}

static int accept_request(struct provider_endpoint *endpoint, const void *data, size_t length)
{
	struct connection *connection = endpoint->connection;
	int error;

	if (!connection || connection->state != CONNECTION_REQUESTED)
		return -FI_EOPBADSTATE;
	error = endpoint_enable(endpoint);
	if (error)
		return error;
	if (!connection->channel) {
		connection->state = CONNECTION_DIALLING; /* so that the failure is reported like a client's */
		connection_abort(connection, FI_ECONNABORTED);
		return 0;
	}
	error = connection_greet(connection, FRAME_ACCEPT, data, length);
	if (error)
		return error;
	connection->state = CONNECTION_OPEN;
	return event_report_connection(endpoint->events, FI_CONNECTED, &endpoint->fid.fid, NULL, NULL, 0);
}

static int accept_endpoint(struct fid_ep *fid, const void *data, size_t length)
{
	struct provider_endpoint *endpoint = owner_behind(&fid->fid);
	int error;

	loop_lock(endpoint_loop(endpoint));
	error = accept_request(endpoint, data, length);
	loop_unlock(endpoint_loop(endpoint));
	return error;
}

static int shut_down(struct fid_ep *fid, uint64_t flags)
{
	struct provider_endpoint *endpoint = owner_behind(&fid->fid);
	int error = 0;

	if (endpoint->type != FI_EP_MSG)
		return -FI_ENOSYS;
	loop_lock(endpoint_loop(endpoint));
	loop_run_tasks(endpoint_loop(endpoint));
	if (endpoint->connection)
		connection_abort(endpoint->connection, FI_ECANCELED);
	else
		error = -FI_ENOTCONN;
	loop_unlock(endpoint_loop(endpoint));
	return error;
}

static int no_listen(struct fid_pep *fid)
{
	return -FI_ENOSYS;
}

static int no_reject(struct fid_pep *fid, struct fid *handle, const void *data, size_t length)
{
	return -FI_ENOSYS;
}

struct fi_ops_cm endpoint_connect_ops = {
	.size = sizeof(struct fi_ops_cm),
	.setname = set_name,
	.getname = get_name,
	.getpeer = get_peer,
	.connect = connect_endpoint,
	.listen = no_listen,
	.accept = accept_endpoint,
	.reject = no_reject,
	.shutdown = shut_down,
};
