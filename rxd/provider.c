#include "util/api/provider.h"
#include "rxd/session.h"
#include "util/wire/place.h"

static int find_places(const struct query *query, struct places *places)
{
	struct rxd_settings settings;
	int error = rxd_settings_read(&settings);

	if (error)
		return error;
	return *settings.carrier ? carrier_find_places(settings.carrier, query, places)
				 : places_on_interfaces(query, places);
}

static int open_network(struct transport_network *base)
{
	struct rxd_network *network = rxd_network_of(base);
	int error = rxd_settings_read(&network->settings);

	base->spin_count = network->settings.spin_count;
	session_init_all(network);
	return error;
}

static const struct provider_transport transport = {
	.provider = &rxd_provider,
	.protocol = PROVIDER_SPECIFIC | 0x667302,
	.network_size = sizeof(struct rxd_network),
	.find_places = find_places,
	.open = open_network,
	.close = session_close_all,
	.bind = port_bind,
	.connect = session_connect,
};

PROVIDER_DEFINE(rxd_provider, "fabsock_rxd", transport);

FI_EXT_INI
{
	rxd_provider.fi_version = fi_version();
	rxd_settings_define();
	return &rxd_provider;
}
