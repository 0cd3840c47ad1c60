/* The active endpoint: connecting, accepting and ending. */
#include <stdlib.h>

#include "rstream/base/clock.h"
#include "rstream/provider/provider.h"

static struct rstream_connection *connection_of(struct fid *fid)
{
	return container_of(fid, struct rstream_connection, fid.fid);
}

static int attach(struct rstream_connection *connection, struct carrier *carrier)
{
	if (!connection->events)
		return -FI_ENOEQ;
	if (connection->carrier)
		return -FI_EOPBADSTATE;

	int error = endpoint_open(&connection->endpoint, &carrier->domain, LINK_WINDOW, QUEUE_LIMITS_DEFAULT);

	if (error)
		return error;
	connection->carrier = carrier;
	carrier->users++;
	return 0;
}

static void detach(struct rstream_connection *connection)
{
	endpoint_close(&connection->endpoint);
	carrier_release(connection->fabric, connection->carrier);
	connection->carrier = NULL;
}

static int start_connecting(struct rstream_connection *connection, const void *name)
{
	struct rstream_domain *domain = connection->domain;
	union address peer = connection->peer;
	int error;

	if (name)
		address_parse(&peer, name, address_length(name));
	if (connection->request || (peer.any.sa_family != AF_INET && peer.any.sa_family != AF_INET6))
		return -FI_EINVAL;
	if (!domain->carrier && (error = carrier_open(connection->fabric, domain->info, &domain->carrier)))
		return error;
	if ((error = attach(connection, domain->carrier)))
		return error;
	connection->peer = peer;
	if ((error = endpoint_connect(&connection->endpoint, &peer)))
		detach(connection);
	return error;
}

static int connect_to(struct fid_ep *fid, const void *name, const void *data, size_t length)
{
	struct rstream_connection *connection = connection_of(&fid->fid);

	(void)data, (void)length;
	pthread_mutex_lock(&connection->fabric->lock);
	int error = start_connecting(connection, name);

	pthread_mutex_unlock(&connection->fabric->lock);
	return error;
}

static int start_accepting(struct rstream_connection *connection)
{
	struct rstream_request *request = request_find(connection->fabric, connection->request);
	int error = request ? attach(connection, request->carrier) : -FI_EOPBADSTATE;

	if (error)
		return error;
	if ((error = endpoint_accept(&connection->endpoint, request->core_info, &request->greeting)))
		detach(connection);
	request_free(connection->fabric, request);
	connection->request = NULL;
	return error;
}

static int accept_request(struct fid_ep *fid, const void *data, size_t length)
{
	struct rstream_connection *connection = connection_of(&fid->fid);

	(void)data, (void)length;
	pthread_mutex_lock(&connection->fabric->lock);
	int error = start_accepting(connection);

	pthread_mutex_unlock(&connection->fabric->lock);
	return error;
}

static void say_farewell(struct rstream_connection *connection)
{
	connection->endpoint.window.leaving = true;
	transfer_flush(&connection->endpoint);
}

static int shut_down(struct fid_ep *fid, uint64_t flags)
{
	struct rstream_connection *connection = connection_of(&fid->fid);

	(void)flags;
	pthread_mutex_lock(&connection->fabric->lock);
	int error = connection->carrier ? 0 : -FI_ENOTCONN;

	if (!error)
		say_farewell(connection);
	pthread_mutex_unlock(&connection->fabric->lock);
	return error;
}

static int get_name(struct fid *fid, void *name, size_t *length)
{
	struct rstream_connection *connection = connection_of(fid);

	pthread_mutex_lock(&connection->fabric->lock);
	int error = connection->carrier ? fi_getname(&connection->endpoint.out->fid, name, length) : -FI_EOPBADSTATE;

	pthread_mutex_unlock(&connection->fabric->lock);
	return error;
}

static int get_peer(struct fid_ep *fid, void *name, size_t *length)
{
	return info_copy_address(&connection_of(&fid->fid)->peer, name, length);
}

static int bind_queue(struct fid *fid, struct fid *queue, uint64_t flags)
{
	(void)flags;
	return events_bind(connection_of(fid)->fabric, &connection_of(fid)->events, queue);
}

static int control(struct fid *fid, int command, void *argument)
{
	struct rstream_connection *connection = connection_of(fid);

	if (command == FI_ENABLE)
		return connection->events ? 0 : -FI_ENOEQ;
	return waiter_control(connection->fabric, &connection->waiter, command, argument);
}

/* Closing the core's endpoint discards what is on its way, so this waits for the peer to answer the farewell. */
static void linger(struct rstream_connection *connection)
{
	uint64_t deadline = clock_now() + info_linger();

	say_farewell(connection);
	do
		engine_progress(connection->fabric, true);
	while (connection->endpoint.state == LINK_UP && engine_wait(connection->fabric, &connection->waiter, deadline));
}

static int close_connection(struct fid *fid)
{
	struct rstream_connection *connection = connection_of(fid);
	struct rstream_fabric *fabric = connection->fabric;

	pthread_mutex_lock(&fabric->lock);
	struct rstream_request *unanswered = request_find(fabric, connection->request);

	if (unanswered)
		request_reject(fabric, unanswered);
	if (connection->carrier) {
		linger(connection);
		detach(connection);
	}
	events_unbind(connection->events, fid);
	connection->domain->users--;
	pthread_mutex_unlock(&fabric->lock);
	waiter_close(&connection->waiter);
	free(connection);
	return 0;
}

static struct fi_ops fid_operations = FID_OPERATIONS(close_connection, bind_queue, control);

static struct fi_ops_cm operations = {
	.size = offsetof(struct fi_ops_cm, join),
	.getname = get_name,
	.getpeer = get_peer,
	.connect = connect_to,
	.accept = accept_request,
	.shutdown = shut_down,
	UNSUPPORTED(fi_ops_cm, setname),
	UNSUPPORTED(fi_ops_cm, listen),
	UNSUPPORTED(fi_ops_cm, reject),
};

int connection_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **fid, void *context)
{
	if (!info || !info->ep_attr || info->ep_attr->type != FI_EP_SOCK_STREAM)
		return -FI_EINVAL;

	struct rstream_connection *connection = calloc(1, sizeof *connection);

	if (!connection)
		return -FI_ENOMEM;
	connection->fid = (struct fid_ep){ .fid = { FI_CLASS_EP, context, &fid_operations },
					   .ops = &endpoint_options,
					   .cm = &operations,
					   .msg = &data_operations };
	connection->domain = container_of(domain, struct rstream_domain, fid);
	connection->fabric = connection->domain->fabric;
	connection->request = info->handle;
	address_parse(&connection->peer, info->dest_addr, info->dest_addrlen);
	pthread_mutex_lock(&connection->fabric->lock);
	connection->domain->users++;
	pthread_mutex_unlock(&connection->fabric->lock);
	*fid = &connection->fid;
	return 0;
}
