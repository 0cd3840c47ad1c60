#include "rstream/link/fabric/opener.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/linker.h"
#include "rstream/base/log.h"
#include "rstream/base/space.h"
#include "rstream/base/sys.h"
#include "rstream/link/fabric/choice.h"
#include "rstream/link/fabric/choice_rdm.h"
#include "rstream/link/fabric/devices.h"
#include "rstream/link/fabric/loader.h"
#include "rstream/link/fabric/open_devices.h"
#include "rstream/link/fabric/trial.h"

#define REFUSAL_LIFE (10 * SECOND)

/* Asking libfabric takes milliseconds, which each of many streams should not spend on the same answer. */
static struct refusal {
	struct transport transport;
	union address local;
	enum reason why;
	uint64_t until;
} refusals[2 * MAX_TRANSPORTS];
static unsigned refusal_count;

/* The arguments of opener_create. */
struct opening {
	struct domain **domain;
	const struct transport *transport;
	const union address *local;
	int wait_set;
};

static struct lock opening_lock = LOCK_OF(RANK_OPENING);
static bool unusable, watching_exit;
static bool used_devices;
/* An open device is of no use in a child, which lacks its doorbell pages, or once the program has taken its number. */
static enum { DEVICES_OURS, DEVICES_STALE, DEVICES_STUCK } devices;
/* verbs lists the devices once, when it is loaded. */
static uint64_t listed_devices;
static bool must_list_again;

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
	lock(&opening_lock);
	unusable = true;
	unlock(&opening_lock);
}

static enum path bundled_path(const struct transport *transport)
{
	if (transport->path == PATH_SOCKETS || !strncmp(transport->provider, "fabsock_sockets", PROVIDER_NAME_SIZE))
		return PATH_SOCKETS;
	if (transport->path == PATH_RXD || !strncmp(transport->provider, "fabsock_rxd", PROVIDER_NAME_SIZE))
		return PATH_RXD;
	return PATH_KERNEL;
}

static bool has_connections_elsewhere(const struct library *library)
{
	struct fi_info *info = choice_make(library, NULL, true, NULL);

	if (info)
		library->freeinfo(info);
	return info;
}

static struct fi_info *choose(const struct opening *order, const struct library *library)
{
	char name[PROVIDER_NAME_SIZE + 1] = "";
	bool hardware = order->transport->path == PATH_HARDWARE;

	memcpy(name, order->transport->provider, PROVIDER_NAME_SIZE);

	/* No NIC owns a loopback address, but then both ends are here, and both take the first NIC's. */
	struct fi_info *info = choice_make(library, library->bundled || hardware ? NULL : name, hardware,
					   hardware && address_is_loopback(order->local) ? NULL : order->local);

	/* A NIC with connections serves only its own addresses, even if psm3 could drive it for any. */
	if (info || library->bundled || (hardware && has_connections_elsewhere(library)))
		return info;
	return choice_make_rdm(library, hardware ? NULL : name, order->local);
}

static enum reason open_domain(const struct opening *order, const struct library *library)
{
	struct fi_info *info = choose(order, library);

	if (!info)
		return REASON_NO_PROVIDER;

	struct domain *domain = library->calloc(1, sizeof *domain);

	if (!domain) {
		library->freeinfo(info);
		return REASON_MEMORY;
	}

	int error = domain_open(domain, library, info, order->wait_set);
	enum reason why = opener_reason(domain, error);

	if (error) {
		log_trace(NULL, "cannot open the %s transport: error %d", path_name(order->transport->path), -error);
		library->free(domain);
	} else {
		*order->domain = domain;
	}
	return why == REASON_LINK_FAILED ? REASON_NO_PROVIDER : why;
}

static enum reason open_standalone(const struct opening *order, enum path path)
{
	struct library library;

	if (!space_allow(SPACE_HEAP) || !space_allow(SPACE_BUNDLED_PROVIDER))
		return REASON_MEMORY;
	return loader_open_standalone(&library, path) ?: open_domain(order, &library);
}

static enum reason load_and_open(const struct opening *order)
{
	const struct transport *transport = order->transport;
	struct library library;

	if ((hidden_any_ceded() && used_devices) || devices == DEVICES_STALE) {
		open_devices_forget();
		devices = !devices_exist() || loader_drop_devices() ? DEVICES_OURS : DEVICES_STUCK;
	}
	if (must_list_again)
		loader_drop_devices();
	must_list_again = false;
	if (devices == DEVICES_STUCK &&
	    (transport->path == PATH_HARDWARE || !strncmp(transport->provider, "verbs", strlen("verbs"))))
		return REASON_NO_PROVIDER;

	enum reason why = bundled_path(transport) ? loader_open_layered_rxd(&library) : loader_open_stock(&library);

	if (why)
		return why;
	used_devices = true;
	return open_domain(order, &library);
}

/* All that the process itself would go through, up to the destructors. */
static void rehearse(const void *argument)
{
	struct opening order = *(const struct opening *)argument;

	order.wait_set = sys(epoll_create1, 0);
	if (!load_and_open(&order))
		domain_close(*order.domain);
	loader_unload();
}

/* Libraries under libfabric make system calls in their constructors that common seccomp filters kill for. */
static bool may_load(const struct opening *order)
{
	static enum { UNTRIED, SURVIVED, KILLED } verdict;

	if (verdict == UNTRIED && trial_is_needed())
		verdict = trial_survives(rehearse, order) ? SURVIVED : KILLED;
	if (verdict == KILLED)
		log_trace(NULL, "libfabric is not loaded: a trial failed under this process's seccomp filter");
	return verdict != KILLED;
}

static enum reason open_with_libfabric(const struct opening *order)
{
	enum reason why = REASON_NO_LIBFABRIC;

	if (order->transport->path == PATH_HARDWARE && !devices_exist())
		return REASON_NO_PROVIDER;
	if (!space_allow(SPACE_HEAP) || !space_allow(SPACE_LIBFABRIC))
		return REASON_MEMORY;
	if (!linker_enter()) {
		log_trace(NULL, "libfabric is not loaded: %s",
			  linker_allocator_is_thread_safe() ? "the program is loading a library itself"
							    : "the program's own malloc may not be thread-safe");
		return why;
	}
	watching_exit = watching_exit || !atexit(wait_at_exit);
	lock(&opening_lock);
	if (watching_exit && !unusable && may_load(order))
		why = load_and_open(order);
	unlock(&opening_lock);
	linker_leave();
	return why;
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

enum reason opener_create(struct domain **domain, const struct transport *transport, const union address *local,
			  int wait_set)
{
	enum reason why = recall_refusal(transport, local);

	if (why)
		return why;

	const struct opening order = { domain, transport, local, wait_set };
	enum path bundled = bundled_path(transport);

	why = loader_is_standalone(bundled) ? open_standalone(&order, bundled) : open_with_libfabric(&order);
	if (why == REASON_NO_LIBFABRIC || why == REASON_NO_PROVIDER)
		refusals[refusal_count++ % ARRAY_LENGTH(refusals)] =
			(struct refusal){ *transport, *local, why, clock_now() + REFUSAL_LIFE };
	return why;
}

bool opener_uses_libfabric(const struct transport *transport)
{
	return !loader_is_standalone(bundled_path(transport));
}

bool opener_is_out_of_date(void)
{
	return listed_devices != devices_fingerprint();
}

void opener_start_afresh(void)
{
	listed_devices = devices_fingerprint();
	must_list_again = used_devices;
	memset(refusals, 0, sizeof refusals);
}

void opener_load_ahead(const struct transport *transport)
{
	enum path bundled = bundled_path(transport);
	struct library unused;

	if (loader_is_standalone(bundled) && space_allow(SPACE_BUNDLED_PROVIDER))
		loader_open_standalone(&unused, bundled);
}

void opener_unload(void)
{
	lock(&opening_lock);
	if (!unusable)
		loader_unload();
	unusable = true;
	unlock(&opening_lock);
}

void opener_forget(void)
{
	/* A libfabric that was half started has locks that nobody will release. */
	unusable |= load_relaxed(&opening_lock.word) != LOCK_FREE;
	opening_lock = (struct lock)LOCK_OF(RANK_OPENING);
	devices = used_devices ? DEVICES_STALE : DEVICES_OURS;
	loader_forget();
}
