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
	if ((error = choose_tag(domain, &own->tag)) || (error = domain_find_queue(domain, &endpoint->queue)) ||
	    (error = rings_get(&domain->pool, &domain->library, window, &endpoint->rings)))
		return error;
	/* A stock provider without a NIC would copy inline bytes to the heap, where a core dump finds them. */
	if (!domain->library.bundled && !domain->pins_memory)
		limits.inline_size = 0;
	endpoint->domain = domain;
	endpoint->queue->users++;
	endpoint->limits =
		(struct queue_limits){ least(limits.sends, domain->sends), least(limits.receives, domain->receives),
				       least(limits.inline_size, domain->info->tx_attr->inject_size) };
	window_init(&endpoint->window, window, endpoint->limits.receives);
	own->trailing_send = domain->trailing_send;
	own->receives = endpoint->limits.receives;
	own->window = window;
	own->ring_address = rings_remote_address(&domain->pool, endpoint->rings);
	own->ring_key = fi_mr_key(endpoint->rings->remote);
	domain->by_tag[own->tag & (domain->tag_slots - 1)] = endpoint;
	domain->endpoint_count++;
	TAILQ_INSERT_TAIL(&domain->endpoints, endpoint, in_domain);
	return 0;
}

/* No send or write asks for a completion: the credits that come back say when its buffer is free. */
static int create(struct endpoint *endpoint, struct fi_info *info)
{
	struct domain *domain = endpoint->domain;
	struct fid *cq = &endpoint->queue->cq->fid;
	struct fid_ep *fid;
	int error;

	info->tx_attr->size = endpoint->limits.sends;
	info->rx_attr->size = endpoint->limits.receives;
	info->tx_attr->op_flags = info->rx_attr->op_flags = 0;
	if ((error = fi_endpoint(domain->fid, info, &fid, NULL)))
		return error;
	endpoint->fid = fid;
	if ((error = fi_ep_bind(fid, &domain->eq->fid, 0)) ||
	    (error = fi_ep_bind(fid, cq, FI_TRANSMIT | FI_SELECTIVE_COMPLETION)) ||
	    (error = fi_ep_bind(fid, cq, FI_RECV)) || (error = fi_enable(fid)))
		return error;
	return transfer_post_receives(endpoint);
}

int endpoint_connect(struct endpoint *endpoint, const union address *peer)
{
	struct domain *domain = endpoint->domain;
	struct fi_info *info = domain->library.dupinfo(domain->info);
	union address local = domain->local;
	uint8_t greeting[GREETING_SIZE];
	int error = -ENOBUFS;

	if (!info)
		return error;
	address_set_port(&local, 0);
	if ((!info->src_addr || library_store_address(&domain->library, &local, &info->src_addr, &info->src_addrlen)) &&
	    library_store_address(&domain->library, peer, &info->dest_addr, &info->dest_addrlen))
		error = create(endpoint, info);
	domain->library.freeinfo(info);
	greeting_encode(&endpoint->own, greeting);
	return error ? error : fi_connect(endpoint->fid, peer, greeting, sizeof greeting);
}

static int meet(struct endpoint *endpoint, const struct greeting *peer)
{
	if (peer->window != endpoint->own.window || !greeting_has_token(peer, endpoint->own.token))
		return -EPROTO;
	endpoint->peer = *peer;
	endpoint->own.trailing_send |= peer->trailing_send;
	window_open(&endpoint->window, peer->receives);
	endpoint->window.must_listen = endpoint->own.trailing_send && endpoint->accepted;
	endpoint->window.must_speak = endpoint->own.trailing_send && !endpoint->accepted;
	return 0;
}

int endpoint_accept(struct endpoint *endpoint, struct fi_info *request, const struct greeting *peer)
{
	uint8_t greeting[GREETING_SIZE];
	int error;

	endpoint->accepted = true;
	if (!(error = meet(endpoint, peer)) && !(error = create(endpoint, request))) {
		greeting_encode(&endpoint->own, greeting);
		error = fi_accept(endpoint->fid, greeting, sizeof greeting);
	}
	/* Once an endpoint has taken the request over, closing it is the rejection. */
	if (error && !endpoint->fid)
		fi_reject(endpoint->domain->passive, request->handle, NULL, 0);
	if (error)
		transfer_stop(endpoint, error);
	return error;
}

static void finish_connecting(struct endpoint *endpoint, const struct domain_event *event)
{
	struct greeting peer;
	int error = 0;

	if (!endpoint->accepted && !(error = greeting_decode(&peer, event->data, event->length)))
		error = meet(endpoint, &peer);
	if (error)
		transfer_stop(endpoint, error);
	else
		transfer_start(endpoint);
}

void endpoint_dispatch(struct domain *domain, const struct domain_event *event)
{
	struct endpoint *endpoint;

	TAILQ_FOREACH(endpoint, &domain->endpoints, in_domain)
		if (endpoint->fid && &endpoint->fid->fid == event->fid)
			break;
	if (!endpoint)
		return;
	if (event->kind == DOMAIN_ENDED) {
		transfer_drain(domain, endpoint->queue);
		transfer_stop(endpoint, event->error);
	} else if (endpoint->state == LINK_CONNECTING) {
		finish_connecting(endpoint, event);
	}
}

void endpoint_close(struct endpoint *endpoint)
{
	struct domain *domain = endpoint->domain;

	transfer_abandon(endpoint);
	if (endpoint->fid) {
		if (endpoint->peer.window)
			fi_shutdown(endpoint->fid, 0);
		fi_close(&endpoint->fid->fid);
		/* Completions that are still queued point into the endpoint. */
		transfer_drain(domain, endpoint->queue);
	}
	rings_put(&domain->pool, endpoint->rings);
	endpoint->queue->users--;
	domain->by_tag[endpoint->own.tag & (domain->tag_slots - 1)] = NULL;
	domain->endpoint_count--;
	TAILQ_REMOVE(&domain->endpoints, endpoint, in_domain);
}
