#include "rstream/link/fabric/domain.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#include "rstream/base/sys.h"
#include "rstream/link/link.h"

enum { QUEUE_ENDPOINTS = 80 };

static int watch(struct domain *domain, struct fid *queue, int *fd)
{
	struct epoll_event event = { .events = EPOLLIN };
	int error = fi_control(queue, FI_GETWAIT, fd);

	if (!error)
		error = sys(epoll_ctl, domain->wait_set, EPOLL_CTL_ADD, *fd, &event);
	/* A provider may have one descriptor for all its queues. */
	return error == -EEXIST ? 0 : error;
}

static void unwatch(struct domain *domain, int *fd)
{
	if (*fd >= 0)
		sys(epoll_ctl, domain->wait_set, EPOLL_CTL_DEL, *fd, NULL);
	*fd = -1;
}

static int add_queue(struct domain *domain)
{
	struct fi_cq_attr attributes = {
		.size = (size_t)(domain->connectionless ? 2 : QUEUE_ENDPOINTS) * (domain->receives + domain->sends),
		.format = FI_CQ_FORMAT_DATA,
		.wait_obj = domain->polled ? FI_WAIT_NONE
			    : domain->wait ? FI_WAIT_SET
					   : FI_WAIT_FD,
		.wait_set = domain->wait,
	};
	struct queue *queue = domain->library.calloc(1, sizeof *queue);
	int error = queue ? fi_cq_open(domain->fid, &attributes, &queue->cq, NULL) : -ENOBUFS;

	if (!error && domain->polled)
		queue->fd = -1;
	else if (!error && (error = watch(domain, &queue->cq->fid, &queue->fd)))
		fi_close(&queue->cq->fid);
	if (error) {
		domain->library.free(queue);
		return error;
	}
	queue->next = domain->queues;
	domain->queues = queue;
	return 0;
}

/* A NIC's queue fails when it overflows. One in software grows, and each further one would cost a system call. */
int domain_find_queue(struct domain *domain, struct queue **queue)
{
	for (*queue = domain->queues; *queue && !domain->connectionless; *queue = (*queue)->next)
		if (!domain->pins_memory || (*queue)->users < QUEUE_ENDPOINTS)
			return 0;

	int error = add_queue(domain);

	*queue = domain->queues;
	return error;
}

void domain_drop_queue(struct domain *domain, struct queue *queue)
{
	struct queue **place = &domain->queues;

	while (*place != queue)
		place = &(*place)->next;
	*place = queue->next;
	unwatch(domain, &queue->fd);
	fi_close(&queue->cq->fid);
	domain->library.free(queue);
}

static void read_limits(struct domain *domain, const struct fi_info *info)
{
	domain->connectionless = info->ep_attr->type == FI_EP_RDM;
	/* EFA has no wait object, and another's may need a thread of the provider. Only ofi_rxm's is known to work. */
	domain->polled = domain->connectionless && info->ep_attr->protocol != FI_PROTO_RXM;
	domain->receives = least(LINK_RECEIVES, info->rx_attr->size);
	domain->sends = least(LINK_SENDS, info->tx_attr->size);
	domain->pins_memory = info->domain_attr->mr_mode & FI_MR_ALLOCATED;
	domain->writes_use_receives = (info->mode | info->rx_attr->mode) & FI_RX_CQ_DATA;
	domain->trailing_send =
		info->domain_attr->cq_data_size < (domain->writes_use_receives ? sizeof(uint32_t) : sizeof(uint64_t));
}

/* That saves two descriptors. Only our own providers are known to do it well. */
static void share_wait(struct domain *domain, struct fi_eq_attr *attributes)
{
	struct fi_wait_attr wait = { .wait_obj = FI_WAIT_FD };

	if (domain->library.bundled && !domain->fabric->ops->wait_open(domain->fabric, &wait, &domain->wait))
		*attributes = (struct fi_eq_attr){ .wait_obj = FI_WAIT_SET, .wait_set = domain->wait };
}

static int open_objects(struct domain *domain)
{
	struct fi_eq_attr attributes = { .wait_obj = FI_WAIT_FD };
	struct fid_fabric *fabric;
	struct fid_domain *fid;
	struct fid_eq *eq = NULL;
	int error;

	if ((error = domain->library.fabric(domain->info->fabric_attr, &fabric, NULL)))
		return error;
	domain->fabric = fabric;
	share_wait(domain, &attributes);
	if (!domain->connectionless && (error = fi_eq_open(fabric, &attributes, &eq, NULL)))
		return error;
	domain->eq = eq;
	if ((error = fi_domain(fabric, domain->info, &fid, NULL)))
		return error;
	domain->fid = fid;
	domain->pool = (struct rings_pool){ .domain = fid,
					    .attributes = domain->info->domain_attr,
					    .unregistered = domain->connectionless };
	if (domain->connectionless)
		return 0;
	if ((error = watch(domain, &eq->fid, &domain->eq_fd)))
		return error;
	return add_queue(domain);
}

int domain_open(struct domain *domain, const struct library *library, struct fi_info *info, int wait_set)
{
	*domain = (struct domain){ .library = *library, .info = info, .wait_set = wait_set, .eq_fd = -1 };
	TAILQ_INIT(&domain->endpoints);
	TAILQ_INIT(&domain->changed);
	TAILQ_INIT(&domain->refused);
	if (info->ep_attr->type != FI_EP_RDM || library_has_ip(info))
		address_parse(&domain->local, info->src_addr, info->src_addrlen);
	read_limits(domain, info);

	int error = open_objects(domain);

	if (error)
		domain_close(domain);
	return error;
}

void domain_break(struct domain *domain)
{
	domain->broken = true;
	unwatch(domain, &domain->eq_fd);
	for (struct queue *queue = domain->queues; queue; queue = queue->next)
		unwatch(domain, &queue->fd);
}

void domain_close(struct domain *domain)
{
	domain_break(domain);
	if (domain->passive)
		fi_close(&domain->passive->fid);
	rings_drop_spares(&domain->pool);
	while (domain->queues)
		domain_drop_queue(domain, domain->queues);
	if (domain->fid)
		fi_close(&domain->fid->fid);
	if (domain->eq)
		fi_close(&domain->eq->fid);
	if (domain->wait)
		fi_close(&domain->wait->fid);
	if (domain->fabric)
		fi_close(&domain->fabric->fid);
	domain->library.freeinfo(domain->info);
	domain->library.free(domain->by_tag);
}

static int start_listening(struct domain *domain, struct fid_pep *passive)
{
	union address name;
	size_t length = sizeof name;
	int error;

	if ((error = fi_pep_bind(passive, &domain->eq->fid, 0)) || (error = fi_listen(passive)) ||
	    (error = fi_getname(&passive->fid, &name, &length)))
		return error;
	domain->passive = passive;
	address_set_port(&domain->local, address_port(&name));
	return 0;
}

static int listen_on(struct domain *domain, uint16_t port)
{
	union address address = domain->local;
	struct fid_pep *passive;

	address_set_port(&address, port);
	if (!library_store_address(&domain->library, &address, &domain->info->src_addr, &domain->info->src_addrlen))
		return -ENOBUFS;

	int error = fi_passive_ep(domain->fabric, domain->info, &passive, NULL);

	if (!error && (error = start_listening(domain, passive)))
		fi_close(&passive->fid);
	return error;
}

int domain_listen(struct domain *domain, uint16_t first_port, uint16_t last_port)
{
	int error = domain->passive ? 0 : -FI_EADDRINUSE;

	for (uint32_t port = first_port; port <= last_port && error == -FI_EADDRINUSE; port++)
		error = listen_on(domain, port);
	return error;
}

static bool read_error(struct domain *domain, struct domain_event *event)
{
	struct fi_eq_err_entry entry = { .err_data = event->data, .err_data_size = sizeof event->data };

	if (fi_eq_readerr(domain->eq, &entry, 0) <= 0)
		return false;
	event->kind = DOMAIN_ENDED;
	event->fid = entry.fid;
	event->error = entry.err ? -abs(entry.err) : -FI_EIO;
	/* After a bond's failover, the listener too is bound to a port that no longer has the address. */
	if (event->error == -FI_ENODEV || (event->error == -FI_EADDRNOTAVAIL && domain->pins_memory))
		domain_break(domain);
	return true;
}

static int kind_of(uint32_t event)
{
	if (event == FI_CONNREQ)
		return DOMAIN_REQUEST;
	return event == FI_CONNECTED ? DOMAIN_CONNECTED : DOMAIN_ENDED;
}

bool domain_next_event(struct domain *domain, struct domain_event *event)
{
	_Alignas(struct fi_eq_cm_entry) uint8_t buffer[sizeof(struct fi_eq_cm_entry) + DOMAIN_EVENT_DATA];
	const struct fi_eq_cm_entry *entry = (const void *)buffer;
	uint32_t kind;

	if (domain->broken || !domain->eq)
		return false;

	ssize_t length = fi_eq_read(domain->eq, &kind, buffer, sizeof buffer, 0);

	if (length == -FI_EAVAIL)
		return read_error(domain, event);
	if (length < (ssize_t)sizeof *entry)
		return false;
	event->kind = kind_of(kind);
	event->fid = entry->fid;
	event->request = entry->info;
	event->error = -FI_ESHUTDOWN;
	event->length = least(length - sizeof *entry, sizeof event->data);
	memcpy(event->data, entry->data, event->length);
	return true;
}

static bool is_quiet(struct domain *domain, struct fid *queue)
{
	int error = fi_trywait(domain->fabric, &queue, 1);

	if (error && error != -FI_EAGAIN && error != -FI_EINTR)
		domain_break(domain);
	return !error;
}

bool domain_may_sleep(struct domain *domain)
{
	if (domain->broken || domain->polled)
		return true;
	for (struct queue *queue = domain->queues; queue; queue = queue->next)
		if (!is_quiet(domain, &queue->cq->fid))
			return false;
	return !domain->eq || is_quiet(domain, &domain->eq->fid);
}
