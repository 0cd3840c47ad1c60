#include "rstream/link/transport.h"

#include <errno.h>

#include "rstream/base/pool.h"
#include "rstream/base/shared.h"
#include "rstream/link/budget.h"
#include "rstream/link/fabric/fabric.h"
#include "rstream/link/shm/shm.h"

_Atomic unsigned transport_driven_links;
static struct pool shm_links = POOL_OF(struct shm_link);

/* FNV-1a, never 0. */
uint32_t transport_code(const struct transport *transport)
{
	uint32_t code = 2166136261U;

	for (size_t i = 0; i < sizeof *transport; i++)
		code = (code ^ ((const uint8_t *)transport)[i]) * 16777619U;
	return code ?: 1;
}

bool transport_can_leave_host(const struct transport *transport)
{
	return transport->path != PATH_SHM;
}

bool transport_any_can_leave_host(void)
{
	for (unsigned i = 0; i < settings.transport_count; i++)
		if (transport_can_leave_host(&settings.transports[i]))
			return true;
	return false;
}

bool transport_is_driven(const struct transport *transport)
{
	return transport->path != PATH_SHM;
}

static void dispose_of_shm(struct shm_link *shm, void *memory)
{
	shared_unmap_rings(memory, shm_size(shm->link.window));
	pool_put(&shm_links, shm);
}

static struct link *map_shm(int fd, uint32_t window, int side, enum reason *why)
{
	struct shm_link *shm = fd < 0 ? NULL : pool_get(&shm_links);
	void *memory = shm ? shared_map_rings(fd, shm_size(window)) : NULL;

	if (!memory) {
		if (shm)
			pool_put(&shm_links, shm);
		*why = fd == -1 || fd == -EMFILE ? REASON_DESCRIPTORS : REASON_MEMORY;
		return NULL;
	}
	if (!shm_open_link(shm, memory, window, side)) {
		dispose_of_shm(shm, memory);
		*why = REASON_VERSION;
		return NULL;
	}
	shm->dispose = dispose_of_shm;
	return &shm->link;
}

static bool has_memory_for(const struct link_spec *request, enum reason *why)
{
	*why = REASON_MEMORY;
	return budget_used + shm_size(request->window) <= settings.memory;
}

/* A link that grows counts its own. */
static size_t fixed_memory(const struct link *link)
{
	return link->ops->grow ? 0 : shm_size(link->window);
}

static struct link *count(struct link *link)
{
	if (link) {
		budget_used += fixed_memory(link);
		transport_driven_links += link_needs_progress(link);
	}
	return link;
}

struct link *transport_offer(const struct link_spec *request, struct message *offer, int *fd, enum reason *why)
{
	*fd = -1;
	offer->number = request->window;
	offer->transport = transport_code(request->transport);
	if (!has_memory_for(request, why))
		return NULL;
	if (request->transport->path == PATH_SHM) {
		*fd = shared_create("fabsock-rings", shm_size(request->window));
		return count(map_shm(*fd, request->window, 0, why));
	}
	return count(trunk_offer(request, offer, why));
}

struct link *transport_accept(const struct link_spec *request, const struct message *offer, int fd, enum reason *why)
{
	if (!has_memory_for(request, why))
		return NULL;
	if (request->transport->path == PATH_SHM)
		return count(map_shm(fd, request->window, 1, why));
	return count(trunk_accept(request, offer, why));
}

void transport_close(struct link *link)
{
	budget_give(fixed_memory(link));
	transport_driven_links -= link_needs_progress(link);
	link->ops->close(link);
}

void transport_forget(void)
{
	budget_used = 0;
	transport_driven_links = 0;
	shm_links = (struct pool)POOL_OF(struct shm_link);
	trunk_forget();
	fabric_forget();
}
