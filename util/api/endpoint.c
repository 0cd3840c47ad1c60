/* Opening and closing endpoints and contexts. */
#include "util/api/endpoint.h"

#include "util/api/object.h"
#include "util/api/passive.h"
#include "util/api/trigger.h"
#include "util/wire/connection.h"

static void leave_owner(struct provider_endpoint *context)
{
	struct provider_endpoint *owner = context->owner;

	for (unsigned i = 0; i < owner->receive_contexts + owner->transmit_contexts; i++)
		if (owner->contexts[i] == context)
			owner->contexts[i] = NULL;
	list_for_each(node, &owner->connections) {
		struct connection *connection = owner_of(node, struct connection, in_owner);

		if (connection_serves(connection, context))
			connection_abort(connection, FI_ECONNABORTED);
	}
	/* A connection that waits for the context's queue must not go on waiting once that is closed. */
	if (context->receive.queue)
		task_schedule_all(endpoint_loop(owner), &context->receive.queue->stalled);
	owner->users--;
}

/* Operations that are still posted go without a completion, as fi_close promises. */
static void dismantle(struct provider_endpoint *endpoint)
{
	endpoint->closing = true;
	trigger_forget(endpoint);
	if (endpoint->owner != endpoint)
		leave_owner(endpoint);
	if (endpoint->connection)
		connection_close(endpoint->connection, FI_ECANCELED);
	peers_stop(endpoint);
	inbox_cancel_all(&endpoint->own_inbox, FI_ECANCELED);
	inbox_forget(endpoint->inbox, endpoint);
	endpoint_unbind(endpoint);
	if (endpoint->real != endpoint)
		endpoint->real->users--;
	endpoint->domain->users--;
}

static int close_endpoint(struct fid *fid)
{
	struct provider_endpoint *endpoint = owner_of(fid, struct provider_endpoint, fid.fid);
	struct loop *loop = endpoint_loop(endpoint);
	bool busy;

	loop_lock(loop);
	loop_run_tasks(loop);
	busy = endpoint->users;
	if (!busy)
		dismantle(endpoint);
	loop_unlock(loop);
	if (busy)
		return -FI_EBUSY;
	free(endpoint->contexts);
	free(endpoint);
	return 0;
}

static struct fi_ops object_ops = OBJECT_OPS(close_endpoint, endpoint_bind, endpoint_control);

static void take_attributes(struct provider_endpoint *endpoint, const struct fi_tx_attr *transmit,
			    const struct fi_rx_attr *receive)
{
	if (transmit) {
		endpoint->transmit_flags = transmit->op_flags;
		endpoint->transmit_limit = transmit->size ? transmit->size : endpoint->transmit_limit;
	}
	if (receive) {
		endpoint->receive_flags = receive->op_flags;
		if (receive->size)
			endpoint->own_inbox.posted_limit = receive->size;
		if (receive->total_buffered_recv)
			endpoint->own_inbox.buffered_limit = receive->total_buffered_recv;
	}
}

static struct provider_endpoint *create(struct provider_domain *domain, size_t class, void *context)
{
	struct provider_endpoint *endpoint = calloc(1, sizeof(*endpoint));

	if (!endpoint)
		return NULL;
	endpoint->fid = (struct fid_ep){ .fid = { class, context, &object_ops },
					 .ops = &endpoint_option_ops,
					 .cm = &endpoint_connect_ops,
					 .msg = &message_ops,
					 .rma = &rma_ops,
					 .tagged = &tagged_ops,
					 .atomic = &atomic_ops };
	endpoint->domain = domain;
	endpoint->real = endpoint->owner = endpoint->transmitter = endpoint;
	endpoint->transmit_limit = QUEUE_SIZE_DEFAULT;
	endpoint->inbox = &endpoint->own_inbox;
	inbox_init(endpoint->inbox, QUEUE_SIZE_DEFAULT, BUFFERED_DEFAULT);
	list_init(&endpoint->connections);
	list_init(&endpoint->stalled);
	fabric_hold(domain->fabric, &domain->users);
	return endpoint;
}

static int deliver(struct provider_endpoint *endpoint, int error, struct fid_ep **result)
{
	if (error)
		close_endpoint(&endpoint->fid.fid);
	else
		*result = &endpoint->fid;
	return error;
}

static int take_info(struct provider_endpoint *endpoint, const struct fi_info *info)
{
	int error = 0;

	endpoint->type = info->ep_attr->type;
	endpoint->caps = info_implied_caps(info->caps ? info->caps : FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC);
	take_attributes(endpoint, info->tx_attr, info->rx_attr);
	address_import(&endpoint->peer, info->dest_addr, info->dest_addrlen);
	if (info->src_addr && !address_import(&endpoint->local, info->src_addr, info->src_addrlen))
		return -FI_EINVAL;
	if (info->handle && endpoint->type == FI_EP_MSG) {
		loop_lock(endpoint_loop(endpoint));
		error = passive_hand_over(info->handle, endpoint);
		loop_unlock(endpoint_loop(endpoint));
	}
	return error;
}

int endpoint_open(struct fid_domain *fid, struct fi_info *info, struct fid_ep **result, void *context)
{
	struct provider_domain *domain = owner_of(fid, struct provider_domain, fid);
	enum fi_ep_type type = info && info->ep_attr ? info->ep_attr->type : FI_EP_UNSPEC;
	struct provider_endpoint *endpoint;

	if (type != FI_EP_MSG && type != FI_EP_RDM && (type != FI_EP_DGRAM || !domain->fabric->transport->open_mailbox))
		return type == FI_EP_UNSPEC ? -FI_EINVAL : -FI_ENOSYS;
	endpoint = create(domain, FI_CLASS_EP, context);
	return endpoint ? deliver(endpoint, take_info(endpoint, info), result) : -FI_ENOMEM;
}

int endpoint_open_scalable(struct fid_domain *fid, struct fi_info *info, struct fid_ep **result, void *context)
{
	struct provider_domain *domain = owner_of(fid, struct provider_domain, fid);
	struct provider_endpoint *endpoint;

	if (!domain->fabric->transport->extended)
		return -FI_ENOSYS;
	if (!info || !info->ep_attr || info->ep_attr->type != FI_EP_RDM || info->ep_attr->tx_ctx_cnt > CONTEXT_LIMIT ||
	    info->ep_attr->rx_ctx_cnt > CONTEXT_LIMIT)
		return -FI_EINVAL;
	endpoint = create(domain, FI_CLASS_SEP, context);
	if (!endpoint)
		return -FI_ENOMEM;
	endpoint->receive_contexts = larger(info->ep_attr->rx_ctx_cnt, 1);
	endpoint->transmit_contexts = larger(info->ep_attr->tx_ctx_cnt, 1);
	endpoint->contexts = calloc(endpoint->receive_contexts + endpoint->transmit_contexts, sizeof(void *));
	return deliver(endpoint, endpoint->contexts ? take_info(endpoint, info) : -FI_ENOMEM, result);
}

static int open_shared(struct fid_domain *fid, size_t class, const struct fi_tx_attr *transmit,
		       const struct fi_rx_attr *receive, struct fid_ep **result, void *context)
{
	struct provider_domain *domain = owner_of(fid, struct provider_domain, fid);
	struct provider_endpoint *endpoint;

	if (!domain->fabric->transport->extended)
		return -FI_ENOSYS;
	endpoint = create(domain, class, context);
	if (!endpoint)
		return -FI_ENOMEM;
	endpoint->caps = class == FI_CLASS_SRX_CTX ? FI_MSG | FI_TAGGED | FI_RECV : 0;
	if (receive)
		endpoint->caps |= receive->caps & FI_DIRECTED_RECV;
	endpoint->enabled = true;
	take_attributes(endpoint, transmit, receive);
	return deliver(endpoint, 0, result);
}

/* A fid_stx is the first two fields of a fid_ep. */
int endpoint_open_shared_transmit(struct fid_domain *fid, struct fi_tx_attr *attr, struct fid_stx **result,
				  void *context)
{
	struct fid_ep *opened;
	int error = open_shared(fid, FI_CLASS_STX_CTX, attr, NULL, &opened, context);

	if (!error)
		*result = (struct fid_stx *)opened;
	return error;
}

int endpoint_open_shared_receive(struct fid_domain *fid, struct fi_rx_attr *attr, struct fid_ep **result, void *context)
{
	return open_shared(fid, FI_CLASS_SRX_CTX, NULL, attr, result, context);
}

static int open_context(struct provider_endpoint *owner, size_t class, unsigned slot, struct fid_ep **result,
			void *context)
{
	struct provider_endpoint *endpoint = create(owner->domain, class, context);
	bool taken;

	if (!endpoint)
		return -FI_ENOMEM;
	endpoint->type = owner->type;
	endpoint->caps = owner->caps & (class == FI_CLASS_TX_CTX ? ~FI_RECV : ~(FI_SEND | FI_READ | FI_WRITE));
	endpoint->transmit_flags = owner->transmit_flags;
	endpoint->receive_flags = owner->receive_flags;
	endpoint->transmit_limit = owner->transmit_limit;
	inbox_init(endpoint->inbox, owner->inbox->posted_limit, owner->inbox->buffered_limit);
	loop_lock(endpoint_loop(owner));
	taken = owner->contexts[slot];
	if (!taken) {
		endpoint->owner = owner;
		owner->contexts[slot] = endpoint;
		owner->users++;
	}
	loop_unlock(endpoint_loop(owner));
	return deliver(endpoint, taken ? -FI_EBUSY : 0, result);
}

int endpoint_open_transmit_context(struct fid_ep *fid, int index, struct fi_tx_attr *attr, struct fid_ep **result,
				   void *context)
{
	struct provider_endpoint *owner = endpoint_of(fid);
	int error = -FI_EINVAL;

	if ((unsigned)index < owner->transmit_contexts)
		error = open_context(owner, FI_CLASS_TX_CTX, owner->receive_contexts + index, result, context);
	if (!error)
		take_attributes(endpoint_of(*result), attr, NULL);
	return error;
}

int endpoint_open_receive_context(struct fid_ep *fid, int index, struct fi_rx_attr *attr, struct fid_ep **result,
				  void *context)
{
	struct provider_endpoint *owner = endpoint_of(fid);
	int error = -FI_EINVAL;

	if ((unsigned)index < owner->receive_contexts)
		error = open_context(owner, FI_CLASS_RX_CTX, index, result, context);
	if (!error)
		take_attributes(endpoint_of(*result), NULL, attr);
	return error;
}

int endpoint_open_alias(struct provider_endpoint *endpoint, const struct fi_alias *alias)
{
	struct provider_endpoint *copy = create(endpoint->domain, endpoint->fid.fid.fclass, endpoint->fid.fid.context);
	struct fid_ep *opened;
	int error;

	if (!copy)
		return -FI_ENOMEM;
	copy->real = endpoint->real;
	copy->transmit_flags = endpoint->transmit_flags;
	copy->receive_flags = endpoint->receive_flags;
	fabric_hold(endpoint->domain->fabric, &copy->real->users);
	error = deliver(copy, endpoint_set_flags(copy, alias->flags), &opened);
	if (!error)
		*alias->fid = &opened->fid;
	return error;
}
