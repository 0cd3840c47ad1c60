#include "rstream/link/fabric/fabric.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <string.h>
#include <sys/epoll.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/log.h"
#include "rstream/base/sys.h"
#include "rstream/link/fabric/endpoint.h"
#include "rstream/link/fabric/opener.h"
#include "rstream/link/fabric/port.h"

enum { OWNER_BATCH = 64, EVENT_BATCH = 64 };
/* Of one transport and address. Each costs descriptors, and a look at every turn of a spinning thread. */
enum { MOST_PORTS = 8 };

static const uint64_t SHORTEST_POLL = 50 * MICROSECOND, LONGEST_POLL = 4 * MILLISECOND;

_Static_assert((int)FABRIC_TOKEN_SIZE == (int)GREETING_TOKEN_SIZE, "the greeting carries a proof");

struct fabric_link {
	struct endpoint endpoint; /* first, so that a leak checker finds a pointer to the start */
	struct link link;
	struct port *port;
	struct link_owner *owner;
	union address peer;
	bool listens;
	struct fabric_link *next_closed;
};

static struct fabric {
	struct lock connecting;
	_Atomic int wait_set;
	_Atomic uint64_t locked_memory;
	_Atomic bool halted;
} fabric = { .connecting = LOCK_OF(RANK_CONNECTING), .wait_set = -1 };

void (*fabric_call_service)(void);

static struct fabric_link *fabric_link_of(struct link *link)
{
	return container_of(link, struct fabric_link, link);
}

static void enter(struct link *link)
{
	port_enter(fabric_link_of(link)->port);
}

static void leave(struct link *link)
{
	port_leave(fabric_link_of(link)->port);
}

static void call_service(void)
{
	if (fabric_call_service)
		fabric_call_service();
}

/* Our sockets provider has no destructor to fear, and what is written while the process exits must still leave. */
static bool is_halted(const struct endpoint *endpoint)
{
	return fabric.halted && !endpoint->own.one_way;
}

/* A thread that is already asleep has to hear of a post that failed, or that must be tried again. */
static void flush(struct endpoint *endpoint)
{
	bool was_refused = endpoint->is_refused;

	if (unlikely(is_halted(endpoint)))
		return;
	transfer_flush(endpoint);
	if (unlikely((endpoint->is_refused && !was_refused) || (endpoint->error && endpoint->is_changed)))
		call_service();
}

static void refresh_state(struct link *link)
{
	struct endpoint *endpoint = &fabric_link_of(link)->endpoint;
	enum link_state state = load_acquire(&endpoint->state);

	if (likely(state <= link->state))
		return;
	link->state = state;
	if (state > LINK_UP) {
		link->failure = opener_reason(endpoint->domain, endpoint->error);
		link->durable = endpoint->ended_in_order;
	}
}

static void refresh_tx(struct link *link)
{
	refresh_state(link);
	link->acked = load_acquire(&fabric_link_of(link)->endpoint.acked);
}

static void refresh_rx(struct link *link)
{
	refresh_state(link);
	link->received = load_acquire(&fabric_link_of(link)->endpoint.received);
}

static bool publish(struct link *link, size_t length)
{
	struct endpoint *endpoint = &fabric_link_of(link)->endpoint;

	if (load_relaxed(&endpoint->state) != LINK_UP)
		return false;
	enter(link);
	endpoint->window.written = link->written += length;
	endpoint->more = endpoint->own.one_way;
	flush(endpoint);
	endpoint->more = false;
	leave(link);
	return true;
}

static void control_output(struct link *link, int command)
{
	struct endpoint *endpoint = &fabric_link_of(link)->endpoint;

	if (!endpoint->own.one_way)
		return;
	enter(link);
	if (endpoint->out)
		fi_control(&endpoint->out->fid, command, NULL);
	leave(link);
}

void fabric_push(struct link *link)
{
	control_output(link, CONTROL_PUSH);
}

void fabric_revoke_durability(struct link *link)
{
	control_output(link, CONTROL_NEVER_END_IN_ORDER);
}

bool fabric_room(struct link *link, struct kernel_room *room)
{
	struct endpoint *endpoint = &fabric_link_of(link)->endpoint;

	enter(link);
	bool sends = !is_halted(endpoint) && transfer_measure_room(endpoint, room);

	leave(link);
	return sends;
}

bool fabric_cannot_send(struct link *link)
{
	return load_relaxed(&fabric_link_of(link)->endpoint.cannot_send);
}

void fabric_watch_room(struct link *link, bool wanted)
{
	enter(link);
	transfer_watch_room(&fabric_link_of(link)->endpoint, wanted);
	if (wanted)
		call_service();
	leave(link);
}

static bool release(struct link *link, size_t length)
{
	struct endpoint *endpoint = &fabric_link_of(link)->endpoint;

	store_release(&endpoint->consumed, link->consumed += length);
	if (window_bytes_are_due(link->window, link->consumed - load_acquire(&endpoint->credited))) {
		enter(link);
		flush(endpoint);
		leave(link);
	}
	return true;
}

/* This may run in a signal handler, so the service thread does the freeing. */
static void close_link(struct link *link)
{
	struct fabric_link *self = fabric_link_of(link);
	struct port *port = self->port;

	port_enter(port);
	transfer_abandon(&self->endpoint);
	self->next_closed = port->closed;
	port->closed = self;
	call_service();
	port_leave(port);
}

static const struct link_ops operations = {
	.publish = publish,
	.release = release,
	.refresh_tx = refresh_tx,
	.refresh_rx = refresh_rx,
	.close = close_link,
};

static enum fabric_rings rings_of(const struct domain *domain)
{
	if (domain->connectionless)
		return RINGS_BEHIND_SLOTS;
	return domain->pins_memory ? RINGS_LOCKED : RINGS_PLAIN;
}

static uint64_t locked_by(const struct fabric_link *self)
{
	return rings_of(self->endpoint.domain) == RINGS_LOCKED ? 2 * (uint64_t)self->link.window : 0;
}

static void destroy_link(struct fabric_link *self)
{
	const struct domain *domain = self->endpoint.domain;

	fabric.locked_memory -= locked_by(self);
	endpoint_close(&self->endpoint);
	self->port->is_used = domain->endpoint_count;
	domain->library.free(self);
}

static struct port *find_port(const struct transport *transport, const struct tuple *anchor)
{
	union address local = address_from(&anchor->local, anchor->scope, 0);

	return port_find(transport, &local, &(unsigned){ 0 });
}

static bool open_wait_set(void)
{
	if (fabric.wait_set < 0) {
		int set = HIDDEN(sys(epoll_create1, EPOLL_CLOEXEC));

		fabric.wait_set = set < 0 ? -1 : set;
	}
	return fabric.wait_set >= 0;
}

static bool is_open(const struct port *port)
{
	return port->domain && !fabric.halted;
}

static bool free_closed_links(struct port *port)
{
	bool any = port->closed;

	for (struct fabric_link *self; (self = port->closed); destroy_link(self))
		port->closed = self->next_closed;
	return any;
}

static void close_if_unused(struct port *port)
{
	port_enter(port);
	if (is_open(port)) {
		free_closed_links(port);
		if (!port->is_used)
			port_close(port);
	}
	port_leave(port);
}

/* A domain without links hears nothing of its device's removal. */
static void follow_devices(void)
{
	bool in_use = false;

	for_each_port(port) {
		if (!port->domain || !opener_uses_libfabric(&port->transport))
			continue;
		close_if_unused(port);
		in_use |= port->domain != NULL;
	}
	if (!in_use)
		opener_start_afresh();
}

enum reason fabric_prepare(const struct transport *transport, const struct tuple *anchor)
{
	union address local = address_from(&anchor->local, anchor->scope, 0);

	if (opener_uses_libfabric(transport) && opener_is_out_of_date())
		follow_devices();

	struct port *port = find_port(transport, anchor);

	if (port)
		return REASON_NONE;
	return open_wait_set() ? port_open(transport, &local, fabric.wait_set, false, &port) : REASON_DESCRIPTORS;
}

/* Our own providers serve all links with one descriptor. Some polled ones give every caller the same domain. */
static bool can_have_more(const struct domain *domain)
{
	return !domain->library.bundled && !domain->polled;
}

/* The lower half of the side ports is left to first ports, whose links have nowhere else to go. */
static int listen_further(struct domain *domain)
{
	unsigned middle = (settings.side_port_first + settings.side_port_last) / 2 + 1;

	return middle > settings.side_port_last ? -FI_EADDRINUSE
						: domain_listen(domain, middle, settings.side_port_last);
}

void fabric_prepare_apart(const struct transport *transport, const struct tuple *anchor, bool listens)
{
	union address local = address_from(&anchor->local, anchor->scope, 0);
	unsigned count;
	struct port *port = port_find(transport, &local, &count);

	if (!port || !port->is_used || count >= MOST_PORTS || !can_have_more(port->domain) || fabric.halted ||
	    port_open(transport, &local, fabric.wait_set, true, &port))
		return;
	port_enter(port);
	if (listens && !fabric.halted && !port->domain->connectionless && listen_further(port->domain))
		port_close(port);
	/* It closes the port, should no link come. */
	call_service();
	port_leave(port);
}

enum fabric_rings fabric_rings_of(const struct transport *transport, const struct tuple *anchor)
{
	const struct port *port = find_port(transport, anchor);

	return port ? rings_of(port->domain) : RINGS_LOCKED;
}

uint64_t fabric_locked_memory(void)
{
	return fabric.locked_memory;
}

/* Only a port is ever told, so a peer cannot send us anywhere but to the anchor's host. */
static union address peer_address(const struct port *port, const struct tuple *anchor)
{
	bool on_other_address = !address_same_host(&port->domain->local, &port->local);

	return on_other_address ? port->domain->local : address_from(&anchor->peer, anchor->scope, 0);
}

static struct fabric_link *create_link(struct port *port, const struct link_spec *request, enum reason *why)
{
	struct domain *domain = fabric.halted ? NULL : port->domain;
	struct fabric_link *self = domain ? domain->library.calloc(1, sizeof *self) : NULL;

	if (!self) {
		*why = domain ? REASON_MEMORY : REASON_NO_PROVIDER;
		return NULL;
	}
	if ((*why = opener_reason(domain, endpoint_open(&self->endpoint, domain, request->window,
							request->limits ? *request->limits : QUEUE_LIMITS_DEFAULT)))) {
		domain->library.free(self);
		return NULL;
	}
	endpoint_serve_trunk(&self->endpoint);
	self->owner = request->owner;
	self->port = port;
	self->peer = peer_address(port, request->anchor);
	self->link = (struct link){
		.ops = &operations,
		.tx_ring = self->endpoint.rings->tx,
		.rx_ring = self->endpoint.rings->rx,
		.tx_size = request->window,
		.rx_size = request->window,
		.window = request->window,
		.state = LINK_CONNECTING,
		.durable = self->endpoint.own.one_way,
	};
	port->is_used = true;
	fabric.locked_memory += locked_by(self);
	return self;
}

struct link *fabric_open(const struct link_spec *request, const struct link_proofs *proofs, enum reason *why)
{
	struct port *port = find_port(request->transport, request->anchor);

	if (!port) {
		*why = REASON_NO_PROVIDER;
		return NULL;
	}
	port_enter(port);

	struct fabric_link *self = create_link(port, request, why);

	if (self)
		self->endpoint.proofs = *proofs;
	port_leave(port);
	return self ? &self->link : NULL;
}

static enum reason explain(const struct fabric_link *self, int error)
{
	if (error)
		log_trace(NULL, "libfabric could not start a link: error %d", -error);
	return opener_reason(self->endpoint.domain, error);
}

static bool expects_host(struct endpoint *endpoint, const union address *host)
{
	const struct fabric_link *self = container_of(endpoint, struct fabric_link, endpoint);

	return self->listens && endpoint->state == LINK_CONNECTING && (!host || address_same_host(&self->peer, host));
}

static bool admits_host(void *context, const struct sockaddr *peer)
{
	struct domain *domain = context;
	struct endpoint *endpoint;
	union address host;

	if (!address_parse(&host, peer, peer->sa_family == AF_INET ? sizeof host.v4 : sizeof host.v6))
		return false;
	TAILQ_FOREACH(endpoint, &domain->endpoints, in_domain)
		if (expects_host(endpoint, &host))
			break;
	return endpoint;
}

static int start_listening(struct endpoint *endpoint)
{
	if (endpoint->domain->connectionless)
		return endpoint_take_name(endpoint, settings.side_port_first, settings.side_port_last);
	return domain_listen(endpoint->domain, settings.side_port_first, settings.side_port_last);
}

enum reason fabric_listen(struct link *link, uint16_t *port)
{
	struct fabric_link *self = fabric_link_of(link);
	struct domain *domain = self->endpoint.domain;

	enter(link);
	self->listens = self->endpoint.accepted = true;

	int error = fabric.halted ? -ECANCELED : start_listening(&self->endpoint);

	if (!error && domain->library.bundled)
		error = fi_control(&domain->passive->fid, CONTROL_FILTER_HOSTS,
				   &(struct host_filter){ admits_host, domain });
	*port = domain->connectionless ? 0 : address_port(&domain->local);
	leave(link);
	return explain(self, error);
}

/* Not inside the port, which other links may need meanwhile. Our own providers neither wait here nor lock. */
static int resolve(struct fabric_link *self)
{
	if (self->endpoint.domain->library.bundled)
		return 0;
	lock(&fabric.connecting);

	int error = fabric.halted ? -ECANCELED : endpoint_resolve(&self->endpoint, &self->peer);

	unlock(&fabric.connecting);
	return error;
}

enum reason fabric_connect(struct link *link, uint16_t port)
{
	struct fabric_link *self = fabric_link_of(link);

	if (self->endpoint.domain->connectionless)
		return explain(self, -ENETUNREACH);
	address_set_port(&self->peer, port);

	int error = resolve(self);

	enter(link);
	if (!error)
		error = fabric.halted ? -ECANCELED : endpoint_connect(&self->endpoint, &self->peer);
	leave(link);
	return explain(self, error);
}

void fabric_write_card(struct link *link, struct card *card)
{
	const struct rdm *rdm = fabric_link_of(link)->endpoint.rdm;

	if (!rdm)
		return;
	rdm_write_card(rdm, card);
	card->window_bits = __builtin_ctz(link->window);
}

enum reason fabric_meet(struct link *link, const struct card *card)
{
	struct fabric_link *self = fabric_link_of(link);

	if (!self->endpoint.domain->connectionless)
		return explain(self, -ENETUNREACH);
	enter(link);

	int error = fabric.halted ? -ECANCELED : endpoint_meet_card(&self->endpoint, card, &self->peer);

	call_service();
	leave(link);
	return explain(self, error);
}

/* Not every provider says who asks. */
static struct endpoint *find_invited(struct domain *domain, const struct fi_info *request,
				     const struct greeting *greeting)
{
	struct endpoint *endpoint;
	union address host;
	bool known = address_parse(&host, request->dest_addr, request->dest_addrlen);

	TAILQ_FOREACH(endpoint, &domain->endpoints, in_domain)
		if (expects_host(endpoint, known ? &host : NULL) && endpoint_awaits(endpoint, greeting))
			break;
	return endpoint;
}

static void answer_request(struct domain *domain, const struct domain_event *event)
{
	struct greeting greeting;
	struct endpoint *endpoint = greeting_decode(&greeting, event->data, event->length)
					    ? NULL
					    : find_invited(domain, event->request, &greeting);

	if (endpoint)
		endpoint_accept(endpoint, event->request, &greeting);
	else
		fi_reject(domain->passive, event->request->handle, NULL, 0);
	domain->library.freeinfo(event->request);
}

static bool serve_events(struct domain *domain)
{
	struct domain_event event;
	int count = 0;

	for (; count < EVENT_BATCH && domain_next_event(domain, &event); count++) {
		if (event.kind == DOMAIN_REQUEST)
			answer_request(domain, &event);
		else
			endpoint_dispatch(domain, &event);
	}
	return count;
}

static bool serve_connections(struct port *port)
{
	bool happened = serve_events(port->domain);

	happened |= free_closed_links(port);
	if (!port->is_used && (port->is_further || port->domain->broken))
		port_close(port);
	return happened;
}

static size_t take_owners(struct port *port, struct link_owner *owners[OWNER_BATCH])
{
	struct endpoint *endpoint;
	size_t count = 0;

	while (is_open(port) && count < OWNER_BATCH && (endpoint = transfer_next_changed(port->domain)))
		owners[count++] = container_of(endpoint, struct fabric_link, endpoint)->owner;
	return count;
}

/* Inside the port, which it leaves. */
static bool progress_port(struct port *port, bool connections)
{
	struct link_owner *owners[OWNER_BATCH];
	bool happened = connections && is_open(port) && serve_connections(port);

	happened |= is_open(port) && transfer_progress(port->domain);
	for (;;) {
		size_t count = take_owners(port, owners);

		port_leave(port);
		for (size_t i = 0; i < count; i++)
			owners[i]->changed(owners[i]);
		happened |= count > 0;
		if (count < OWNER_BATCH)
			return happened;
		port_enter(port);
	}
}

/* A program's thread passes by a port that another is using, since its own link may be on the next. */
bool fabric_progress(bool connections)
{
	bool happened = false, waits = connections || load_relaxed(&all_ports.open) == 1;

	for_each_port(port) {
		/* A domain without links costs a spinning thread nothing. */
		if (!connections && !load_relaxed(&port->is_used))
			continue;
		if (waits)
			port_enter(port);
		if (waits || port_try_enter(port))
			happened |= progress_port(port, connections);
	}
	return happened;
}

/* Other links may share the queue, and the next fabric_progress sees to them. */
void fabric_drain(struct link *link)
{
	struct endpoint *endpoint = &fabric_link_of(link)->endpoint;

	enter(link);
	if (!fabric.halted && endpoint->queue) {
		transfer_drain(endpoint->domain, endpoint->queue);
		call_service();
	}
	leave(link);
}

int fabric_wait_fd(void)
{
	return fabric.wait_set;
}

/* Polling delays a message by an eighth of the silence before it, within limits. */
static uint64_t longest_sleep(struct port *port)
{
	struct domain *domain = port->domain;

	if (!TAILQ_EMPTY(&domain->changed) || !domain_may_sleep(domain))
		return 0;

	uint64_t longest = TAILQ_EMPTY(&domain->refused) ? NEVER : MILLISECOND;

	if (!domain->polled || !domain->endpoint_count)
		return longest;

	uint64_t now = clock_now();

	if (domain->was_busy)
		port->last_busy = now;
	domain->was_busy = false;
	return least(least(longest, LONGEST_POLL), most((now - port->last_busy) / 8, SHORTEST_POLL));
}

uint64_t fabric_may_sleep(void)
{
	uint64_t longest = NEVER;

	for_each_port(port) {
		port_enter(port);

		uint64_t own = longest && is_open(port) ? longest_sleep(port) : NEVER;

		port_leave(port);
		longest = least(longest, own);
	}
	return longest;
}

void fabric_shut_down(void)
{
	for_each_port(port)
		close_if_unused(port);
	if (!all_ports.open)
		hidden_close(&(int){ atomic_exchange(&fabric.wait_set, -1) });
}

/* Whoever is inside libfabric has left it when this returns, and the next one sees `halted`. */
void fabric_halt(void)
{
	lock(&fabric.connecting);
	if (all_ports.open)
		fabric.halted = true;
	unlock(&fabric.connecting);
	for_each_port(port) {
		port_enter(port);
		port_leave(port);
	}
}

void fabric_unload(void)
{
	if (!all_ports.open)
		opener_unload();
}

void fabric_forget(void)
{
	ports_forget();
	fabric = (struct fabric){ .connecting = LOCK_OF(RANK_CONNECTING), .wait_set = -1 };
	opener_forget();
}
