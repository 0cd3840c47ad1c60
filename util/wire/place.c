#include "util/wire/place.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <unistd.h>

int place_route(const union inet_address *destination, union inet_address *source, int *mtu)
{
	bool v4 = destination->any.sa_family == AF_INET;
	int fd = socket(destination->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	socklen_t size = sizeof(*mtu);
	int error = 0;

	if (fd < 0)
		return -errno;
	if (connect(fd, &destination->any, address_length(destination)) ||
	    (mtu && getsockopt(fd, v4 ? IPPROTO_IP : IPPROTO_IPV6, v4 ? IP_MTU : IPV6_MTU, mtu, &size)))
		error = -errno;
	if (!error && source) {
		error = address_of_socket(source, fd);
		address_set_port(source, 0);
	}
	close(fd);
	return error;
}

static uint8_t *host_bytes(union inet_address *address, size_t *length)
{
	bool v4 = address->any.sa_family == AF_INET;

	*length = v4 ? sizeof(struct in_addr) : sizeof(struct in6_addr);
	return v4 ? (uint8_t *)&address->v4.sin_addr : address->v6.sin6_addr.s6_addr;
}

/* Writes the network that `address` would be in under the interface's mask, as in "192.0.2.0/24". */
static void name_network(char name[FI_NAME_MAX], union inet_address address, const struct ifaddrs *interface)
{
	char text[INET6_ADDRSTRLEN];
	union inet_address mask = address;
	unsigned prefix = 0;
	size_t length;
	uint8_t *bytes = host_bytes(&address, &length);
	const uint8_t *mask_bytes = host_bytes(&mask, &length);

	memcpy(&mask, interface->ifa_netmask, address_length(&address));
	for (size_t i = 0; i < length; i++) {
		bytes[i] &= mask_bytes[i];
		prefix += __builtin_popcount(mask_bytes[i]);
	}
	inet_ntop(address.any.sa_family, bytes, text, sizeof(text));
	snprintf(name, FI_NAME_MAX, "%s/%u", text, prefix);
}

static bool describe(struct local_place *place, const struct ifaddrs *interface)
{
	if (!(interface->ifa_flags & IFF_UP) || !interface->ifa_netmask ||
	    !address_import(&place->source, interface->ifa_addr, sizeof(struct sockaddr_in6)))
		return false;
	name_network(place->fabric, place->source, interface);
	snprintf(place->domain, sizeof(place->domain), "%s", interface->ifa_name);
	return true;
}

/* Lower comes first. Link-local addresses mean nothing to a peer, so they serve only when named. */
enum { RANK_LINK_LOCAL = 4 };

static int rank(const struct local_place *place, const struct ifaddrs *interface)
{
	bool v6 = place->source.any.sa_family == AF_INET6;

	if (v6 && IN6_IS_ADDR_LINKLOCAL(&place->source.v6.sin6_addr))
		return RANK_LINK_LOCAL;
	return (interface->ifa_flags & IFF_LOOPBACK ? 2 : 0) + v6;
}

static void list_interfaces(const struct ifaddrs *all, int family, struct places *places)
{
	for (int wanted = 0; wanted < RANK_LINK_LOCAL; wanted++) {
		for (const struct ifaddrs *each = all; each && places->count < PLACE_LIMIT; each = each->ifa_next) {
			struct local_place place = { 0 };

			if (describe(&place, each) && rank(&place, each) == wanted &&
			    (!family || family == place.source.any.sa_family))
				places->list[places->count++] = place;
		}
	}
}

static bool has_address(const struct ifaddrs *interface, const union inet_address *source, struct local_place *place)
{
	char network[FI_NAME_MAX];

	if (!describe(place, interface) || place->source.any.sa_family != source->any.sa_family)
		return false;
	if (!(interface->ifa_flags & IFF_LOOPBACK))
		return address_same_host(&place->source, source);
	name_network(network, *source, interface);
	return !strcmp(network, place->fabric);
}

static void find_interface(const struct ifaddrs *all, const union inet_address *source, struct places *places)
{
	for (; all && !places->count; all = all->ifa_next)
		places->count = has_address(all, source, places->list);
}

static int family_wanted(const struct fi_info *hints)
{
	switch (hints ? hints->addr_format : FI_FORMAT_UNSPEC) {
	case FI_FORMAT_UNSPEC:
	case FI_SOCKADDR:
		return AF_UNSPEC;
	case FI_SOCKADDR_IN:
		return AF_INET;
	case FI_SOCKADDR_IN6:
		return AF_INET6;
	default:
		return -1;
	}
}

/* An address that is given narrows the family; one of another family fails. */
static bool take_hint(union inet_address *address, const void *bytes, size_t length, int *family)
{
	if (!bytes)
		return true;
	if (!address_import(address, bytes, smaller(length, sizeof(struct sockaddr_in6))) ||
	    (*family && *family != address->any.sa_family))
		return false;
	*family = address->any.sa_family;
	return true;
}

/* The node and service replace the hint for the end that they name. */
static int read_addresses(const struct query *query, union inet_address *source, union inet_address *destination,
			  int *family)
{
	const struct fi_info *hints = query->hints;
	bool named = query->node || query->service, local = query->flags & FI_SOURCE;
	int flags = (local ? AI_PASSIVE : 0) | (query->flags & FI_NUMERICHOST ? AI_NUMERICHOST : 0);

	if (hints && !(named && local) && !take_hint(source, hints->src_addr, hints->src_addrlen, family))
		return -FI_ENODATA;
	if (hints && !(named && !local) && !take_hint(destination, hints->dest_addr, hints->dest_addrlen, family))
		return -FI_ENODATA;
	if (named && address_resolve(local ? source : destination, query->node, query->service, *family, flags))
		return -FI_ENODATA;
	if (!source->any.sa_family && destination->any.sa_family && place_route(destination, source, NULL))
		return -FI_ENODATA;
	if (source->any.sa_family)
		*family = source->any.sa_family;
	return 0;
}

int places_on_interfaces(const struct query *query, struct places *places)
{
	union inet_address source = { .foreign = { 0 } }, destination = source;
	int family = family_wanted(query->hints);
	struct ifaddrs *all;

	places->count = 0;
	if (family < 0 || read_addresses(query, &source, &destination, &family))
		return -FI_ENODATA;

	bool named = source.any.sa_family && !address_is_wildcard(&source);

	if (!getifaddrs(&all)) {
		if (named)
			find_interface(all, &source, places);
		else
			list_interfaces(all, family, places);
		freeifaddrs(all);
	} else if (named) {
		/* Without AF_NETLINK the interface is unknown, but bind needs only the address. */
		places->list[places->count++] = (struct local_place){ .fabric = "ip", .domain = "any" };
	} else {
		return -FI_ENODATA;
	}
	for (unsigned i = 0; i < places->count; i++) {
		if (source.any.sa_family)
			places->list[i].source = source;
		places->list[i].destination = destination;
	}
	return 0;
}

union inet_address place_reachable(const union inet_address *address)
{
	struct places places = { .count = 0 };
	struct ifaddrs *all;

	if (!address_is_wildcard(address) || getifaddrs(&all))
		return *address;
	list_interfaces(all, address->any.sa_family, &places);
	freeifaddrs(all);
	if (!places.count)
		return *address;
	address_set_port(&places.list[0].source, address_port(address));
	return places.list[0].source;
}
