/*
 * A libfabric provider that grants no more than the strictest RDM fabrics do, and aborts when its user assumes more.
 * It has opaque names, no wait object, no RMA, no inject and no selective completion. It needs contexts, and memory
 * that is registered and bound to the endpoint. It reads a send's buffer late, reports completions out of order,
 * refuses some posts, and says nothing of a peer that has gone. Its wire is abstract Unix datagram sockets.
 *
 * STRICT_NAME and STRICT_DEVICE rename it and its device. With STRICT_DEAF, no message arrives. With STRICT_SLOW,
 * each send takes 1 ms. With STRICT_FILES the sockets are files in the current folder, and join network namespaces.
 */
#include <errno.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/providers/fi_prov.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "rstream/base/common.h"

enum { NAME_SIZE = 32, DEPTH = 24, LONGEST = 6000, MEMORY_MODE = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_ENDPOINT };

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "strict: %s\n", #condition), abort()))
#define OPS(type, ...) (&(struct type){ .size = sizeof(struct type), __VA_ARGS__ })

struct operation {
	void *buffer, *context;
	size_t length;
	uint64_t flags;
};

struct operations {
	struct operation at[2 * DEPTH];
	size_t count;
};

struct strict_av {
	struct fid_av fid;
	uint8_t peer[NAME_SIZE];
	bool has_peer;
};

struct strict_cq {
	struct fid_cq fid;
	struct strict_ep *ep;
};

struct strict_ep {
	struct fid_ep fid;
	struct strict_av *av;
	struct strict_cq *cq;
	uint8_t name[NAME_SIZE];
	int fd;
	unsigned seed, posts, regions;
	struct operations sends, receives, done;
	size_t open_sends, open_receives; /* until their completions have been read */
};

struct strict_mr {
	struct fid_mr fid;
	const char *start;
	size_t length;
	struct strict_ep *ep;
	bool enabled;
};

static const fi_addr_t PEER = 0x5eed;

static int close_plain(struct fid *fid)
{
	free(fid);
	return 0;
}

static struct fi_ops *const plain_ops = OPS(fi_ops, .close = close_plain);

static void *make(size_t size, size_t class, struct fi_ops *ops)
{
	struct fid *fid = calloc(1, size);

	REQUIRE(fid);
	*fid = (struct fid){ .fclass = class, .ops = ops };
	return fid;
}

static struct sockaddr_un socket_of(const uint8_t name[NAME_SIZE])
{
	struct sockaddr_un address = { AF_UNIX, "\0strict/" };

	memcpy(address.sun_path + 8, name, NAME_SIZE);
	if (getenv("STRICT_FILES"))
		for (size_t i = 0; i < NAME_SIZE; i++)
			snprintf(address.sun_path + 2 * i, 3, "%02x", name[i]);
	return address;
}

static struct operation take(struct operations *list, size_t index)
{
	struct operation taken = list->at[index];

	memmove(list->at + index, list->at + index + 1, (--list->count - index) * sizeof taken);
	return taken;
}

static void send_all(struct strict_ep *ep)
{
	struct sockaddr_un peer = socket_of(ep->av->peer);

	for (const struct operation *next = ep->sends.at; ep->sends.count;) {
		if (sendto(ep->fd, next->buffer, next->length, 0, (struct sockaddr *)&peer, sizeof peer) < 0)
			return;
		if (getenv("STRICT_SLOW"))
			usleep(1000);
		ep->done.at[ep->done.count++] = take(&ep->sends, 0);
	}
}

static void receive_all(struct strict_ep *ep)
{
	for (struct operation *next = ep->receives.at; ep->receives.count;) {
		ssize_t length = recv(ep->fd, next->buffer, next->length, 0);

		if (length < 0)
			return;
		if (getenv("STRICT_DEAF"))
			continue;
		next->length = length;
		ep->done.at[ep->done.count++] = take(&ep->receives, 0);
	}
}

static ssize_t read_cq(struct fid_cq *fid, void *buffer, size_t room)
{
	struct strict_ep *ep = ((struct strict_cq *)fid)->ep;
	struct fi_cq_data_entry *entries = buffer;
	size_t count = 0;

	if (ep && ep->fd >= 0) {
		send_all(ep);
		receive_all(ep);
	}
	for (; ep && count < room && ep->done.count; count++) {
		struct operation done = take(&ep->done, rand_r(&ep->seed) % ep->done.count);
		bool sent = done.flags & FI_SEND;

		--*(sent ? &ep->open_sends : &ep->open_receives);
		entries[count] =
			(struct fi_cq_data_entry){ done.context, done.flags, sent ? SIZE_MAX : done.length, NULL, 0 };
	}
	return count ? (ssize_t)count : -FI_EAGAIN;
}

static int post(struct strict_ep *ep, struct operations *list, size_t *open, struct operation operation,
		const struct strict_mr *region)
{
	const char *start = operation.buffer;

	REQUIRE(ep->fd >= 0 && operation.context && operation.length <= LONGEST);
	REQUIRE(region && region->ep == ep && region->enabled);
	REQUIRE(start >= region->start && start + operation.length <= region->start + region->length);
	if (*open == DEPTH || ++ep->posts % 101 == 0)
		return -FI_EAGAIN;
	memset(operation.context, 0xa5, sizeof(struct fi_context2));
	list->at[list->count++] = operation;
	++*open;
	return 0;
}

static ssize_t post_send(struct fid_ep *fid, const void *buffer, size_t length, void *region, fi_addr_t to,
			 void *context)
{
	struct strict_ep *ep = (struct strict_ep *)fid;

	REQUIRE(ep->av->has_peer && to == PEER);

	int error = post(ep, &ep->sends, &ep->open_sends,
			 (struct operation){ (void *)buffer, context, length, FI_MSG | FI_SEND }, region);

	/* A NIC takes a send at once, unless its queue is full. */
	if (!error && rand_r(&ep->seed) % 16)
		send_all(ep);
	return error;
}

static ssize_t post_receive(struct fid_ep *fid, void *buffer, size_t length, void *region, fi_addr_t from,
			    void *context)
{
	struct strict_ep *ep = (struct strict_ep *)fid;

	REQUIRE(from == FI_ADDR_UNSPEC);
	return post(ep, &ep->receives, &ep->open_receives,
		    (struct operation){ buffer, context, length, FI_MSG | FI_RECV }, region);
}

static int get_name(fid_t fid, void *name, size_t *length)
{
	struct strict_ep *ep = (struct strict_ep *)fid;

	REQUIRE(ep->fd >= 0 && *length >= NAME_SIZE);
	memcpy(name, ep->name, *length = NAME_SIZE);
	return 0;
}

static int bind_ep(struct fid *fid, struct fid *other, uint64_t flags)
{
	struct strict_ep *ep = (struct strict_ep *)fid;

	if (other->fclass == FI_CLASS_AV) {
		ep->av = (struct strict_av *)other;
		return 0;
	}
	REQUIRE(other->fclass == FI_CLASS_CQ && flags == (FI_TRANSMIT | FI_RECV));
	ep->cq = (struct strict_cq *)other;
	REQUIRE(!ep->cq->ep);
	ep->cq->ep = ep;
	return 0;
}

static int enable_ep(struct fid *fid, int command, void *unused)
{
	struct strict_ep *ep = (struct strict_ep *)fid;

	(void)unused;
	REQUIRE(command == FI_ENABLE && ep->av && ep->cq && !getentropy(ep->name, NAME_SIZE));
	memcpy(&ep->seed, ep->name, sizeof ep->seed);

	struct sockaddr_un address = socket_of(ep->name);

	ep->fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0);
	return ep->fd < 0 || bind(ep->fd, (struct sockaddr *)&address, sizeof address) ? -errno : 0;
}

static int close_ep(struct fid *fid)
{
	struct strict_ep *ep = (struct strict_ep *)fid;

	if (ep->regions)
		return -FI_EBUSY;
	if (ep->cq)
		ep->cq->ep = NULL;
	if (ep->fd >= 0)
		close(ep->fd);
	return close_plain(fid);
}

static struct fi_ops *const ep_ops = OPS(fi_ops, .close = close_ep, .bind = bind_ep, .control = enable_ep);
static struct fi_ops_cm *const cm_ops = OPS(fi_ops_cm, .getname = get_name);
static struct fi_ops_msg *const msg_ops = OPS(fi_ops_msg, .send = post_send, .recv = post_receive);

static int open_ep(struct fid_domain *domain, struct fi_info *info, struct fid_ep **fid, void *context)
{
	struct strict_ep *ep = make(sizeof *ep, FI_CLASS_EP, ep_ops);

	(void)domain, (void)context;
	REQUIRE(info->ep_attr->type == FI_EP_RDM && !info->src_addr);
	ep->fid.cm = cm_ops;
	ep->fid.msg = msg_ops;
	ep->fd = -1;
	*fid = &ep->fid;
	return 0;
}

static int close_cq(struct fid *fid)
{
	REQUIRE(!((struct strict_cq *)fid)->ep);
	return close_plain(fid);
}

static struct fi_ops *const cq_fid_ops = OPS(fi_ops, .close = close_cq);
static struct fi_ops_cq *const cq_ops = OPS(fi_ops_cq, .read = read_cq);

static int open_cq(struct fid_domain *domain, struct fi_cq_attr *attributes, struct fid_cq **fid, void *context)
{
	(void)domain, (void)context;
	if (attributes->wait_obj != FI_WAIT_NONE || attributes->format != FI_CQ_FORMAT_DATA)
		return -FI_ENOSYS;
	*fid = make(sizeof(struct strict_cq), FI_CLASS_CQ, cq_fid_ops);
	(*fid)->ops = cq_ops;
	return 0;
}

static int insert(struct fid_av *fid, const void *name, size_t count, fi_addr_t *address, uint64_t flags, void *context)
{
	struct strict_av *av = (struct strict_av *)fid;

	REQUIRE(count == 1 && !av->has_peer && !flags && !context);
	memcpy(av->peer, name, NAME_SIZE);
	av->has_peer = true;
	*address = PEER;
	return 1;
}

static struct fi_ops_av *const av_ops = OPS(fi_ops_av, .insert = insert);

static int open_av(struct fid_domain *domain, struct fi_av_attr *attributes, struct fid_av **fid, void *context)
{
	(void)domain, (void)attributes, (void)context;
	*fid = make(sizeof(struct strict_av), FI_CLASS_AV, plain_ops);
	(*fid)->ops = av_ops;
	return 0;
}

static int bind_mr(struct fid *fid, struct fid *ep, uint64_t flags)
{
	struct strict_mr *region = (struct strict_mr *)fid;

	REQUIRE(ep->fclass == FI_CLASS_EP && !region->ep && !flags);
	region->ep = (struct strict_ep *)ep;
	region->ep->regions++;
	return 0;
}

static int enable_mr(struct fid *fid, int command, void *unused)
{
	struct strict_mr *region = (struct strict_mr *)fid;

	(void)unused;
	REQUIRE(command == FI_ENABLE && region->ep);
	region->enabled = true;
	return 0;
}

static int close_mr(struct fid *fid)
{
	struct strict_mr *region = (struct strict_mr *)fid;

	if (region->ep)
		region->ep->regions--;
	return close_plain(fid);
}

static struct fi_ops *const mr_fid_ops = OPS(fi_ops, .close = close_mr, .bind = bind_mr, .control = enable_mr);

static int register_memory(struct fid *domain, const void *start, size_t length, uint64_t access, uint64_t offset,
			   uint64_t key, uint64_t flags, struct fid_mr **fid, void *context)
{
	struct strict_mr *region = make(sizeof *region, FI_CLASS_MR, mr_fid_ops);

	(void)domain, (void)key, (void)context;
	REQUIRE(access == (FI_SEND | FI_RECV) && !offset && !flags);
	region->fid.mem_desc = region;
	region->start = start;
	region->length = length;
	*fid = &region->fid;
	return 0;
}

static struct fi_ops_domain *const domain_ops =
	OPS(fi_ops_domain, .av_open = open_av, .cq_open = open_cq, .endpoint = open_ep);
static struct fi_ops_mr *const mr_ops = OPS(fi_ops_mr, .reg = register_memory);

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **fid, void *context)
{
	(void)fabric, (void)info, (void)context;
	*fid = make(sizeof **fid, FI_CLASS_DOMAIN, plain_ops);
	(*fid)->ops = domain_ops;
	(*fid)->mr = mr_ops;
	return 0;
}

static struct fi_ops_fabric *const fabric_ops = OPS(fi_ops_fabric, .domain = open_domain);

static int open_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **fid, void *context)
{
	(void)attributes, (void)context;
	*fid = make(sizeof **fid, FI_CLASS_FABRIC, plain_ops);
	(*fid)->ops = fabric_ops;
	return 0;
}

static const uint64_t CAPS = FI_MSG | FI_SEND | FI_RECV;

static bool fits(const struct fi_info *hints)
{
	return hints->ep_attr->type == FI_EP_RDM && !(hints->caps & ~CAPS) && hints->mode & FI_CONTEXT2 &&
	       hints->addr_format == FI_FORMAT_UNSPEC && !(hints->tx_attr->msg_order & ~FI_ORDER_SAS) &&
	       (hints->domain_attr->mr_mode & MEMORY_MODE) == MEMORY_MODE &&
	       hints->domain_attr->data_progress != FI_PROGRESS_AUTO;
}

static int get_info(uint32_t version, const char *node, const char *service, uint64_t flags,
		    const struct fi_info *hints, struct fi_info **result)
{
	(void)version;
	if (node || service || flags || !hints || !fits(hints))
		return -FI_ENODATA;

	struct fi_info *info = *result = fi_allocinfo();

	REQUIRE(info);
	info->caps = CAPS;
	info->mode = FI_CONTEXT2;
	info->addr_format = FI_ADDR_EFA;
	info->ep_attr->type = FI_EP_RDM;
	info->ep_attr->protocol = FI_PROTO_EFA;
	info->ep_attr->max_msg_size = LONGEST;
	info->tx_attr->size = info->rx_attr->size = DEPTH;
	info->tx_attr->msg_order = info->rx_attr->msg_order = FI_ORDER_SAS;
	info->domain_attr->mr_mode = MEMORY_MODE;
	info->domain_attr->name = strdup(getenv("STRICT_DEVICE") ?: "strict0");
	info->fabric_attr->name = strdup("strict");
	return 0;
}

EXPORT struct fi_provider *fi_prov_ini(void);

/* Of two providers with one name, libfabric keeps the later version. */
struct fi_provider *fi_prov_ini(void)
{
	static struct fi_provider provider = { .version = FI_VERSION(999, 0),
					       .getinfo = get_info,
					       .fabric = open_fabric };

	provider.fi_version = fi_version();
	provider.name = getenv("STRICT_NAME") ?: "strict";
	return &provider;
}
