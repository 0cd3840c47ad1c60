#include "rstream/link/fabric/fabric.h"

#include <pthread.h>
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

enum { OWNER_BATCH = 64, EVENT_BATCH = 64 };

static const uint64_t SHORTEST_POLL = 50 * MICROSECOND, LONGEST_POLL = 4 * MILLISECOND;

_Static_assert((int)FABRIC_TOKEN_SIZE == (int)GREETING_TOKEN_SIZE, "the greeting carries a proof");

struct fabric_link {
	struct endpoint endpoint; /* first, so that a leak checker finds a pointer to the start */
	struct link link;
	struct link_owner *owner;
	union address peer;
	bool listens;
	struct fabric_link *next_closed;
};

/* A transport, opened for one local address. */
struct port {
	struct domain domain; /* first, for opener_create */
	struct port *next;
	struct transport transport;
	union address local;
	uint64_t last_busy; /* if its domain is polled */
};

/* Only the service thread changes the list of ports, so it alone may read it without the lock. */
static struct fabric {
	struct lock lock;
	int cancellation; /* the state that the lock's holder had */
	struct port *ports;
	struct fabric_link *closed;
	_Atomic int wait_set;
	bool halted;
} fabric = { .lock = LOCK_OF(RANK_FABRIC), .wait_set = -1 };

void (*fabric_call_service)(void);

/* Providers make libc calls that are cancellation points, and a thread must not end inside one. */
static void enter_fabric(void)
{
	lock(&fabric.lock);
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &fabric.cancellation);
}

static void leave_fabric(void)
{
	pthread_setcancelstate(fabric.cancellation, NULL);
	unlock(&fabric.lock);
}

static struct fabric_link *fabric_link_of(struct link *link)
{
	return container_of(link, struct fabric_link, link);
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
	enter_fabric();
	endpoint->window.written = link->written += length;
	endpoint->more = endpoint->own.one_way;
	flush(endpoint);
	endpoint->more = false;
	leave_fabric();
	return true;
}

static void control_output(struct link *link, int command)
{
	struct endpoint *endpoint = &fabric_link_of(link)->endpoint;

	if (!endpoint->own.one_way)
		return;
	enter_fabric();
	if (endpoint->out)
		fi_control(&endpoint->out->fid, command, NULL);
	leave_fabric();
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

	enter_fabric();
	bool sends = !is_halted(endpoint) && transfer_measure_room(endpoint, room);

	leave_fabric();
	return sends;
}

bool fabric_cannot_send(struct link *link)
{
	return load_relaxed(&fabric_link_of(link)->endpoint.cannot_send);
}

void fabric_watch_room(struct link *link, bool wanted)
{
	enter_fabric();
	transfer_watch_room(&fabric_link_of(link)->endpoint, wanted);
	if (wanted)
		call_service();
	leave_fabric();
}

static bool release(struct link *link, size_t length)
{
	struct endpoint *endpoint = &fabric_link_of(link)->endpoint;

	store_release(&endpoint->consumed, link->consumed += length);
	if (window_bytes_are_due(link->window, link->consumed - load_acquire(&endpoint->credited))) {
		enter_fabric();
		flush(endpoint);
		leave_fabric();
	}
	return true;
}

/* This may run in a signal handler, so the service thread does the freeing. */
static void close_link(struct link *link)
{
	struct fabric_link *self = fabric_link_of(link);

	enter_fabric();
	transfer_abandon(&self->endpoint);
	self->next_closed = fabric.closed;
	fabric.closed = self;
	call_service();
	leave_fabric();
}

static const struct link_ops operations = {
	.publish = publish,
	.release = release,
	.refresh_tx = refresh_tx,
	.refresh_rx = refresh_rx,
	.close = close_link,
};

static void destroy_link(struct fabric_link *self)
{
	const struct domain *domain = self->endpoint.domain;

	endpoint_close(&self->endpoint);
	domain->library.free(self);
}

static struct domain *find_domain(const struct transport *transport, const struct tuple *anchor)
{
	union address local = address_from(&anchor->local, anchor->scope, 0);
	struct domain *found = NULL;

	for (struct port *port = fabric.ports; port && !found; port = port->next)
		if (!port->domain.broken && !memcmp(&port->transport, transport, sizeof *transport) &&
		    address_same_host(&port->local, &local))
			found = &port->domain;
	return found;
}

static bool open_wait_set(void)
{
	if (fabric.wait_set < 0) {
		int set = HIDDEN(sys(epoll_create1, EPOLL_CLOEXEC));

		fabric.wait_set = set < 0 ? -1 : set;
	}
	return fabric.wait_set >= 0;
}

static void close_ports(bool all);

/* A domain without links hears nothing of its device's removal. */
static void follow_devices(void)
{
	bool in_use = false;

	enter_fabric();
	for (struct port *port = fabric.ports; port; port = port->next) {
		if (!opener_uses_libfabric(&port->transport))
			continue;
		if (port->domain.endpoint_count || fabric.halted)
			in_use = true;
		else
			domain_break(&port->domain);
	}
	if (!fabric.halted)
		close_ports(false);
	leave_fabric();
	if (!in_use)
		opener_start_afresh();
}

enum reason fabric_prepare(const struct transport *transport, const struct tuple *anchor)
{
	union address local = address_from(&anchor->local, anchor->scope, 0);

	if (opener_uses_libfabric(transport) && opener_is_out_of_date())
		follow_devices();
	enter_fabric();
	bool is_open = find_domain(transport, anchor);

	leave_fabric();
	if (is_open)
		return REASON_NONE;
	if (!open_wait_set())
		return REASON_DESCRIPTORS;

	struct domain *domain;
	enum reason why = opener_create(&domain, sizeof(struct port), transport, &local, fabric.wait_set);

	if (why)
		return why;

	struct port *port = container_of(domain, struct port, domain);

	port->transport = *transport;
	port->local = local;
	port->domain.trailing_send |= CHECKED_BUILD && settings.test_iwarp;
	enter_fabric();
	port->next = fabric.ports;
	fabric.ports = port;
	leave_fabric();
	return REASON_NONE;
}

/* Only a port is ever told, so a peer cannot send us anywhere but to the anchor's host. */
static union address peer_address(struct domain *domain, const struct tuple *anchor)
{
	bool on_other_address = !address_same_host(&domain->local, &container_of(domain, struct port, domain)->local);

	return on_other_address ? domain->local : address_from(&anchor->peer, anchor->scope, 0);
}

static struct fabric_link *create_link(const struct link_spec *request, enum reason *why)
{
	struct domain *domain = fabric.halted ? NULL : find_domain(request->transport, request->anchor);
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
	self->peer = peer_address(domain, request->anchor);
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
	return self;
}

struct link *fabric_open(const struct link_spec *request, const struct link_proofs *proofs, enum reason *why)
{
	enter_fabric();
	struct fabric_link *self = create_link(request, why);

	if (self)
		self->endpoint.proofs = *proofs;
	leave_fabric();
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

	enter_fabric();
	self->listens = self->endpoint.accepted = true;

	int error = fabric.halted ? -ECANCELED : start_listening(&self->endpoint);

	if (!error && domain->library.bundled)
		error = fi_control(&domain->passive->fid, CONTROL_FILTER_HOSTS,
				   &(struct host_filter){ admits_host, domain });
	*port = domain->connectionless ? 0 : address_port(&domain->local);
	leave_fabric();
	return explain(self, error);
}

enum reason fabric_connect(struct link *link, uint16_t port)
{
	struct fabric_link *self = fabric_link_of(link);

	if (self->endpoint.domain->connectionless)
		return explain(self, -ENETUNREACH);
	enter_fabric();
	address_set_port(&self->peer, port);

	int error = fabric.halted ? -ECANCELED : endpoint_connect(&self->endpoint, &self->peer);

	leave_fabric();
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
	enter_fabric();

	int error = fabric.halted ? -ECANCELED : endpoint_meet_card(&self->endpoint, card, &self->peer);

	call_service();
	leave_fabric();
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

static void close_ports(bool all)
{
	for (struct port **place = &fabric.ports, *port; (port = *place);) {
		if ((all || port->domain.broken) && !port->domain.endpoint_count) {
			*place = port->next;
			domain_close(&port->domain);
			port->domain.library.free(port);
		} else {
			place = &port->next;
		}
	}
}

static bool free_closed_links(void)
{
	bool any = fabric.closed;

	for (struct fabric_link *self; (self = fabric.closed); destroy_link(self))
		fabric.closed = self->next_closed;
	return any;
}

static bool serve_connections(void)
{
	bool happened = false;

	for (struct port *port = fabric.ports; port; port = port->next)
		happened |= serve_events(&port->domain);
	happened |= free_closed_links();
	close_ports(false);
	return happened;
}

static size_t take_owners(struct link_owner *owners[OWNER_BATCH])
{
	struct endpoint *endpoint;
	size_t count = 0;

	for (struct port *port = fabric.ports; port; port = port->next)
		while (count < OWNER_BATCH && (endpoint = transfer_next_changed(&port->domain)))
			owners[count++] = container_of(endpoint, struct fabric_link, endpoint)->owner;
	return count;
}

bool fabric_progress(bool connections)
{
	struct link_owner *owners[OWNER_BATCH];

	enter_fabric();
	if (unlikely(fabric.halted)) {
		leave_fabric();
		return false;
	}

	bool happened = connections && serve_connections();

	/* A domain without links costs a spinning thread nothing. */
	for (struct port *port = fabric.ports; port; port = port->next)
		if (connections || port->domain.endpoint_count)
			happened |= transfer_progress(&port->domain);
	for (;;) {
		size_t count = take_owners(owners);

		leave_fabric();
		for (size_t i = 0; i < count; i++)
			owners[i]->changed(owners[i]);
		happened |= count > 0;
		if (count < OWNER_BATCH)
			return happened;
		enter_fabric();
	}
}

/* Other links may share the queue, and the next fabric_progress sees to them. */
void fabric_drain(struct link *link)
{
	struct endpoint *endpoint = &fabric_link_of(link)->endpoint;

	enter_fabric();
	if (!fabric.halted && endpoint->queue) {
		transfer_drain(endpoint->domain, endpoint->queue);
		call_service();
	}
	leave_fabric();
}

int fabric_wait_fd(void)
{
	return fabric.wait_set;
}

/* Polling delays a message by an eighth of the silence before it, within limits. */
static uint64_t longest_sleep(struct port *port)
{
	struct domain *domain = &port->domain;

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

	enter_fabric();
	for (struct port *port = fabric.ports; port && longest && !fabric.halted; port = port->next) {
		uint64_t own = longest_sleep(port);

		longest = least(longest, own);
	}
	leave_fabric();
	return longest;
}

void fabric_shut_down(void)
{
	enter_fabric();
	if (!fabric.halted) {
		free_closed_links();
		close_ports(true);
	}
	if (!fabric.ports) {
		int set = atomic_exchange(&fabric.wait_set, -1);

		hidden_close(&set);
	}
	leave_fabric();
}

void fabric_halt(void)
{
	enter_fabric();
	fabric.halted |= fabric.ports != NULL;
	leave_fabric();
}

void fabric_unload(void)
{
	if (!fabric.ports)
		opener_unload();
}

void fabric_forget(void)
{
	/* Never used again, but a leak checker must still find them. */
	static struct port *volatile inherited;

	for (struct port *port; (port = fabric.ports); inherited = port) {
		fabric.ports = port->next;
		port->next = inherited;
	}
	fabric = (struct fabric){ .lock = LOCK_OF(RANK_FABRIC), .wait_set = -1 };
	opener_forget();
}
