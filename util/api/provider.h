/* Makes a libfabric provider of a transport. This is all of util/api/ that a provider needs. */
#pragma once

#include "util/wire/transport.h"

/* Marks a protocol number as a provider's own. libfabric's headers lack FI_PROV_SPECIFIC from 1.21 on. */
#define PROVIDER_SPECIFIC (UINT32_C(1) << 31)

struct fi_provider *fi_prov_ini(void);

/* What a provider's getinfo and fabric calls come down to. */
int provider_getinfo(const struct provider_transport *transport, const struct query *query, struct fi_info **infos);
int provider_open_fabric(const struct provider_transport *transport, const struct fi_fabric_attr *attr,
			 struct fid_fabric **result, void *context);

/* Defines a struct fi_provider whose calls go to `transport`. */
#define PROVIDER_DEFINE(variable, provider_name, transport)                                                            \
	static int get_info(uint32_t version, const char *node, const char *service, uint64_t flags,                   \
			    const struct fi_info *hints, struct fi_info **infos)                                       \
	{                                                                                                              \
		return provider_getinfo(&(transport), &(struct query){ version, node, service, flags, hints }, infos); \
	}                                                                                                              \
	static int open_fabric(struct fi_fabric_attr *attr, struct fid_fabric **result, void *context)                 \
	{                                                                                                              \
		return provider_open_fabric(&(transport), attr, result, context);                                      \
	}                                                                                                              \
	struct fi_provider variable = {                                                                                \
		.version = FI_VERSION(0, 1), .name = (provider_name), .getinfo = get_info, .fabric = open_fabric       \
	}
