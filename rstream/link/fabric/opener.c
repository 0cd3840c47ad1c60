#include "rstream/link/fabric/opener.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/log.h"
#include "rstream/base/space.h"
#include "rstream/base/sys.h"
#include "rstream/link/fabric/choice.h"
#include "rstream/link/fabric/loader.h"

#define REFUSAL_LIFE (10 * SECOND)

/* Asking libfabric takes milliseconds, which each of many streams should not spend on the same answer. */
static struct refusal {
	struct transport transport;
	union address local;
	enum reason why;
	uint64_t until;
} refusals[2 * MAX_TRANSPORTS];
static unsigned refusal_count;

static struct lock opening = LOCK_OF(RANK_OPENING);
static bool unusable, watching_exit;
static bool used_devices;
/* An open device is of no use in a child, which lacks its doorbell pages, or once the program has taken its number. */
static enum { DEVICES_OURS, DEVICES_STALE, DEVICES_STUCK } devices;

enum reason opener_reason(const struct domain *domain, int error)
{
	switch (-error) {
	case 0:
		return REASON_NONE;
	case ENOMEM:
		return domain->pins_memory ? REASON_MEMLOCK : REASON_MEMORY;
	case EPERM:
		return domain->pins_memory ? REASON_MEMLOCK : REASON_LINK_FAILED;
	case ENOBUFS:
		return REASON_MEMORY;
	case EMFILE:
	case ENFILE:
		return REASON_DESCRIPTORS;
	case EPROTO:
		return REASON_PEER_BROKEN;
	case EPROTONOSUPPORT:
		return REASON_VERSION;
	default:
		return REASON_LINK_FAILED;
	}
}

/* libfabric's destructor frees its providers, so exit must not reach it while they are being asked. */
static void wait_at_exit(void)
{
	lock(&opening);
	unusable = true;
	unlock(&opening);
}

/* Most machines have no RDMA device, and they are spared the loading of libfabric. */
static bool has_rdma_device(void)
{
	_Alignas(struct dirent64) char entries[512];
	int folder = HIDDEN(sys(openat, AT_FDCWD, "/sys/class/infiniband", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
	long length = folder < 0 ? 0 : sys(getdents64, folder, entries, sizeof entries);

	hidden_close(&folder);
	for (long at = 0; at < length; at += ((struct dirent64 *)(entries + at))->d_reclen)
		if (entries[at + offsetof(struct dirent64, d_name)] != '.')
			return true;
	return false;
}

static enum path bundled_path(const struct transport *transport, const char *name)
{
	if (transport->path == PATH_SOCKETS || !strcmp(name, "fabsock_sockets"))
		return PATH_SOCKETS;
	return transport->path == PATH_RXD || !strcmp(name, "fabsock_rxd") ? PATH_RXD : PATH_KERNEL;
}

static enum reason open_domain(struct domain *domain, const struct transport *transport, const union address *local,
			       int wait_set)
{
	char name[PROVIDER_NAME_SIZE + 1] = "";
	struct library library;

	memcpy(name, transport->provider, PROVIDER_NAME_SIZE);

	bool hardware = transport->path == PATH_HARDWARE;
	enum path bundled = bundled_path(transport, name);

	if (hardware && !has_rdma_device())
		return REASON_NO_PROVIDER;
	if (!space_allow(SPACE_HEAP) || !space_allow(SPACE_LIBFABRIC) ||
	    (!bundled && !space_allow(SPACE_STOCK_PROVIDERS)))
		return REASON_MEMORY;
	if ((hidden_any_ceded() && used_devices) || devices == DEVICES_STALE)
		devices = !has_rdma_device() || loader_drop_devices() ? DEVICES_OURS : DEVICES_STUCK;
	if (devices == DEVICES_STUCK && (hardware || !strcmp(name, "verbs")))
		return REASON_NO_PROVIDER;

	enum reason why = bundled ? loader_open_bundled(&library, bundled) : loader_open_stock(&library);

	if (why)
		return why;
	used_devices |= !bundled;

	/* No NIC owns a loopback address, but then both ends are here, and both take the first NIC's. */
	struct fi_info *info = choice_make(&library, bundled || hardware ? NULL : name, hardware,
					   hardware && address_is_loopback(local) ? NULL : local);

	if (!info)
		return REASON_NO_PROVIDER;

	int error = domain_open(domain, &library, info, wait_set);

	if (error)
		log_trace(NULL, "cannot open the %s transport: error %d", path_name(transport->path), -error);
	why = opener_reason(domain, error);
	return why == REASON_LINK_FAILED ? REASON_NO_PROVIDER : why;
}

static enum reason recall_refusal(const struct transport *transport, const union address *local)
{
	uint64_t now = clock_now();

	for (const struct refusal *refusal = refusals; refusal < refusals + ARRAY_LENGTH(refusals); refusal++)
		if (now < refusal->until && !memcmp(&refusal->transport, transport, sizeof *transport) &&
		    address_same_host(&refusal->local, local))
			return refusal->why;
	return REASON_NONE;
}

enum reason opener_open(struct domain *domain, const struct transport *transport, const union address *local,
			int wait_set)
{
	enum reason why = recall_refusal(transport, local);

	if (why)
		return why;
	if (!watching_exit && atexit(wait_at_exit))
		return REASON_NO_LIBFABRIC;
	watching_exit = true;
	lock(&opening);
	why = unusable ? REASON_NO_LIBFABRIC : open_domain(domain, transport, local, wait_set);
	unlock(&opening);
	if (why == REASON_NO_LIBFABRIC || why == REASON_NO_PROVIDER)
		refusals[refusal_count++ % ARRAY_LENGTH(refusals)] =
			(struct refusal){ *transport, *local, why, clock_now() + REFUSAL_LIFE };
	return why;
}

enum reason opener_create(struct domain **domain, size_t size, const struct transport *transport,
			  const union address *local, int wait_set)
{
	*domain = calloc(1, size);

	enum reason why = *domain ? opener_open(*domain, transport, local, wait_set) : REASON_MEMORY;

	if (why)
		free(*domain);
	return why;
}

void opener_unload(void)
{
	lock(&opening);
	if (!unusable)
		loader_unload();
	unusable = true;
	unlock(&opening);
}

void opener_forget(void)
{
	/* A libfabric that was half started has locks that nobody will release. */
	unusable |= load_relaxed(&opening.word) != LOCK_FREE;
	opening = (struct lock)LOCK_OF(RANK_OPENING);
	devices = used_devices ? DEVICES_STALE : DEVICES_OURS;
}
