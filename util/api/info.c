#include "util/api/info.h"

#include "util/api/provider.h"
#include "util/wire/frame.h"
#include "util/wire/place.h"

#include <stdlib.h>

/* libfabric's layered providers set this when they look for something to run over. We need no layer. */
#define LAYER_PROBE (1ULL << 59)

#define INTERFACES (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC)
#define MESSAGE_DIRECTIONS (FI_SEND | FI_RECV)
#define MEMORY_DIRECTIONS (FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)
#define DOMAIN_CAPS (FI_LOCAL_COMM | FI_REMOTE_COMM | FI_SHARED_AV)
#define TRANSMIT_CAPS (INTERFACES | FI_SEND | FI_READ | FI_WRITE | FI_NAMED_RX_CTX | FI_TRIGGER | FI_FENCE)
#define RECEIVE_CAPS                                                                                                   \
	(INTERFACES | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_DIRECTED_RECV | FI_SOURCE | FI_RMA_EVENT |       \
	 FI_MULTI_RECV | FI_TRIGGER)
/* These cost nothing, so they are reported without being asked for. */
#define FREE_CAPS (FI_LOCAL_COMM | FI_REMOTE_COMM | FI_MULTI_RECV)
#define ALL_ORDERS                                                                                                     \
	(FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_RAS | FI_ORDER_WAR | FI_ORDER_WAW | FI_ORDER_WAS | FI_ORDER_SAR |      \
	 FI_ORDER_SAW | FI_ORDER_SAS | FI_ORDER_RMA_RAR | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW |     \
	 FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW)

enum { OBJECT_LIMIT = 1 << 20 };

/* An fi_info with its parts, built without allocating. */
struct offer {
	const struct provider_transport *transport;
	struct fi_info info;
	struct fi_tx_attr transmit;
	struct fi_rx_attr receive;
	struct fi_ep_attr endpoint;
	struct fi_domain_attr domain;
	struct fi_fabric_attr fabric;
};

uint64_t info_implied_caps(uint64_t caps)
{
	if (caps & (FI_MSG | FI_TAGGED) && !(caps & MESSAGE_DIRECTIONS))
		caps |= MESSAGE_DIRECTIONS;
	if (caps & (FI_RMA | FI_ATOMIC) && !(caps & MEMORY_DIRECTIONS))
		caps |= MEMORY_DIRECTIONS;
	return caps;
}

static uint64_t caps_of(const struct provider_transport *transport, enum fi_ep_type type)
{
	uint64_t caps = FI_MSG | FI_TAGGED | MESSAGE_DIRECTIONS | FREE_CAPS;

	if (type != FI_EP_DGRAM)
		caps |= FI_RMA | FI_ATOMIC | MEMORY_DIRECTIONS | FI_RMA_EVENT;
	if (type != FI_EP_MSG)
		caps |= FI_SOURCE | FI_DIRECTED_RECV;
	if (!transport->extended)
		return caps;
	caps |= FI_SHARED_AV;
	if (type != FI_EP_DGRAM)
		caps |= FI_TRIGGER | FI_FENCE;
	if (type == FI_EP_RDM)
		caps |= FI_NAMED_RX_CTX;
	return caps;
}

static void offer_domain(struct offer *offer, enum fi_ep_type type)
{
	bool extended = offer->transport->extended;
	size_t contexts = extended && type == FI_EP_RDM ? CONTEXT_LIMIT : 1;

	offer->domain = (struct fi_domain_attr){
		.threading = FI_THREAD_SAFE,
		.control_progress = FI_PROGRESS_MANUAL,
		.data_progress = FI_PROGRESS_MANUAL,
		.resource_mgmt = FI_RM_ENABLED,
		.mr_key_size = sizeof(uint64_t),
		.cq_data_size = sizeof(uint64_t),
		.cq_cnt = QUEUE_SIZE_DEFAULT,
		.cntr_cnt = QUEUE_SIZE_DEFAULT,
		.ep_cnt = OBJECT_LIMIT,
		.mr_cnt = OBJECT_LIMIT,
		.tx_ctx_cnt = CONTEXT_LIMIT,
		.rx_ctx_cnt = CONTEXT_LIMIT,
		.max_ep_tx_ctx = contexts,
		.max_ep_rx_ctx = contexts,
		.max_ep_stx_ctx = extended ? OBJECT_LIMIT : 0,
		.max_ep_srx_ctx = extended ? OBJECT_LIMIT : 0,
		.mr_iov_limit = 1,
		.caps = offer->info.caps & DOMAIN_CAPS,
		.max_err_data = CONNECTION_DATA_LIMIT,
	};
}

static void offer_everything(struct offer *offer, enum fi_ep_type type)
{
	bool reliable = type != FI_EP_DGRAM;

	offer->info = (struct fi_info){ .caps = caps_of(offer->transport, type),
					.tx_attr = &offer->transmit,
					.rx_attr = &offer->receive,
					.ep_attr = &offer->endpoint,
					.domain_attr = &offer->domain,
					.fabric_attr = &offer->fabric };
	offer->transmit = (struct fi_tx_attr){ .msg_order = reliable ? ALL_ORDERS : 0,
					       .inject_size = INJECT_LIMIT,
					       .size = QUEUE_SIZE_DEFAULT,
					       .iov_limit = VECTOR_LIMIT,
					       .rma_iov_limit = reliable ? TARGET_LIMIT : 0 };
	offer->receive = (struct fi_rx_attr){ .msg_order = offer->transmit.msg_order,
					      .total_buffered_recv = BUFFERED_DEFAULT,
					      .size = QUEUE_SIZE_DEFAULT,
					      .iov_limit = VECTOR_LIMIT };
	/* A larger read is answered straight from the region, where a later write can overtake it. */
	offer->endpoint = (struct fi_ep_attr){ .type = type,
					       .protocol = offer->transport->protocol,
					       .protocol_version = FRAME_VERSION,
					       .max_msg_size = reliable ? MESSAGE_SIZE_LIMIT : DATAGRAM_LIMIT,
					       .max_order_raw_size = reliable ? MESSAGE_SIZE_LIMIT : 0,
					       .max_order_war_size = reliable ? INJECT_LIMIT : 0,
					       .max_order_waw_size = reliable ? MESSAGE_SIZE_LIMIT : 0,
					       .mem_tag_format = 0xaaaaaaaaaaaaaaaaULL,
					       .tx_ctx_cnt = 1,
					       .rx_ctx_cnt = 1 };
	offer_domain(offer, type);
}

static bool refuse(const struct offer *offer, const char *what)
{
	FI_INFO(offer->transport->provider, FI_LOG_CORE, "endpoint type %d cannot meet the hints for %s\n",
		offer->endpoint.type, what);
	return false;
}

static bool fit_caps(struct offer *offer, const struct fi_info *hints)
{
	uint64_t offered = offer->info.caps, wanted = hints->caps;
	uint64_t parts = (hints->tx_attr ? hints->tx_attr->caps : 0) | (hints->rx_attr ? hints->rx_attr->caps : 0) |
			 (hints->domain_attr ? hints->domain_attr->caps : 0);

	if ((wanted | parts) & ~offered)
		return refuse(offer, "caps");
	/* Directed receives give meaning to an argument that is otherwise ignored, so they must be asked for. */
	if (!(wanted & INTERFACES))
		wanted |= offered & (wanted ? INTERFACES : ~FI_DIRECTED_RECV);
	offer->info.caps = info_implied_caps(wanted) | parts | FREE_CAPS;
	return true;
}

static bool fit_transmit(struct offer *offer, const struct fi_tx_attr *hints)
{
	struct fi_tx_attr *ours = &offer->transmit;
	uint64_t flags = offer->endpoint.type == FI_EP_DGRAM ? TRANSMIT_FLAGS & ~FI_DELIVERY_COMPLETE : TRANSMIT_FLAGS;

	if (hints->op_flags & ~flags || hints->msg_order & ~ours->msg_order || hints->comp_order ||
	    hints->inject_size > ours->inject_size || hints->size > QUEUE_SIZE_LIMIT ||
	    hints->iov_limit > ours->iov_limit || hints->rma_iov_limit > ours->rma_iov_limit)
		return refuse(offer, "tx_attr");
	ours->op_flags = hints->op_flags;
	ours->size = hints->size ? hints->size : ours->size;
	return true;
}

static bool fit_receive(struct offer *offer, const struct fi_rx_attr *hints)
{
	struct fi_rx_attr *ours = &offer->receive;

	if (hints->op_flags & ~RECEIVE_FLAGS || hints->msg_order & ~ours->msg_order || hints->comp_order ||
	    hints->size > QUEUE_SIZE_LIMIT || hints->iov_limit > ours->iov_limit)
		return refuse(offer, "rx_attr");
	ours->op_flags = hints->op_flags;
	ours->size = hints->size ? hints->size : ours->size;
	if (hints->total_buffered_recv)
		ours->total_buffered_recv = hints->total_buffered_recv;
	return true;
}

static bool fit_contexts(const struct offer *offer, size_t wanted, size_t *count)
{
	*count = larger(wanted, 1);
	return wanted == FI_SHARED_CONTEXT ? offer->transport->extended : wanted <= offer->domain.max_ep_tx_ctx;
}

static bool fit_endpoint(struct offer *offer, const struct fi_ep_attr *hints)
{
	struct fi_ep_attr *ours = &offer->endpoint;

	if (hints->type && hints->type != ours->type)
		return false;
	if ((hints->protocol && hints->protocol != ours->protocol) || hints->protocol_version > FRAME_VERSION ||
	    hints->max_msg_size > ours->max_msg_size || hints->max_order_raw_size > ours->max_order_raw_size ||
	    hints->max_order_war_size > ours->max_order_war_size ||
	    hints->max_order_waw_size > ours->max_order_waw_size || hints->auth_key_size ||
	    !fit_contexts(offer, hints->tx_ctx_cnt, &ours->tx_ctx_cnt) ||
	    !fit_contexts(offer, hints->rx_ctx_cnt, &ours->rx_ctx_cnt))
		return refuse(offer, "ep_attr");
	if (hints->mem_tag_format)
		ours->mem_tag_format = hints->mem_tag_format;
	return true;
}

static bool fit_domain(struct offer *offer, const struct fi_domain_attr *hints)
{
	struct fi_domain_attr *ours = &offer->domain;

	if (hints->cq_data_size > ours->cq_data_size || hints->mr_key_size > ours->mr_key_size ||
	    hints->mr_iov_limit > ours->mr_iov_limit || hints->ep_cnt > ours->ep_cnt || hints->mr_cnt > ours->mr_cnt ||
	    hints->max_ep_tx_ctx > ours->max_ep_tx_ctx || hints->max_ep_rx_ctx > ours->max_ep_rx_ctx ||
	    hints->max_ep_stx_ctx > ours->max_ep_stx_ctx || hints->max_ep_srx_ctx > ours->max_ep_srx_ctx ||
	    hints->auth_key_size)
		return refuse(offer, "domain_attr");
	ours->domain = hints->domain;
	ours->av_type = hints->av_type;
	ours->cq_cnt = larger(ours->cq_cnt, hints->cq_cnt);
	ours->cntr_cnt = larger(ours->cntr_cnt, hints->cntr_cnt);
	ours->threading = hints->threading ? hints->threading : ours->threading;
	ours->resource_mgmt = hints->resource_mgmt ? hints->resource_mgmt : ours->resource_mgmt;
	ours->control_progress = hints->control_progress ? hints->control_progress : ours->control_progress;
	ours->data_progress = hints->data_progress ? hints->data_progress : ours->data_progress;
	if (hints->mr_mode == LEGACY_MR_BASIC || hints->mr_mode == LEGACY_MR_SCALABLE)
		ours->mr_mode = hints->mr_mode;
	return true;
}

static bool fit(struct offer *offer, const struct fi_info *hints)
{
	offer->info.handle = hints->handle;
	return (!hints->ep_attr || fit_endpoint(offer, hints->ep_attr)) && fit_caps(offer, hints) &&
	       (!hints->tx_attr || fit_transmit(offer, hints->tx_attr)) &&
	       (!hints->rx_attr || fit_receive(offer, hints->rx_attr)) &&
	       (!hints->domain_attr || fit_domain(offer, hints->domain_attr));
}

static bool make_offer(struct offer *offer, enum fi_ep_type type, const struct query *query)
{
	static const struct fi_info no_hints;

	if (type == FI_EP_DGRAM && !offer->transport->open_mailbox)
		return false;
	offer_everything(offer, type);
	if (!fit(offer, query->hints ? query->hints : &no_hints))
		return false;
	offer->transmit.caps = offer->info.caps & TRANSMIT_CAPS;
	offer->receive.caps = offer->info.caps & RECEIVE_CAPS;
	offer->fabric = (struct fi_fabric_attr){ .prov_version = offer->transport->provider->version,
						 .api_version = query->version };
	if (query->version < FI_VERSION(1, 5) && !offer->domain.mr_mode)
		offer->domain.mr_mode = LEGACY_MR_SCALABLE;
	return true;
}

static bool copy_address(const union inet_address *address, void **bytes, size_t *length)
{
	*length = address ? address_length(address) : 0;
	if (!*length)
		return true;
	*bytes = malloc(*length);
	return *bytes && !address_export(address, *bytes, length);
}

static bool copy_name(char **name)
{
	return !*name || (*name = strdup(*name));
}

struct fi_info *info_copy(const struct fi_info *model, const union inet_address *source,
			  const union inet_address *destination)
{
	struct fi_info *info = fi_allocinfo();
	bool copied;

	if (!info)
		return NULL;
	info->caps = model->caps;
	info->addr_format = model->addr_format;
	info->handle = model->handle;
	if (model->tx_attr)
		*info->tx_attr = *model->tx_attr;
	if (model->rx_attr)
		*info->rx_attr = *model->rx_attr;
	if (model->ep_attr)
		*info->ep_attr = *model->ep_attr;
	if (model->domain_attr)
		*info->domain_attr = *model->domain_attr;
	if (model->fabric_attr)
		*info->fabric_attr = *model->fabric_attr;
	info->ep_attr->auth_key = info->domain_attr->auth_key = NULL;
	/* No name may still be the model's when the copy is freed, so all three are tried. */
	copied = copy_name(&info->domain_attr->name);
	copied &= copy_name(&info->fabric_attr->name);
	copied &= copy_name(&info->fabric_attr->prov_name);
	if (copied && copy_address(source, &info->src_addr, &info->src_addrlen) &&
	    copy_address(destination, &info->dest_addr, &info->dest_addrlen))
		return info;
	fi_freeinfo(info);
	return NULL;
}

static bool place_wanted(const struct local_place *place, const struct fi_info *hints)
{
	const char *fabric = hints && hints->fabric_attr ? hints->fabric_attr->name : NULL;
	const char *domain = hints && hints->domain_attr ? hints->domain_attr->name : NULL;

	return (!fabric || !strcmp(fabric, place->fabric)) && (!domain || !strcmp(domain, place->domain));
}

static struct fi_info *info_at(struct offer *offer, struct local_place *place, const struct fi_info *hints)
{
	int family = place->source.any.sa_family;

	if (hints && hints->addr_format)
		offer->info.addr_format = hints->addr_format;
	else if (family == AF_FOREIGN)
		offer->info.addr_format = FI_FORMAT_UNSPEC;
	else
		offer->info.addr_format = family == AF_INET ? FI_SOCKADDR_IN : FI_SOCKADDR_IN6;
	offer->fabric.name = place->fabric;
	offer->domain.name = place->domain;
	return info_copy(&offer->info, &place->source, &place->destination);
}

int provider_getinfo(const struct provider_transport *transport, const struct query *query, struct fi_info **infos)
{
	static const enum fi_ep_type types[] = { FI_EP_MSG, FI_EP_RDM, FI_EP_DGRAM };
	struct offer offer = { .transport = transport };
	struct fi_info **last = infos;
	struct places places;
	bool searched = false;

	*infos = NULL;
	if (query->flags & LAYER_PROBE)
		return -FI_ENODATA;
	for (size_t type = 0; type < sizeof(types) / sizeof(*types); type++) {
		if (!make_offer(&offer, types[type], query))
			continue;
		if (!searched && transport->find_places(query, &places))
			return -FI_ENODATA;
		searched = true;
		for (unsigned i = 0; i < places.count; i++) {
			if (!place_wanted(&places.list[i], query->hints))
				continue;
			*last = info_at(&offer, &places.list[i], query->hints);
			if (!*last) {
				fi_freeinfo(*infos);
				*infos = NULL;
				return -FI_ENOMEM;
			}
			last = &(*last)->next;
		}
	}
	return *infos ? 0 : -FI_ENODATA;
}
