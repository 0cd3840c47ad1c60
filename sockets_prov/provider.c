#include "sockets_prov/sockets.h"

#include "util/place.h"

static struct fi_provider provider;

static const struct transport transport = {
	.provider = &provider,
	.protocol = FI_PROV_SPECIFIC | 0x667301,
	.extended = true,
	.network_size = sizeof(struct sockets_network),
	.find_places = places_on_interfaces,
	.bind = tcp_bind,
	.connect = tcp_connect,
	.open_mailbox = udp_open_mailbox,
};

static int get_info(uint32_t version, const char *node, const char *service, uint64_t flags,
		    const struct fi_info *hints, struct fi_info **infos)
{
	return provider_getinfo(&transport, &(struct query){ version, node, service, flags, hints }, infos);
}

static int open_fabric(struct fi_fabric_attr *attr, struct fid_fabric **result, void *context)
{
	return provider_open_fabric(&transport, attr, result, context);
}

static struct fi_provider provider = {
	.version = PROVIDER_VERSION,
	.name = "fabsock_sockets",
	.getinfo = get_info,
	.fabric = open_fabric,
};

FI_EXT_INI
{
	provider.fi_version = fi_version();
	return &provider;
}
