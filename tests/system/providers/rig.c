#include "tests/system/providers/rig.h"

#include <time.h>

enum { KEPT_LIMIT = 4096, NODE_LIMIT = 8 };

struct rig rig;
struct node a, b;
char contexts[4096];

static struct fid *kept[KEPT_LIMIT];
static void *allocations[KEPT_LIMIT];
static struct node nodes[NODE_LIMIT];
static size_t kept_count, allocation_count, node_count;

void keep(struct fid *fid)
{
	assert_true(kept_count < KEPT_LIMIT);
	kept[kept_count++] = fid;
}

void close_now(struct fid *fid)
{
	for (size_t i = 0; i < kept_count; i++)
		if (kept[i] == fid)
			kept[i] = NULL;
	OK(fi_close(fid));
}

void *allocate(size_t size)
{
	assert_true(allocation_count < KEPT_LIMIT);
	allocations[allocation_count] = calloc(1, size + !size);
	assert_non_null(allocations[allocation_count]);
	return allocations[allocation_count++];
}

uint8_t *pattern(size_t size, unsigned seed)
{
	uint8_t *bytes = allocate(size);

	for (size_t i = 0; i < size; i++)
		bytes[i] = (i + seed * 7919U) * 2654435761U >> 13;
	return bytes;
}

void rig_start(void)
{
	rig.hints = fi_allocinfo();
	rig.hints->caps = FI_MSG | FI_TAGGED | (rig.type == FI_EP_DGRAM ? 0 : FI_RMA | FI_ATOMIC);
	rig.hints->ep_attr->type = rig.type;
	rig.hints->fabric_attr->prov_name = strdup(rig.provider);
	rig.queue_attr = (struct fi_cq_attr){ .format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_FD };
	rig.bind_flags = FI_TRANSMIT | FI_RECV;
	rig.before_enable = NULL;
}

static void *close_fabric(void *fabric)
{
	return fi_close(fabric) ? fabric : NULL;
}

/* The fabrics close side by side, since each may wait for the other's acknowledgements. */
void rig_stop(void)
{
	pthread_t closers[NODE_LIMIT];
	size_t count = node_count;
	int busy = 0;

	/* Endpoints go first, since they hold on to objects that were opened after them. */
	for (size_t i = kept_count; i--;)
		if (kept[i] && (kept[i]->fclass == FI_CLASS_EP || kept[i]->fclass == FI_CLASS_MR))
			close_now(kept[i]);
	for (; kept_count; kept_count--)
		busy += kept[kept_count - 1] && fi_close(kept[kept_count - 1]);
	for (size_t i = 0; i < count; i++)
		pthread_create(&closers[i], NULL, close_fabric, &nodes[i].fabric->fid);
	for (size_t i = 0; i < count; i++) {
		void *failed;

		pthread_join(closers[i], &failed);
		busy += !!failed;
		fi_freeinfo(nodes[i].info);
	}
	node_count = 0;
	while (allocation_count)
		free(allocations[--allocation_count]);
	fi_freeinfo(rig.hints);
	OK(busy);
}

uint64_t now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000ULL + now.tv_nsec / 1000000;
}

struct deadline deadline_start(void)
{
	return (struct deadline){ now_ms() };
}

void pump_until(const struct deadline *deadline)
{
	uint64_t waited = now_ms() - deadline->start;

	for (size_t i = 0; i < node_count; i++)
		fi_cq_read(nodes[i].queue, NULL, 0);
	if (waited > PATIENCE_MS)
		fail_msg("nothing happened for %d ms", PATIENCE_MS);
	if (waited > 1)
		nanosleep(&(struct timespec){ .tv_nsec = 20000 }, NULL);
}

void pump_for(unsigned milliseconds)
{
	struct deadline deadline = deadline_start();

	for (unsigned rounds = 0; rounds < 20 || now_ms() - deadline.start < milliseconds; rounds++)
		pump_until(&deadline);
}

struct fid_cq *open_queue(struct node *node)
{
	struct fid_cq *queue;

	OK(fi_cq_open(node->domain, &rig.queue_attr, &queue, node));
	keep(&queue->fid);
	return queue;
}

struct fid_cntr *open_counter(struct node *node)
{
	struct fid_cntr *counter;

	OK(fi_cntr_open(node->domain, &(struct fi_cntr_attr){ .wait_obj = FI_WAIT_UNSPEC }, &counter, CONTEXT(0)));
	keep(&counter->fid);
	return counter;
}

struct fid_mr *open_region(struct node *node, void *memory, size_t size, uint64_t access, uint64_t key)
{
	struct fid_mr *region;

	OK(fi_mr_reg(node->domain, memory, size, access, 0, key, 0, &region, NULL));
	keep(&region->fid);
	return region;
}

void open_node(struct node *node)
{
	*node = (struct node){ .peer = FI_ADDR_UNSPEC };
	OK(fi_getinfo(API, rig.host, NULL, FI_SOURCE, rig.hints, &node->info));
	assert_string_equal(node->info->fabric_attr->prov_name, rig.provider);
	OK(fi_fabric(node->info->fabric_attr, &node->fabric, NULL));
	OK(fi_domain(node->fabric, node->info, &node->domain, NULL));
	keep(&node->domain->fid);
	OK(fi_eq_open(node->fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_FD }, &node->events, NULL));
	keep(&node->events->fid);
	OK(fi_av_open(node->domain, &(struct fi_av_attr){ .rx_ctx_bits = 4 }, &node->vector, NULL));
	keep(&node->vector->fid);
	node->queue = open_queue(node);
	assert_true(node_count < NODE_LIMIT);
	nodes[node_count++] = *node;
}

struct fid_ep *open_endpoint(struct node *node, struct fi_info *info)
{
	OK(fi_endpoint(node->domain, info, &node->endpoint, node));
	keep(&node->endpoint->fid);
	OK(fi_ep_bind(node->endpoint, &node->queue->fid, rig.bind_flags));
	OK(fi_ep_bind(node->endpoint, rig.type == FI_EP_MSG ? &node->events->fid : &node->vector->fid, 0));
	if (rig.before_enable)
		rig.before_enable(node);
	OK(fi_enable(node->endpoint));
	return node->endpoint;
}

struct sockaddr_storage name_of(struct fid *fid)
{
	struct sockaddr_storage name = { 0 };
	size_t length = sizeof(name);

	OK(fi_getname(fid, &name, &length));
	return name;
}

fi_addr_t introduce(struct node *node, struct fid *other)
{
	struct sockaddr_storage name = name_of(other);
	fi_addr_t address;

	assert_int_equal(fi_av_insert(node->vector, &name, 1, &address, 0, NULL), 1);
	return address;
}

void open_listener(struct node *node)
{
	OK(fi_passive_ep(node->fabric, node->info, &node->listener, NULL));
	keep(&node->listener->fid);
	OK(fi_pep_bind(node->listener, &node->events->fid, 0));
	OK(fi_listen(node->listener));
}

void join(struct node *caller, struct node *callee)
{
	struct connection_event request;
	struct sockaddr_storage name;

	open_endpoint(caller, caller->info);
	if (rig.type != FI_EP_MSG) {
		caller->peer = introduce(caller, &open_endpoint(callee, callee->info)->fid);
		callee->peer = introduce(callee, &caller->endpoint->fid);
		return;
	}
	if (!callee->listener)
		open_listener(callee);
	name = name_of(&callee->listener->fid);
	OK(fi_connect(caller->endpoint, &name, NULL, 0));
	request = next_event(callee, FI_CONNREQ);
	OK(fi_accept(open_endpoint(callee, request.info), NULL, 0));
	fi_freeinfo(request.info);
	assert_ptr_equal(next_event(callee, FI_CONNECTED).fid, &callee->endpoint->fid);
	assert_ptr_equal(next_event(caller, FI_CONNECTED).fid, &caller->endpoint->fid);
}

void open_pair(void)
{
	open_node(&a);
	open_node(&b);
	join(&a, &b);
}

struct connection_event next_event(struct node *node, uint32_t type)
{
	struct connection_event event = { 0 };
	union {
		struct fi_eq_cm_entry entry;
		char room[sizeof(struct fi_eq_cm_entry) + sizeof(event.data)];
	} buffer = { .room = { 0 } };
	ssize_t length;

	AWAIT((length = fi_eq_read(node->events, &event.type, &buffer, sizeof(buffer), 0)) != -FI_EAGAIN);
	assert_in_range(length, sizeof(buffer.entry), sizeof(buffer));
	assert_int_equal(event.type, type);
	event.length = length - sizeof(buffer.entry);
	event.fid = buffer.entry.fid;
	event.info = buffer.entry.info;
	memcpy(event.data, buffer.room + sizeof(buffer.entry), sizeof(event.data));
	return event;
}

struct fi_eq_err_entry next_event_error(struct node *node)
{
	struct fi_eq_err_entry error = { 0 };
	struct fi_eq_cm_entry entry;
	uint32_t type;
	ssize_t result;

	AWAIT((result = fi_eq_read(node->events, &type, &entry, sizeof(entry), 0)) != -FI_EAGAIN);
	assert_int_equal(result, -FI_EAVAIL);
	assert_int_equal(fi_eq_readerr(node->events, &error, 0), sizeof(error));
	return error;
}

struct fi_cq_tagged_entry next_from(struct fid_cq *queue, fi_addr_t *source)
{
	struct fi_cq_tagged_entry entry = { 0 };
	struct fi_cq_err_entry error = { 0 };
	ssize_t result;

	AWAIT((result = fi_cq_readfrom(queue, &entry, 1, source)) != -FI_EAGAIN);
	if (result == -FI_EAVAIL && fi_cq_readerr(queue, &error, 0) == 1)
		fail_msg("an operation failed: %s", fi_strerror(error.err));
	assert_int_equal(result, 1);
	return entry;
}

struct fi_cq_tagged_entry completion(struct node *node, void *context)
{
	struct fi_cq_tagged_entry entry = next_from(node->queue, NULL);

	assert_ptr_equal(entry.op_context, context);
	return entry;
}

/* An `error` of 0 stands for any. */
struct fi_cq_err_entry failure(struct node *node, void *context, int error)
{
	struct fi_cq_err_entry entry = { 0 };
	struct fi_cq_tagged_entry unexpected;
	ssize_t result;

	AWAIT((result = fi_cq_read(node->queue, &unexpected, 1)) != -FI_EAGAIN);
	assert_int_equal(result, -FI_EAVAIL);
	assert_int_equal(fi_cq_readerr(node->queue, &entry, 0), 1);
	assert_ptr_equal(entry.op_context, context);
	if (error)
		assert_int_equal(entry.err, error);
	return entry;
}

void expect_silence(struct node *node)
{
	struct fi_cq_tagged_entry entry;

	pump_for(10);
	assert_int_equal(fi_cq_read(node->queue, &entry, 1), -FI_EAGAIN);
}

void exchange(struct node *from, struct node *to)
{
	char received[8] = "";
	struct fi_msg message = { &(struct iovec){ received, sizeof(received) }, NULL, 1, FI_ADDR_UNSPEC, received, 0 };

	OK(fi_recvmsg(to->endpoint, &message, FI_COMPLETION));
	POST(fi_inject(from->endpoint, "hello", 6, from->peer));
	assert_int_equal(completion(to, received).len, 6);
	assert_string_equal(received, "hello");
}
