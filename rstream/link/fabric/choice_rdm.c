#include "rstream/link/fabric/choice_rdm.h"

#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "rstream/base/sys.h"
#include "rstream/link/fabric/choice.h"
#include "rstream/link/fabric/rdm.h"
#include "rstream/protocol/window.h"

/* Nothing in an fi_info tells a NIC's provider from one in software, so `hardware` takes only those that we know. */
static const char *const nic_providers[] = { "efa", "cxi", "opx", "psm2", "psm3" };

static struct fi_info *make_hints(const struct library *library, const char *provider)
{
	struct fi_info *hints = choice_hints(library, provider);

	if (!hints)
		return NULL;
	hints->caps = FI_MSG | FI_SEND | FI_RECV;
	hints->mode = FI_CONTEXT | FI_CONTEXT2;
	hints->ep_attr->type = FI_EP_RDM;
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = 0;
	hints->domain_attr->mr_mode |= FI_MR_ENDPOINT;
	hints->domain_attr->control_progress = FI_PROGRESS_UNSPEC;
	return hints;
}

/* Names that are strings differ in length. libfabric's shm has them, and takes over the program's signals. */
static bool is_usable(const struct fi_info *info)
{
	return info->addr_format != FI_ADDR_STR && info->rx_attr->size >= WINDOW_FEWEST_RECEIVES &&
	       info->tx_attr->size >= 2 && info->ep_attr->max_msg_size >= RDM_SMALLEST_SLOT;
}

static bool is_rdma_device(const char *name)
{
	char path[2 * NAME_MAX];

	if (!name || !*name || strlen(name) > NAME_MAX)
		return false;
	stpcpy(stpcpy(path, "/sys/class/infiniband/"), name);
	return !sys(faccessat, AT_FDCWD, path, F_OK);
}

/* A utility provider may have layered itself on top, and psm3 also runs over kernel sockets. */
static bool is_nic(const struct fi_info *info, const char *provider)
{
	return info->fabric_attr->prov_name && !strcmp(info->fabric_attr->prov_name, provider) &&
	       (strcmp(provider, "psm3") != 0 || is_rdma_device(info->domain_attr->name));
}

static struct fi_info *choose_device(const struct library *library, const char *provider, bool hardware)
{
	struct fi_info *hints = make_hints(library, provider), *offers = NULL, *chosen = NULL;

	if (hints && !library->getinfo(LIBRARY_API_VERSION, NULL, NULL, 0, hints, &offers)) {
		for (const struct fi_info *offer = offers; offer && !chosen; offer = offer->next)
			if (is_usable(offer) && !library_has_ip(offer) && (!hardware || is_nic(offer, provider)))
				chosen = library->dupinfo(offer);
		library->freeinfo(offers);
	}
	library->freeinfo(hints);
	return chosen;
}

struct fi_info *choice_make_rdm(const struct library *library, const char *provider, const union address *local)
{
	struct fi_info *chosen = NULL;

	/* Given no address, verbs looks up "localhost", and libc's resolver reads the program's own environment. */
	if (provider && !(chosen = choice_at(library, make_hints(library, provider), local, is_usable)) &&
	    !strstr(provider, "verbs"))
		chosen = choose_device(library, provider, false);
	for (size_t i = 0; !provider && !chosen && i < ARRAY_LENGTH(nic_providers); i++)
		chosen = choose_device(library, nic_providers[i], true);
	if (chosen) {
		/* Some providers set aside a buffer for each entry. */
		chosen->tx_attr->size = least(chosen->tx_attr->size, RDM_SLOTS);
		chosen->rx_attr->size = least(chosen->rx_attr->size, RDM_SLOTS);
		chosen->tx_attr->op_flags = chosen->rx_attr->op_flags = 0;
	}
	return chosen;
}
