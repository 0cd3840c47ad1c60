#include "sockets_prov/sockets.h"

#include "util/api/provider.h"
#include "util/provider_controls.h"
#include "util/wire/place.h"

extern struct fi_provider sockets_provider;

static const struct provider_transport transport = {
	.provider = &sockets_provider,
	.protocol = PROTOCOL_SOCKETS,
	.extended = true,
	.network_size = sizeof(struct sockets_network),
	.find_places = places_on_interfaces,
	.bind = tcp_bind,
	.connect = tcp_connect,
	.open_mailbox = udp_open_mailbox,
};

PROVIDER_DEFINE(sockets_provider, "fabsock_sockets", transport);

FI_EXT_INI
{
	sockets_provider.fi_version = fi_version();
	return &sockets_provider;
}
