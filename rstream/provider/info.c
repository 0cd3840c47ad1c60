/* What the provider says of itself, and the translation between its fi_info and the core's. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rstream/link/fabric/choice.h"
#include "rstream/provider/provider.h"

#define CAPABILITIES (FI_MSG | FI_SEND | FI_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM)
/* libfabric marks the questions of its own layering providers with this. */
#define LAYERING_PROBE (UINT64_C(1) << 59)

enum { DEFAULT_LINGER = 5000, MOST_VECTORS = 1024 };

const struct library linked_library = { fi_getinfo, fi_fabric, fi_dupinfo, fi_freeinfo, calloc, free, false };

static int get_info(uint32_t version, const char *node, const char *service, uint64_t flags,
		    const struct fi_info *hints, struct fi_info **info);

static void clean_up(void)
{
}

static struct fi_provider provider = {
	.version = FI_VERSION(0, 1),
	.name = "fabsock_rstream",
	.getinfo = get_info,
	.cleanup = clean_up,
};

static bool copy_name(char **to, const char *from)
{
	return !from || !*from || (*to = strdup(from));
}

static bool copy_address(void **to, size_t *length, const void *from, size_t from_length)
{
	union address address;

	return !from || (address_parse(&address, from, from_length) &&
			 library_store_address(&linked_library, &address, to, length));
}

/* Our fabrics are named CORE:FABRIC. A hint may give CORE alone. */
static bool name_core(struct fi_fabric_attr *core, const char *name)
{
	char *setting = NULL;

	if (!name) {
		fi_param_get_str(&provider, "core", &setting);
		return copy_name(&core->prov_name, setting);
	}

	size_t length = strcspn(name, ":");

	return (core->prov_name = strndup(name, length)) && copy_name(&core->name, name + length + !!name[length]);
}

static int ask_core(const char *node, const char *service, uint64_t flags, const struct fi_info *ours,
		    struct fi_info **offers)
{
	struct fi_info *hints = choice_hints(&linked_library, NULL);
	int error = -FI_ENODATA;

	if (!hints)
		return -FI_ENOMEM;
	hints->addr_format = ours->addr_format;
	if (name_core(hints->fabric_attr, ours->fabric_attr ? ours->fabric_attr->name : NULL) &&
	    copy_name(&hints->domain_attr->name, ours->domain_attr ? ours->domain_attr->name : NULL) &&
	    copy_address(&hints->src_addr, &hints->src_addrlen, ours->src_addr, ours->src_addrlen) &&
	    copy_address(&hints->dest_addr, &hints->dest_addrlen, ours->dest_addr, ours->dest_addrlen))
		error = fi_getinfo(LIBRARY_API_VERSION, node, service, flags, hints, offers);
	fi_freeinfo(hints);
	return error;
}

static bool can_carry(const struct fi_info *core)
{
	return choice_is_usable(core) && (core->addr_format == FI_SOCKADDR || core->addr_format == FI_SOCKADDR_IN ||
					  core->addr_format == FI_SOCKADDR_IN6);
}

struct fi_info *info_find_core(const struct fi_info *info)
{
	struct fi_info *offers, *found = NULL;

	if (ask_core(NULL, NULL, 0, info, &offers))
		return NULL;
	for (const struct fi_info *offer = offers; offer && !found; offer = offer->next)
		if (can_carry(offer))
			found = fi_dupinfo(offer);
	fi_freeinfo(offers);
	return found;
}

static void set_attributes(struct fi_info *info, const struct fi_info *core)
{
	info->caps = CAPABILITIES;
	info->addr_format = core->addr_format;
	*info->tx_attr = (struct fi_tx_attr){ .caps = FI_MSG | FI_SEND,
					      .msg_order = FI_ORDER_SAS,
					      .inject_size = LINK_WINDOW / 2,
					      .size = LINK_WINDOW,
					      .iov_limit = MOST_VECTORS };
	*info->rx_attr = (struct fi_rx_attr){
		.caps = FI_MSG | FI_RECV, .msg_order = FI_ORDER_SAS, .size = LINK_WINDOW, .iov_limit = MOST_VECTORS
	};
	*info->ep_attr = (struct fi_ep_attr){ .type = FI_EP_SOCK_STREAM,
					      .protocol = FI_PROTO_UNSPEC,
					      .protocol_version = GREETING_VERSION,
					      .max_msg_size = SIZE_MAX / 2,
					      .tx_ctx_cnt = 1,
					      .rx_ctx_cnt = 1 };
	*info->domain_attr = (struct fi_domain_attr){ .threading = FI_THREAD_SAFE,
						      .control_progress = FI_PROGRESS_MANUAL,
						      .data_progress = FI_PROGRESS_MANUAL,
						      .resource_mgmt = FI_RM_ENABLED,
						      .ep_cnt = core->domain_attr->ep_cnt,
						      .max_ep_tx_ctx = 1,
						      .max_ep_rx_ctx = 1,
						      .caps = FI_LOCAL_COMM | FI_REMOTE_COMM };
}

static struct fi_info *describe(const struct fi_info *core)
{
	const struct fi_fabric_attr *fabric = core->fabric_attr;
	struct fi_info *info = fi_allocinfo();

	if (!info)
		return NULL;
	set_attributes(info, core);
	if (asprintf(&info->fabric_attr->name, "%s:%s", fabric->prov_name, fabric->name ? fabric->name : "") < 0)
		info->fabric_attr->name = NULL;
	if (info->fabric_attr->name && copy_name(&info->domain_attr->name, core->domain_attr->name) &&
	    copy_address(&info->src_addr, &info->src_addrlen, core->src_addr, core->src_addrlen) &&
	    copy_address(&info->dest_addr, &info->dest_addrlen, core->dest_addr, core->dest_addrlen))
		return info;
	fi_freeinfo(info);
	return NULL;
}

/* A program that takes whatever comes first would not expect a stream, so one has to be asked for. */
static bool is_asked_for(const struct fi_info *hints)
{
	enum fi_ep_type type = hints->ep_attr ? hints->ep_attr->type : FI_EP_UNSPEC;
	const char *name = hints->fabric_attr ? hints->fabric_attr->prov_name : NULL;

	return type == FI_EP_SOCK_STREAM || (type == FI_EP_UNSPEC && name && !strcasecmp(name, provider.name));
}

static bool can_satisfy(const struct fi_info *hints)
{
	const struct fi_domain_attr *domain = hints->domain_attr;
	const struct fi_tx_attr *tx = hints->tx_attr;
	const struct fi_rx_attr *rx = hints->rx_attr;

	if (tx && (tx->caps & ~CAPABILITIES || tx->inject_size > LINK_WINDOW / 2 || tx->iov_limit > MOST_VECTORS))
		return false;
	if (rx && (rx->caps & ~CAPABILITIES || rx->iov_limit > MOST_VECTORS))
		return false;
	if (domain && (domain->data_progress == FI_PROGRESS_AUTO || domain->control_progress == FI_PROGRESS_AUTO ||
		       domain->cq_data_size))
		return false;
	return !(hints->caps & ~CAPABILITIES);
}

static int get_info(uint32_t version, const char *node, const char *service, uint64_t flags,
		    const struct fi_info *hints, struct fi_info **info)
{
	struct fi_info *offers, **tail = info;

	(void)version;
	*info = NULL;
	if (FI_MAJOR(fi_version()) > 1 || flags & LAYERING_PROBE || !hints || !is_asked_for(hints) ||
	    !can_satisfy(hints))
		return -FI_ENODATA;

	int error = ask_core(node, service, flags, hints, &offers);

	if (error)
		return error;
	for (const struct fi_info *offer = offers; offer; offer = offer->next)
		if (can_carry(offer) && (*tail = describe(offer)))
			tail = &(*tail)->next;
	fi_freeinfo(offers);
	return *info ? 0 : -FI_ENODATA;
}

uint64_t info_linger(void)
{
	int milliseconds = DEFAULT_LINGER;

	fi_param_get_int(&provider, "linger", &milliseconds);
	return (milliseconds < 0 ? DEFAULT_LINGER : milliseconds) * MILLISECOND;
}

int info_copy_address(const union address *address, void *buffer, size_t *length)
{
	size_t room = *length;

	if (!address->any.sa_family)
		return -FI_EOPBADSTATE;
	*length = address_length(address);
	if (room)
		memcpy(buffer, address, least(room, *length));
	return room < *length ? -FI_ETOOSMALL : 0;
}

static int get_option(struct fid *fid, int level, int name, void *value, size_t *length)
{
	bool is_buffer = name == FI_OPT_SEND_BUF_SIZE || name == FI_OPT_RECV_BUF_SIZE;

	(void)fid;
	if (level != FI_OPT_ENDPOINT || (!is_buffer && name != FI_OPT_CM_DATA_SIZE))
		return -FI_ENOPROTOOPT;
	if (*length < sizeof(size_t))
		return -FI_ETOOSMALL;
	*(size_t *)value = is_buffer ? LINK_WINDOW : 0;
	*length = sizeof(size_t);
	return 0;
}

struct fi_ops_ep endpoint_options = {
	.size = sizeof endpoint_options,
	.getopt = get_option,
	UNSUPPORTED(fi_ops_ep, cancel),
	UNSUPPORTED(fi_ops_ep, setopt),
	UNSUPPORTED(fi_ops_ep, tx_ctx),
	UNSUPPORTED(fi_ops_ep, rx_ctx),
	UNSUPPORTED(fi_ops_ep, rx_size_left),
	UNSUPPORTED(fi_ops_ep, tx_size_left),
};

struct fi_provider *info_describe_provider(void)
{
	provider.fi_version = fi_version();
	fi_param_define(&provider, "core", FI_PARAM_STRING, "The MSG provider that carries the streams (default: any)");
	fi_param_define(&provider, "linger", FI_PARAM_INT,
			"Milliseconds that fi_close waits for the peer to take the last bytes (default: %d)",
			DEFAULT_LINGER);
	return &provider;
}
