#include "rxd/session.h"

#include "rxd/flow.h"
#include "util/base/bytes.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>

/* How long closing a fabric waits for bytes to be acknowledged, and for the end of a stream alone. */
#define LINGER_FOR_DATA (2 * SECOND)
#define LINGER_FOR_FINISH (20 * MILLISECOND)

struct rxd_session {
	struct transport_channel channel; /* in use while `link` is on no list */
	struct list link;
	struct rxd_port *port;
	struct rxd_route route;
	struct flow flow;
	struct table_node by_identifier, by_peer_identifier;
	bool knows_peer, closed;
	struct loop_timer timer;
	struct task settle;
};

static struct loop *loop_of(const struct rxd_session *session)
{
	return session->port->network->network.loop;
}

static bool has_channel(const struct rxd_session *session)
{
	return !list_linked(&session->link);
}

static void send_reset(struct rxd_port *port, struct rxd_route *route, uint64_t identifier)
{
	uint8_t header[PACKET_HEADER_SIZE];

	packet_encode(&(struct packet){ .type = PACKET_RESET, .identifier = identifier }, header);
	port->ops->send(port, route, &(struct iovec){ header, sizeof(header) }, 1);
}

static void destroy(struct rxd_session *session)
{
	struct rxd_port *port = session->port;

	table_remove(&port->network->by_identifier, &session->by_identifier);
	if (session->knows_peer)
		table_remove(&port->network->by_peer_identifier, &session->by_peer_identifier);
	list_remove(&session->link);
	task_cancel(&session->settle);
	timer_stop(loop_of(session), &session->timer);
	flow_destroy(&session->flow);
	port->ops->close_route(port, &session->route);
	port_release(port);
	free(session);
}

static void transmit(struct rxd_session *session, uint64_t now)
{
	struct iovec packets[SEND_BATCH];
	uint8_t scratch[FLOW_SCRATCH_SIZE];
	unsigned count;

	do {
		count = flow_output(&session->flow, packets, SEND_BATCH, scratch, now);
		if (count)
			session->port->ops->send(session->port, &session->route, packets, count);
	} while (count == SEND_BATCH);
	flow_narrow(&session->flow, session->route.packet_size);
	session->flow.expecting = has_channel(session) && session->channel.expecting;
	timer_start(loop_of(session), &session->timer, flow_deadline(&session->flow));
}

static bool is_reading(const struct rxd_session *session)
{
	return !has_channel(session) || !session->channel.paused;
}

static void hand_over(struct rxd_session *session, const uint8_t *bytes, size_t length)
{
	if (has_channel(session))
		channel_received(&session->channel, bytes, length);
}

static void read_ready(struct rxd_session *session)
{
	struct segment *segment;

	while (is_reading(session) && (segment = flow_read(&session->flow))) {
		hand_over(session, segment_body(segment), segment->length);
		segment_destroy(&session->port->network->heap, segment);
	}
}

/* A finish means that the peer has closed altogether, so nothing more is owed to it. */
static bool is_over(const struct rxd_session *session)
{
	return session->flow.state == FLOW_FAILED || session->flow.receiver.finished;
}

static void settle(struct task *task)
{
	struct rxd_session *session = owner_of(task, struct rxd_session, settle);
	struct flow *flow = &session->flow;

	read_ready(session);
	transmit(session, loop_now());
	if (!has_channel(session)) {
		if (is_over(session) || (session->closed && sender_idle(&flow->sender)))
			destroy(session);
	} else if (is_over(session) && is_reading(session)) {
		channel_ended(&session->channel, flow_drained(flow) ? 0 : flow->error);
	} else if (flow->blocked) {
		channel_writable(&session->channel);
	}
}

static void schedule(struct rxd_session *session)
{
	task_schedule(loop_of(session), &session->settle);
}

static void expire(struct loop_timer *timer)
{
	struct rxd_session *session = owner_of(timer, struct rxd_session, timer);

	flow_expire(&session->flow, loop_now());
	schedule(session);
}

/* It takes only what goes on the wire now, so a completed send needs more progress only if a packet is lost. */
static ssize_t send_parts(struct transport_channel *channel, const struct iovec *parts, unsigned count)
{
	struct rxd_session *session = owner_of(channel, struct rxd_session, channel);
	struct unsent unsent = { .parts = parts };
	/* One offloaded send at a time, so that the peer can start while the rest is copied. */
	unsigned limit = OFFLOAD_BYTES / session->route.packet_size;
	size_t length;
	bool more;

	if (is_over(session) && channel->paused)
		return session->flow.error ? session->flow.error : -EPIPE;
	if (is_over(session))
		return 0; /* the end is about to be reported */
	for (unsigned i = 0; i < count; i++)
		unsent.length += parts[i].iov_len;
	length = unsent.length;
	do {
		uint64_t now = loop_now();

		more = flow_write(&session->flow, &unsent, limit, now);
		transmit(session, now);
	} while (more && unsent.length);
	return length - unsent.length;
}

static void pause_changed(struct transport_channel *channel)
{
	if (!channel->paused)
		schedule(owner_of(channel, struct rxd_session, channel));
}

static void close_session(struct rxd_session *session)
{
	session->closed = true;
	list_remove(&session->link);
	list_append(&session->port->network->closing, &session->link);
	if (!is_over(session))
		flow_finish(&session->flow, loop_now());
	schedule(session);
}

static void close_channel(struct transport_channel *channel)
{
	close_session(owner_of(channel, struct rxd_session, channel));
}

static const struct channel_ops channel_ops = { send_parts, pause_changed, close_channel, NULL };

/* At the limit, a caller that has never confirmed makes way. */
static bool make_room(struct rxd_network *network)
{
	if (network->by_identifier.count < (size_t)network->settings.peer_limit)
		return true;
	if (list_empty(&network->unconfirmed))
		return false;
	destroy(owner_of(list_pop(&network->unconfirmed), struct rxd_session, link));
	return true;
}

/* The caller starts the flow with `options`, and sees to it that the port counts the session as a user. */
static int create(struct rxd_port *port, const union inet_address *peer, struct flow_options *options,
		  struct rxd_session **result)
{
	struct rxd_network *network = port->network;
	struct rxd_session *session;
	int error;

	if (!make_room(network))
		return -ENOSPC;
	session = calloc(1, sizeof(*session));
	if (!session)
		return -ENOMEM;
	session->channel = (struct transport_channel){ .ops = &channel_ops, .local = port->local, .peer = *peer };
	session->route.peer = *peer;
	error = port->ops->open_route(port, &session->route, &session->channel.local);
	if (error) {
		free(session);
		return error;
	}
	session->route.packet_size = smaller(session->route.packet_size, (size_t)network->settings.packet_size);
	session->port = port;
	session->timer.expired = expire;
	list_init(&session->link);
	task_init(&session->settle, settle);
	*options = (struct flow_options){ { random_identifier(), session->route.packet_size, network->settings.window,
					    session->channel.local },
					  port->capacity,
					  network->settings.retries,
					  &network->heap };
	table_insert(&network->by_identifier, &session->by_identifier, options->greeting.identifier);
	schedule(session);
	*result = session;
	return 0;
}

int session_connect(struct transport_network *network, const union inet_address *local, struct transport_listener *home,
		    const union inet_address *peer, struct transport_channel **channel)
{
	union inet_address anywhere = { .foreign = { .family = peer->any.sa_family } };
	struct flow_options options;
	struct rxd_session *session;
	struct rxd_port *port;
	int error = port_for_call(rxd_network_of(network), local->any.sa_family ? local : &anywhere, home, &port);

	if (error)
		return error;
	error = create(port, peer, &options, &session);
	if (error) {
		port_release(port);
		return error;
	}
	flow_call(&session->flow, &options, loop_now());
	*channel = &session->channel;
	return 0;
}

static struct rxd_session *find_ours(struct rxd_port *port, uint64_t identifier)
{
	struct table_node *node = table_find(&port->network->by_identifier, identifier);
	struct rxd_session *session = node ? owner_of(node, struct rxd_session, by_identifier) : NULL;

	return session && session->port == port ? session : NULL;
}

static struct rxd_session *find_theirs(struct rxd_port *port, uint64_t identifier)
{
	table_for_each(node, &port->network->by_peer_identifier, identifier) {
		struct rxd_session *session = owner_of(node, struct rxd_session, by_peer_identifier);

		if (session->port == port)
			return session;
	}
	return NULL;
}

/* A call that has had no answer is known only by the identifier in its hello. */
static struct rxd_session *find_disowned(struct rxd_port *port, uint64_t identifier)
{
	struct rxd_session *session = find_ours(port, identifier);

	return session && session->flow.state == FLOW_CALLING ? session : find_theirs(port, identifier);
}

static void learn_peer(struct rxd_session *session)
{
	if (session->knows_peer || !session->flow.peer_identifier)
		return;
	session->knows_peer = true;
	table_insert(&session->port->network->by_peer_identifier, &session->by_peer_identifier,
		     session->flow.peer_identifier);
}

static void refuse(struct rxd_port *port, const union inet_address *peer, uint64_t identifier)
{
	struct rxd_route route = { .peer = *peer };

	if (port->ops->open_route(port, &route, NULL))
		return;
	send_reset(port, &route, identifier);
	port->ops->close_route(port, &route);
}

static void take_hello(struct rxd_port *port, const union inet_address *source, const struct packet *hello,
		       uint64_t now)
{
	struct flow_options options;
	struct rxd_greeting greeting;
	struct rxd_session *session;

	if (!greeting_decode(&greeting, hello))
		return;
	session = find_theirs(port, greeting.identifier);
	if (session) {
		flow_input(&session->flow, hello, false, now);
		schedule(session);
		return;
	}
	if (!source)
		source = &greeting.name;
	if (!port->listening || create(port, source, &options, &session)) {
		refuse(port, source, greeting.identifier);
		return;
	}
	port->users++;
	list_append(&port->network->unconfirmed, &session->link);
	flow_answer(&session->flow, &options, hello, &greeting, now);
	learn_peer(session);
}

static void confirm(struct rxd_session *session)
{
	struct rxd_port *port = session->port;

	list_remove(&session->link);
	if (!port->listening || !port->listener.accepted(&port->listener, &session->channel))
		close_session(session);
}

static void take_packet(struct rxd_session *session, const struct packet *packet, uint64_t now)
{
	bool answering = session->flow.state == FLOW_ANSWERING;
	bool direct = flow_input(&session->flow, packet, is_reading(session), now);

	learn_peer(session);
	if (answering && session->flow.state == FLOW_OPEN)
		confirm(session);
	if (direct)
		hand_over(session, packet->body, packet->length);
	read_ready(session);
	schedule(session); /* after any reply, which can carry the acknowledgement */
}

void session_receive(struct rxd_port *port, const union inet_address *source, const uint8_t *bytes, size_t length,
		     uint64_t now)
{
	struct rxd_session *session;
	struct packet packet;

	if (!packet_decode(&packet, bytes, length))
		return;
	if (packet.type == PACKET_HELLO) {
		take_hello(port, source, &packet, now);
		return;
	}
	session = (packet.type == PACKET_RESET ? find_disowned : find_ours)(port, packet.identifier);
	if (session)
		take_packet(session, &packet, now);
	else if (source && packet.type != PACKET_RESET)
		refuse(port, source, packet.identifier);
}

void session_bounced(struct rxd_port *port, const uint8_t *bytes, size_t length)
{
	struct rxd_session *session;
	struct packet packet;

	if (!packet_decode(&packet, bytes, length) || packet.type == PACKET_RESET)
		return;
	session = find_disowned(port, packet.type == PACKET_HELLO ? load64(packet.body) : packet.identifier);
	if (!session)
		return;
	flow_fail(&session->flow, -ECONNRESET);
	schedule(session);
}

static uint64_t linger_time(const struct rxd_network *network)
{
	list_for_each(node, &network->closing) {
		const struct sender *sender = &owner_of(node, struct rxd_session, link)->flow.sender;

		if (sender->next - sender->first > 1)
			return LINGER_FOR_DATA;
	}
	return list_empty(&network->closing) ? 0 : LINGER_FOR_FINISH;
}

void session_init_all(struct rxd_network *network)
{
	heap_init(&network->heap);
	list_init(&network->ports);
	list_init(&network->unconfirmed);
	list_init(&network->closing);
}

void session_close_all(struct transport_network *base)
{
	struct rxd_network *network = rxd_network_of(base);
	struct loop *loop = base->loop;
	struct pollfd activity = { .fd = loop->epoll_fd, .events = POLLIN };
	uint64_t start = loop_now();

	loop_prepare_sleep(loop);
	for (loop_survey(loop); loop_now() - start < linger_time(network); loop_survey(loop))
		poll(&activity, 1, LINGER_FOR_FINISH / MILLISECOND);
	while (!list_empty(&network->closing))
		destroy(owner_of(list_pop(&network->closing), struct rxd_session, link));
	while (!list_empty(&network->unconfirmed))
		destroy(owner_of(list_pop(&network->unconfirmed), struct rxd_session, link));
	loop_run_tasks(loop);
	heap_give(&network->heap, network->buffers);
	heap_close(&network->heap);
}
