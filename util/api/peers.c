#include "util/api/address_vector.h"
#include "util/api/request.h"
#include "util/wire/connection.h"
#include "util/wire/place.h"

static struct connection *find_connection(struct provider_endpoint *endpoint, const union inet_address *peer)
{
	table_for_each(node, &endpoint->peers, address_hash(peer)) {
		struct connection *connection = owner_of(node, struct connection, in_peers);

		if (address_equal(&connection->peer, peer))
			return connection;
	}
	return NULL;
}

static void remember(struct connection *connection)
{
	table_insert(&connection->endpoint->peers, &connection->in_peers, address_hash(&connection->peer));
	connection->mapped = true;
}

void peers_forget(struct connection *connection)
{
	if (connection->mapped)
		table_remove(&connection->endpoint->peers, &connection->in_peers);
	connection->mapped = false;
}

int peers_connection(struct provider_endpoint *endpoint, const union inet_address *peer, struct connection **connection)
{
	struct provider_fabric *fabric = endpoint->domain->fabric;
	union inet_address from = endpoint->listener->local;
	uint8_t name[ADDRESS_WIRE_SIZE];
	struct transport_channel *channel;
	int error;

	*connection = find_connection(endpoint, peer);
	if (*connection)
		return 0;
	address_set_port(&from, 0);
	address_encode(&endpoint->local, name);
	error = fabric->transport->connect(fabric->network, &from, endpoint->listener, peer, &channel);
	if (!error)
		error = endpoint_dial(endpoint, channel, FRAME_JOIN, name, sizeof(name), connection);
	if (!error)
		remember(*connection);
	return error;
}

/*
 * Two ends that dial each other at once keep both connections, and each sends on its own. A peer that dials again has
 * lost its last connection, so the new one replaces that. Nothing is sent to a host that only claims the name.
 */
bool peers_join(struct connection *connection, const uint8_t name[ADDRESS_WIRE_SIZE])
{
	const union inet_address *seen = &connection->channel->peer;
	struct connection *known;

	if (!address_decode(&connection->peer, name))
		return false;
	if (connection->peer.any.sa_family == AF_INET6 && seen->any.sa_family == AF_INET6)
		connection->peer.v6.sin6_scope_id = seen->v6.sin6_scope_id;
	connection->state = CONNECTION_OPEN;
	known = find_connection(connection->endpoint, &connection->peer);
	if (!address_same_host(&connection->peer, seen) || (known && known->dialled))
		return true;
	if (known)
		peers_forget(known);
	remember(connection);
	return true;
}

static bool take_channel(struct transport_listener *listener, struct transport_channel *channel)
{
	struct provider_endpoint *endpoint = listener->owner;
	struct connection *connection =
		connection_answer(&endpoint->domain->fabric->connections, channel, &endpoint->connections);

	if (connection)
		connection->endpoint = endpoint;
	return connection;
}

static int open_socket(struct provider_endpoint *endpoint, const union inet_address *local)
{
	struct provider_fabric *fabric = endpoint->domain->fabric;
	int error;

	if (endpoint->type == FI_EP_DGRAM) {
		error = fabric->transport->open_mailbox(fabric->network, local, &endpoint->mailbox);
		if (error)
			return error;
		endpoint->mailbox->owner = endpoint;
		endpoint->mailbox->received = datagram_receive;
		endpoint->local = place_reachable(&endpoint->mailbox->local);
		return 0;
	}
	error = fabric->transport->bind(fabric->network, local, &endpoint->listener);
	if (error)
		return error;
	endpoint->listener->owner = endpoint;
	endpoint->listener->accepted = take_channel;
	endpoint->local = place_reachable(&endpoint->listener->local);
	return 0;
}

int peers_bind(struct provider_endpoint *endpoint)
{
	union inet_address local = endpoint->local;

	if ((endpoint->type != FI_EP_RDM && endpoint->type != FI_EP_DGRAM) || endpoint->listener || endpoint->mailbox)
		return 0;
	if (!local.any.sa_family)
		local.any.sa_family = endpoint->domain->address_format == FI_SOCKADDR_IN6 ? AF_INET6 : AF_INET;
	return open_socket(endpoint, &local);
}

int peers_start(struct provider_endpoint *endpoint)
{
	int error = peers_bind(endpoint);

	return error || !endpoint->listener ? error : endpoint->listener->listen(endpoint->listener, SOMAXCONN);
}

void peers_stop(struct provider_endpoint *endpoint)
{
	while (!list_empty(&endpoint->connections))
		connection_close(owner_of(list_pop(&endpoint->connections), struct connection, in_owner), FI_ECANCELED);
	if (endpoint->listener)
		endpoint->listener->close(endpoint->listener);
	if (endpoint->mailbox)
		endpoint->mailbox->close(endpoint->mailbox);
}

fi_addr_t endpoint_source(const struct provider_endpoint *receiver, const union inet_address *source)
{
	struct address_vector *vector = receiver->owner->vector;

	return receiver->caps & FI_SOURCE && vector ? address_store_find(&vector->store, source) : FI_ADDR_NOTAVAIL;
}
