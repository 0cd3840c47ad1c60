#include "rstream/link/fabric/endpoint.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <stdlib.h>
#include <string.h>

#include "rstream/base/sys.h"

static bool grow_tags(struct domain *domain)
{
	uint32_t slots = most(2 * domain->tag_slots, 16);
	struct endpoint **table = domain->library.calloc(slots, sizeof(struct endpoint *)), *endpoint;

	if (!table)
		return false;
	TAILQ_FOREACH(endpoint, &domain->endpoints, in_domain)
		table[endpoint->own.tag & (slots - 1)] = endpoint;
	domain->library.free(domain->by_tag);
	domain->by_tag = table;
	domain->tag_slots = slots;
	return true;
}

/* Tags are random, so that neither a late completion nor another link's peer hits one. */
static int choose_tag(struct domain *domain, uint32_t *tag)
{
	if (2 * domain->endpoint_count >= domain->tag_slots && !grow_tags(domain))
		return -ENOBUFS;
	if (sys(getrandom, tag, sizeof *tag, 0) != sizeof *tag)
		return -EIO;
	while (domain->by_tag[*tag & (domain->tag_slots - 1)])
		++*tag;
	return 0;
}

int endpoint_open(struct endpoint *endpoint, struct domain *domain, uint32_t window, struct queue_limits limits)
{
	struct greeting *own = &endpoint->own;
	int error;

	memset(endpoint, 0, sizeof *endpoint);
	if (!window_size_is_valid(window))
		return -EINVAL;
	if ((error = choose_tag(domain, &own->tag)) ||
	    (!domain->connectionless && (error = domain_find_queue(domain, &endpoint->queue))) ||
	    (error = rings_get(&domain->pool, &domain->library, window, &endpoint->rings)))
		return error;
	/* A stock provider without a NIC would copy inline bytes to the heap, where a core dump finds them. */
	if (!domain->library.bundled && !domain->pins_memory)
		limits.inline_size = 0;
	endpoint->domain = domain;
	endpoint->limits =
		(struct queue_limits){ least(limits.sends, domain->sends), least(limits.receives, domain->receives),
				       least(limits.inline_size, domain->info->tx_attr->inject_size) };
	window_init(&endpoint->window, window, endpoint->limits.receives);
	own->trailing_send = domain->trailing_send;
	own->receives = endpoint->limits.receives;
	own->window = window;
	if (!domain->connectionless) {
		endpoint->queue->users++;
		own->ring_address = rings_remote_address(&domain->pool, endpoint->rings);
		own->ring_key = fi_mr_key(endpoint->rings->remote);
	}
	domain->by_tag[own->tag & (domain->tag_slots - 1)] = endpoint;
	domain->endpoint_count++;
	TAILQ_INSERT_TAIL(&domain->endpoints, endpoint, in_domain);
	return 0;
}

void endpoint_serve_trunk(struct endpoint *endpoint)
{
	const struct domain *domain = endpoint->domain;

	endpoint->window.free_writes = endpoint->own.free_writes = !domain->connectionless && !domain->pins_memory &&
								   !domain->writes_use_receives &&
								   !domain->trailing_send;
	endpoint->own.one_way = domain->library.bundled && domain->info->ep_attr->protocol == PROTOCOL_SOCKETS;
	if (endpoint->own.one_way)
		fi_control(&domain->fid->fid, CONTROL_PACE_ONLY_FAR, NULL);
}

static bool is_incoming(const struct endpoint *endpoint, bool returning)
{
	return !endpoint->own.one_way || returning != endpoint->accepted;
}

static struct fid_ep *connection_for(const struct endpoint *endpoint, bool returning)
{
	return is_incoming(endpoint, returning) ? endpoint->in : endpoint->out;
}

static void encode_greeting(const struct endpoint *endpoint, bool returning, uint8_t bytes[GREETING_SIZE])
{
	struct greeting own = endpoint->own;

	own.returning = returning;
	memcpy(own.token, endpoint->accepted ? endpoint->proofs.answer : endpoint->proofs.requests[returning],
	       sizeof own.token);
	greeting_encode(&own, bytes);
}

static int make(struct endpoint *endpoint, struct fi_info *info, struct fid_ep **fid)
{
	info->tx_attr->size = endpoint->limits.sends;
	info->rx_attr->size = endpoint->limits.receives;
	info->tx_attr->op_flags = info->rx_attr->op_flags = 0;
	return fi_endpoint(endpoint->domain->fid, info, fid, NULL);
}

/* No send or write asks for a completion: the credits that come back say when its buffer is free. */
static int attach(struct endpoint *endpoint, struct fid_ep *fid, bool returning)
{
	struct domain *domain = endpoint->domain;
	bool incoming = is_incoming(endpoint, returning);
	struct fid *cq = &endpoint->queue->cq->fid;
	int error;

	if (incoming)
		endpoint->in = fid;
	if (!incoming || !endpoint->own.one_way)
		endpoint->out = fid;
	if ((error = fi_ep_bind(fid, &domain->eq->fid, 0)) ||
	    (error = fi_ep_bind(fid, cq, FI_TRANSMIT | FI_SELECTIVE_COMPLETION)) ||
	    (error = fi_ep_bind(fid, cq, FI_RECV)) || (error = fi_enable(fid)))
		return error;
	return incoming ? transfer_post_receives(endpoint) : 0;
}

int endpoint_resolve(struct endpoint *endpoint, const union address *peer)
{
	struct domain *domain = endpoint->domain;
	struct fi_info *info = domain->library.dupinfo(domain->info);
	union address local = domain->local;
	struct fid_ep *fid;
	int error = -ENOBUFS;

	if (!info)
		return error;
	address_set_port(&local, 0);
	if ((!info->src_addr || library_store_address(&domain->library, &local, &info->src_addr, &info->src_addrlen)) &&
	    library_store_address(&domain->library, peer, &info->dest_addr, &info->dest_addrlen))
		error = make(endpoint, info, &fid);
	domain->library.freeinfo(info);
	if (!error)
		endpoint->resolved = fid;
	return error;
}

static int connect_one(struct endpoint *endpoint, const union address *peer, bool returning)
{
	uint8_t greeting[GREETING_SIZE];
	int error = endpoint->resolved ? 0 : endpoint_resolve(endpoint, peer);

	if (!error)
		error = attach(endpoint, endpoint->resolved, returning);
	endpoint->resolved = NULL;
	encode_greeting(endpoint, returning, greeting);
	return error ? error : fi_connect(connection_for(endpoint, returning), peer, greeting, sizeof greeting);
}

int endpoint_connect(struct endpoint *endpoint, const union address *peer)
{
	int error = connect_one(endpoint, peer, false);

	return error || !endpoint->own.one_way ? error : connect_one(endpoint, peer, true);
}

static bool has_proof(const struct endpoint *endpoint, const struct greeting *peer)
{
	return greeting_has_token(peer, endpoint->accepted ? endpoint->proofs.requests[peer->returning]
							   : endpoint->proofs.answer);
}

bool endpoint_awaits(const struct endpoint *endpoint, const struct greeting *peer)
{
	return endpoint->state == LINK_CONNECTING && !connection_for(endpoint, peer->returning) &&
	       has_proof(endpoint, peer);
}

static int meet(struct endpoint *endpoint, const struct greeting *peer)
{
	if (peer->window != endpoint->own.window || peer->one_way != endpoint->own.one_way ||
	    !has_proof(endpoint, peer))
		return -EPROTO;
	endpoint->peer = *peer;
	endpoint->own.trailing_send |= peer->trailing_send;
	window_open(&endpoint->window, peer->receives);
	endpoint->window.free_writes &= peer->free_writes;
	endpoint->window.must_listen = endpoint->own.trailing_send && endpoint->accepted && !peer->one_way;
	endpoint->window.must_speak = endpoint->own.trailing_send && !endpoint->accepted && !peer->one_way;
	return 0;
}

int endpoint_accept(struct endpoint *endpoint, struct fi_info *request, const struct greeting *peer)
{
	uint8_t greeting[GREETING_SIZE];
	struct fid_ep *fid;
	int error;

	endpoint->accepted = true;
	if (!(error = meet(endpoint, peer)) && !(error = make(endpoint, request, &fid)) &&
	    !(error = attach(endpoint, fid, peer->returning))) {
		encode_greeting(endpoint, peer->returning, greeting);
		error = fi_accept(connection_for(endpoint, peer->returning), greeting, sizeof greeting);
	}
	/* Once an endpoint has taken the request over, closing it is the rejection. */
	if (error && !connection_for(endpoint, peer->returning))
		fi_reject(endpoint->domain->passive, request->handle, NULL, 0);
	if (error)
		transfer_stop(endpoint, error);
	return error;
}

/* A queue is for one attempt, because ofi_rxm's goes on calling an endpoint that has been closed. */
static int take_name_at(struct endpoint *endpoint, uint16_t port)
{
	const uint8_t *request = endpoint->proofs.requests[0], *answer = endpoint->proofs.answer;
	struct queue *queue;
	int error = domain_find_queue(endpoint->domain, &queue);

	if (error)
		return error;

	struct rdm_terms terms = {
		.cq = queue->cq,
		.sends = endpoint->limits.sends,
		.receives = endpoint->limits.receives,
		.port = port,
		.own_proof = endpoint->accepted ? answer : request,
		.peer_proof = endpoint->accepted ? request : answer,
	};

	if ((error = rdm_open(&endpoint->rdm, endpoint->domain, &terms))) {
		domain_drop_queue(endpoint->domain, queue);
		return error;
	}
	endpoint->queue = queue;
	queue->sole = endpoint;
	return 0;
}

/* Each trunk takes a port and each attempt is dear, so they begin at a random one. */
int endpoint_take_name(struct endpoint *endpoint, uint16_t first_port, uint16_t last_port)
{
	uint32_t count = last_port - first_port + 1;
	int error = -FI_EADDRINUSE;

	for (uint32_t i = 0; i < count && error == -FI_EADDRINUSE; i++)
		error = take_name_at(endpoint, first_port + (endpoint->own.tag % count + i) % count);
	return error;
}

/* An empty word goes each way, so that no stream moves to a fabric that does not reach its peer. */
int endpoint_meet_card(struct endpoint *endpoint, const struct card *card, const union address *host)
{
	int error;

	if (card->version != CARD_VERSION)
		return -EPROTONOSUPPORT;
	if (card->window_bits != __builtin_ctz(endpoint->own.window) || card->receives < WINDOW_FEWEST_RECEIVES ||
	    card->receives > WINDOW_MOST_RECEIVES)
		return -EPROTO;
	if ((!endpoint->rdm && (error = endpoint_take_name(endpoint, 0, 0))) ||
	    (error = rdm_meet(endpoint->rdm, card, host)))
		return error;
	window_open(&endpoint->window, card->receives);
	endpoint->window.must_listen = endpoint->accepted;
	endpoint->window.must_speak = true;
	transfer_take_messages(endpoint);
	transfer_flush(endpoint);
	return 0;
}

static void finish_connecting(struct endpoint *endpoint, const struct domain_event *event)
{
	struct greeting peer;
	int error = 0;

	if (!endpoint->accepted && !(error = greeting_decode(&peer, event->data, event->length)))
		error = meet(endpoint, &peer);
	if (!error && ++endpoint->connections <= endpoint->own.one_way)
		return;
	if (!error && endpoint->own.one_way)
		error = fi_control(&endpoint->out->fid, CONTROL_WRITE_THROUGH, NULL);
	if (error)
		transfer_stop(endpoint, error);
	else
		transfer_start(endpoint);
}

static bool is_connection(const struct fid_ep *connection, const struct fid *fid)
{
	return connection && &connection->fid == fid;
}

static void end_connection(struct endpoint *endpoint, const struct domain_event *event)
{
	bool outlives = endpoint->own.one_way && endpoint->state == LINK_UP;

	if (outlives && !is_connection(endpoint->in, event->fid)) {
		endpoint->cannot_send = true;
		return;
	}
	transfer_drain(endpoint->domain, endpoint->queue);
	if (outlives && endpoint->state == LINK_UP)
		endpoint->ended_in_order = !fi_control(&endpoint->in->fid, CONTROL_HAS_ENDED_IN_ORDER, NULL);
	transfer_stop(endpoint, event->error);
}

void endpoint_dispatch(struct domain *domain, const struct domain_event *event)
{
	struct endpoint *endpoint;

	TAILQ_FOREACH(endpoint, &domain->endpoints, in_domain)
		if (is_connection(endpoint->in, event->fid) || is_connection(endpoint->out, event->fid))
			break;
	if (!endpoint)
		return;
	if (event->kind == DOMAIN_ENDED)
		end_connection(endpoint, event);
	else if (endpoint->state == LINK_CONNECTING)
		finish_connecting(endpoint, event);
}

static void close_connection(const struct endpoint *endpoint, struct fid_ep *connection)
{
	if (endpoint->peer.window)
		fi_shutdown(connection, 0);
	fi_close(&connection->fid);
}

void endpoint_close(struct endpoint *endpoint)
{
	struct domain *domain = endpoint->domain;

	transfer_abandon(endpoint);
	if (endpoint->resolved)
		fi_close(&endpoint->resolved->fid);
	if (endpoint->out && endpoint->out != endpoint->in)
		close_connection(endpoint, endpoint->out);
	if (endpoint->in)
		close_connection(endpoint, endpoint->in);
	/* Completions that are still queued point into the endpoint. */
	if (endpoint->in || endpoint->out)
		transfer_drain(domain, endpoint->queue);
	rings_put(&domain->pool, endpoint->rings);
	if (endpoint->rdm) {
		rdm_close(endpoint->rdm);
		domain_drop_queue(domain, endpoint->queue);
	} else if (endpoint->queue) {
		endpoint->queue->users--;
	}
	domain->by_tag[endpoint->own.tag & (domain->tag_slots - 1)] = NULL;
	domain->endpoint_count--;
	TAILQ_REMOVE(&domain->endpoints, endpoint, in_domain);
}
