/* The life of a connection. */
#include "util/wire/connection.h"

#include "util/provider_controls.h"

/* How long a peer that has connected may take to say what it wants. */
#define PATIENCE (30 * SECOND)

static void do_work(struct task *task)
{
	struct connection *connection = owner_of(task, struct connection, work);

	if (!connection->failure)
		connection_flush(connection);
	if (connection->failure)
		connection_abort(connection, connection->failure);
	else if (connection->state == CONNECTION_REJECTING && list_empty(&connection->sending))
		connection_close(connection, FI_ECANCELED);
}

static void lose_patience(struct loop_timer *timer)
{
	connection_fail(owner_of(timer, struct connection, patience), FI_ETIMEDOUT);
}

static struct connection *create(struct connection_set *set, struct transport_channel *channel, struct list *owner)
{
	struct connection *connection = calloc(1, sizeof(*connection));

	if (!connection)
		return NULL;
	connection->set = set;
	connection->channel = channel;
	connection->peer = channel->peer;
	connection->patience.expired = lose_patience;
	channel->connection = connection;
	task_init(&connection->work, do_work);
	list_init(&connection->held);
	list_init(&connection->sending);
	list_init(&connection->awaiting);
	list_append(&set->members, &connection->in_set);
	list_append(owner, &connection->in_owner);
	connection_init_input(connection);
	return connection;
}

struct connection *connection_answer(struct connection_set *set, struct transport_channel *channel, struct list *owner)
{
	struct connection *connection = create(set, channel, owner);

	if (connection)
		timer_start(set->loop, &connection->patience, loop_now() + PATIENCE);
	return connection;
}

int connection_dial(struct connection_set *set, struct transport_channel *channel, struct list *owner,
		    enum frame_type type, const void *data, size_t length, struct connection **result)
{
	struct connection *connection = create(set, channel, owner);

	if (!connection) {
		channel->ops->close(channel);
		return -FI_ENOMEM;
	}
	if (connection_greet(connection, type, data, length)) {
		connection_close(connection, FI_ECANCELED);
		return -FI_ENOMEM;
	}
	connection->dialled = true;
	connection->state = type == FRAME_CONNECT ? CONNECTION_DIALLING : CONNECTION_OPEN;
	*result = connection;
	return 0;
}

void connection_reject(struct connection *connection, const void *data, size_t length)
{
	connection->state = CONNECTION_REJECTING;
	if (!connection->channel || connection_greet(connection, FRAME_REJECT, data, length))
		connection_close(connection, FI_ECANCELED);
}

void connection_fail(struct connection *connection, int error)
{
	if (!connection->failure)
		connection->failure = error;
	task_schedule(connection->set->loop, &connection->work);
}

void channel_ended(struct transport_channel *channel, int error)
{
	connection_fail(channel->connection, error ? -error : FI_ENOTCONN);
}

void channel_writable(struct transport_channel *channel)
{
	struct connection *connection = channel->connection;

	connection->blocked = false;
	if (!list_empty(&connection->sending))
		task_schedule(connection->set->loop, &connection->work);
}

static void stop(struct connection *connection, int error)
{
	char peer[ADDRESS_TEXT_SIZE];

	if (error != FI_ECANCELED && error != FI_ENOTCONN) {
		address_print(&connection->peer, peer);
		FI_WARN(connection->set->provider, FI_LOG_EP_CTRL, "connection with %s ended: %s\n", peer,
			fi_strerror(error));
	}
	connection->set->callbacks->stopping(connection);
	connection_drop_output(connection, error);
	connection_drop_input(connection, error);
	task_cancel(&connection->work);
	timer_stop(connection->set->loop, &connection->patience);
	if (connection->channel)
		connection->channel->ops->close(connection->channel);
	connection->channel = NULL;
}

void connection_close(struct connection *connection, int error)
{
	stop(connection, error);
	list_remove(&connection->in_set);
	list_remove(&connection->in_owner);
	free(connection);
}

void connection_abort(struct connection *connection, int error)
{
	if (connection->state == CONNECTION_REQUESTED) {
		stop(connection, error); /* fi_accept will tell */
	} else if (connection->set->callbacks->is_held(connection)) {
		stop(connection, error);
		connection->set->callbacks->ended(connection, error);
		connection->state = CONNECTION_ENDED;
	} else {
		connection_close(connection, error);
	}
}

static bool has_ended_in_order(const struct connection *connection)
{
	return connection->failure == FI_ENOTCONN && connection->input.phase == INPUT_HEADER &&
	       !connection->input.header_length;
}

int connection_control(struct connection *connection, int command, void *argument)
{
	struct transport_channel *channel = connection->channel;
	int error;

	if (command == CONTROL_HAS_ENDED_IN_ORDER)
		return has_ended_in_order(connection) ? 0 : -FI_ECONNRESET;
	if (!channel || connection->state != CONNECTION_OPEN)
		return -FI_ENOTCONN;
	if (!channel->ops->control)
		return -FI_ENOSYS;
	error = channel->ops->control(channel, command, argument);
	channel->writes_through |= !error && command == CONTROL_WRITE_THROUGH;
	return error;
}

bool connection_uses_region(const struct connection *connection, const struct region *region)
{
	list_for_each(node, &connection->sending)
		if (grant_covers(&owner_of(node, struct operation, link)->grant, region))
			return true;
	return grant_covers(&connection->input.grant, region);
}

static bool any_posted_by(const struct list *operations, const struct provider_endpoint *context)
{
	list_for_each(node, operations)
		if (owner_of(node, struct operation, link)->notice.endpoint == context)
			return true;
	return false;
}

bool connection_serves(const struct connection *connection, const struct provider_endpoint *context)
{
	return connection->input.receiver == context || any_posted_by(&connection->held, context) ||
	       any_posted_by(&connection->sending, context) || any_posted_by(&connection->awaiting, context);
}
