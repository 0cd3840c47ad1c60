#include "rstream/link/fabric/choice.h"

#include <ifaddrs.h>
#include <string.h>

#include "rstream/protocol/window.h"

struct fi_info *choice_hints(const struct library *library, const char *provider)
{
	struct fi_info *hints = library->dupinfo(NULL);

	if (!hints)
		return NULL;
	hints->caps = FI_MSG | FI_RMA | FI_SEND | FI_RECV | FI_WRITE | FI_REMOTE_WRITE;
	hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
	hints->ep_attr->type = FI_EP_MSG;
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS | FI_ORDER_SAW | FI_ORDER_WAW;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->domain_attr->threading = FI_THREAD_DOMAIN;
	hints->domain_attr->control_progress = hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
	if (!provider)
		return hints;
	if (!(hints->fabric_attr->prov_name = library->calloc(1, strlen(provider) + 1))) {
		library->freeinfo(hints);
		return NULL;
	}
	stpcpy(hints->fabric_attr->prov_name, provider);
	return hints;
}

bool choice_is_usable(const struct fi_info *info)
{
	return info->ep_attr->protocol != FI_PROTO_RDMA_CM_IB_XRC && info->rx_attr->size >= WINDOW_FEWEST_RECEIVES &&
	       info->tx_attr->size >= 2 && info->ep_attr->max_msg_size >= WINDOW_LONGEST_WRITE &&
	       info->domain_attr->mr_key_size <= sizeof(uint64_t);
}

static bool is_software(const char *provider)
{
	return !provider || !strcmp(provider, "tcp") || !strcmp(provider, "net") || !strcmp(provider, "sockets") ||
	       !strncmp(provider, "fabsock_", 8) || strchr(provider, ';');
}

static bool owns(const struct fi_info *info, const union address *local)
{
	union address source;

	return address_parse(&source, info->src_addr, info->src_addrlen) && address_same_host(&source, local);
}

static bool is_usable_hardware(const struct fi_info *info)
{
	return choice_is_usable(info) && !is_software(info->fabric_attr->prov_name);
}

struct fi_info *choice_at(const struct library *library, struct fi_info *hints, const union address *local,
			  bool (*fits)(const struct fi_info *info))
{
	struct fi_info *offers = NULL, *chosen = NULL;

	if (!hints)
		return NULL;
	hints->addr_format = local->any.sa_family == AF_INET ? FI_SOCKADDR_IN : FI_SOCKADDR_IN6;
	if (library_store_address(library, local, &hints->src_addr, &hints->src_addrlen) &&
	    !library->getinfo(LIBRARY_API_VERSION, NULL, NULL, 0, hints, &offers)) {
		for (const struct fi_info *offer = offers; offer && !chosen; offer = offer->next)
			if (fits(offer) && owns(offer, local))
				chosen = library->dupinfo(offer);
		library->freeinfo(offers);
	}
	library->freeinfo(hints);
	/* libfabric fills this in, but not for a provider that was asked directly. */
	if (chosen)
		chosen->fabric_attr->api_version = LIBRARY_API_VERSION;
	return chosen;
}

static struct fi_info *choose_at(const struct library *library, const char *provider, bool hardware,
				 const union address *local)
{
	return choice_at(library, choice_hints(library, provider), local,
			 hardware ? is_usable_hardware : choice_is_usable);
}

static bool take_routable(union address *address, const struct sockaddr *from)
{
	if (!from || (from->sa_family != AF_INET && from->sa_family != AF_INET6))
		return false;
	address_parse(address, from, from->sa_family == AF_INET ? sizeof address->v4 : sizeof address->v6);
	return !address_is_loopback(address) &&
	       (from->sa_family == AF_INET || !IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr));
}

struct fi_info *choice_make(const struct library *library, const char *provider, bool hardware,
			    const union address *local)
{
	struct fi_info *chosen = NULL;
	struct ifaddrs *interfaces;
	union address address;

	if (local)
		return choose_at(library, provider, hardware, local);
	/* Given no address, verbs looks up "localhost", and libc's resolver reads the program's own environment. */
	if (getifaddrs(&interfaces))
		return NULL;
	for (const struct ifaddrs *at = interfaces; at && !chosen; at = at->ifa_next)
		if (take_routable(&address, at->ifa_addr))
			chosen = choose_at(library, provider, hardware, &address);
	freeifaddrs(interfaces);
	return chosen;
}
