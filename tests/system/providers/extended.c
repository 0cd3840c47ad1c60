/* What only fabsock_sockets has: contexts, shared address vectors, fences and triggers. */
#include "tests/system/providers/rig.h"

#define ANY FI_ADDR_UNSPEC
#define REMOTE (FI_REMOTE_READ | FI_REMOTE_WRITE)

enum { KEY = 3, CONTEXTS = 3 };

static struct fid_ep *open_scalable(struct node *node, struct fid_cq **queues)
{
	struct fid_ep *scalable;

	open_node(node);
	for (int i = 0; i < CONTEXTS; i++)
		queues[i] = open_queue(node);
	OK(fi_scalable_ep(node->domain, node->info, &scalable, NULL));
	keep(&scalable->fid);
	OK(fi_scalable_ep_bind(scalable, &node->vector->fid, 0));
	OK(fi_enable(scalable));
	return scalable;
}

static void start_context(struct fid_ep *context, struct fid_cq *queue, uint64_t direction)
{
	keep(&context->fid);
	OK(fi_ep_bind(context, &queue->fid, direction));
	OK(fi_enable(context));
}

/* The messages are sent before the receive contexts exist. */
SCENARIO(scalable_endpoints_route_by_context, SOCKETS | RDM)
{
	struct fid_cq *sent[CONTEXTS], *received[CONTEXTS];
	struct fid_ep *sender, *receiver, *context;
	int value;

	rig.hints->caps |= FI_NAMED_RX_CTX;
	rig.hints->ep_attr->tx_ctx_cnt = rig.hints->ep_attr->rx_ctx_cnt = CONTEXTS;
	sender = open_scalable(&a, sent);
	receiver = open_scalable(&b, received);
	a.peer = introduce(&a, &receiver->fid);
	assert_int_equal(fi_tx_context(sender, CONTEXTS, NULL, &context, NULL), -FI_EINVAL);
	for (int i = 0; i < CONTEXTS; i++) {
		OK(fi_tx_context(sender, i, NULL, &a.endpoint, NULL));
		start_context(a.endpoint, sent[i], FI_TRANSMIT);
		OK(fi_send(a.endpoint, &i, sizeof(i), NULL, fi_rx_addr(a.peer, i, 4), CONTEXT(i)));
		assert_ptr_equal(next_from(sent[i], NULL).op_context, CONTEXT(i));
	}
	pump_for(5);
	for (int i = 0; i < CONTEXTS; i++) {
		OK(fi_rx_context(receiver, i, NULL, &context, NULL));
		start_context(context, received[i], FI_RECV);
		OK(fi_recv(context, &value, sizeof(value), NULL, ANY, NULL));
		next_from(received[i], NULL);
		assert_int_equal(value, i);
	}
	a.queue = sent[CONTEXTS - 1];
	OK(fi_read(a.endpoint, &value, 1, NULL, fi_rx_addr(a.peer, CONTEXTS, 4), 0, 0, CONTEXT(9)));
	failure(&a, CONTEXT(9), FI_EADDRNOTAVAIL);
	assert_int_equal(fi_close(&receiver->fid), -FI_EBUSY);
}

SCENARIO(a_context_and_its_full_queue_can_close_under_a_waiting_peer, SOCKETS | RDM)
{
	struct fid_cq *queues[CONTEXTS];
	struct fid_ep *scalable, *context;

	open_node(&a);
	open_endpoint(&a, a.info);
	rig.queue_attr.size = 1;
	scalable = open_scalable(&b, queues);
	a.peer = introduce(&a, &scalable->fid);
	OK(fi_rx_context(scalable, 0, NULL, &context, NULL));
	start_context(context, queues[0], FI_RECV);
	for (int i = 1; i <= 2; i++)
		OK(fi_inject_writedata(a.endpoint, NULL, 0, i, a.peer, 0, 0));
	AWAIT(!fi_cq_read(queues[0], NULL, 0));
	pump_for(10);
	close_now(&context->fid);
	close_now(&queues[0]->fid);
	OK(fi_rx_context(scalable, 0, NULL, &context, NULL));
	start_context(context, queues[1], FI_RECV);
	assert_int_equal(next_from(queues[1], NULL).data, 2);
}

static struct fid_stx *shared_transmit;
static struct fid_ep *shared_receive;

static void bind_shared(struct node *node)
{
	OK(fi_ep_bind(node->endpoint, node == &a ? &shared_transmit->fid : &shared_receive->fid, 0));
}

SCENARIO(endpoints_share_contexts, SOCKETS | RELIABLE | DGRAM)
{
	struct node first;
	int values[2];

	rig.hints->ep_attr->tx_ctx_cnt = rig.hints->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
	rig.hints->tx_attr->size = 2;
	rig.hints->tx_attr->op_flags = rig.type == FI_EP_DGRAM ? 0 : FI_DELIVERY_COMPLETE;
	open_node(&a);
	open_node(&b);
	OK(fi_stx_context(a.domain, a.info->tx_attr, &shared_transmit, NULL));
	keep(&shared_transmit->fid);
	OK(fi_srx_context(b.domain, b.info->rx_attr, &shared_receive, NULL));
	keep(&shared_receive->fid);
	rig.before_enable = bind_shared;
	join(&a, &b);
	first = a;
	join(&a, &b);
	OK(fi_recv(shared_receive, &values[0], sizeof(int), NULL, ANY, CONTEXT(0)));
	OK(fi_send(first.endpoint, &(int){ 1 }, sizeof(int), NULL, first.peer, NULL));
	OK(fi_send(a.endpoint, &(int){ 2 }, sizeof(int), NULL, a.peer, NULL));
	if (rig.type != FI_EP_DGRAM)
		assert_int_equal(fi_send(a.endpoint, NULL, 0, NULL, a.peer, NULL), -FI_EAGAIN);
	completion(&b, CONTEXT(0));
	OK(fi_recv(shared_receive, &values[1], sizeof(int), NULL, ANY, CONTEXT(1)));
	completion(&b, CONTEXT(1));
	assert_int_equal(values[0] * values[1], 2);
	assert_int_equal(fi_close(&shared_receive->fid), -FI_EBUSY);
}

SCENARIO(a_named_vector_is_shared, SOCKETS | RDM)
{
	struct fi_av_attr attr = { .count = 8 };
	struct node writer;
	char name[32];

	snprintf(name, sizeof(name), "suite/%d", getpid());
	attr.name = name;
	rig.hints->caps |= FI_SHARED_AV | FI_SOURCE;
	open_node(&writer);
	open_node(&a);
	open_node(&b);
	attr.flags = FI_READ;
	assert_int_equal(fi_av_open(a.domain, &attr, &a.vector, NULL), -FI_ENOENT);
	attr.flags = 0;
	OK(fi_av_open(writer.domain, &attr, &writer.vector, NULL));
	keep(&writer.vector->fid);
	attr.flags = FI_READ;
	OK(fi_av_open(a.domain, &attr, &a.vector, NULL));
	keep(&a.vector->fid);
	b.peer = introduce(&b, &open_endpoint(&a, a.info)->fid);
	introduce(&writer, &a.endpoint->fid);
	introduce(&writer, &open_endpoint(&b, b.info)->fid);
	a.peer = ((fi_addr_t *)attr.map_addr)[1];
	exchange(&a, &b);
	OK(fi_recv(a.endpoint, NULL, 0, NULL, ANY, NULL));
	OK(fi_inject(b.endpoint, NULL, 0, b.peer));
	next_from(a.queue, &a.peer);
	assert_int_equal(a.peer, 1);
	assert_int_equal(fi_av_remove(a.vector, &a.peer, 1, 0), -FI_EACCES);
}

/* Without the fence, the write would change the end of the region before the read has got that far. */
SCENARIO(a_fence_keeps_a_write_behind_a_large_read, SOCKETS | RELIABLE)
{
	enum { SIZE = 32 << 20 };
	uint8_t *memory = allocate(SIZE), *fetched = allocate(SIZE);
	struct fi_msg_rma write = {
		&(struct iovec){ "x", 1 }, NULL, 1, 0, &(struct fi_rma_iov){ SIZE - 1, 1, KEY }, 1, CONTEXT(2), 0
	};

	rig.hints->caps |= FI_FENCE;
	open_pair();
	open_region(&b, memory, SIZE, REMOTE, KEY);
	write.addr = a.peer;
	OK(fi_read(a.endpoint, fetched, SIZE, NULL, a.peer, 0, KEY, CONTEXT(1)));
	OK(fi_writemsg(a.endpoint, &write, FI_FENCE));
	completion(&a, CONTEXT(1));
	completion(&a, CONTEXT(2));
	assert_int_equal(fetched[SIZE - 1], 0);
	assert_int_equal(memory[SIZE - 1], 'x');
}

SCENARIO(triggers_fire_in_the_order_of_their_thresholds, SOCKETS | RELIABLE)
{
	static const size_t thresholds[] = { 3, 1, 2, 9, 10 };
	struct fi_triggered_context triggers[5];
	struct fid_cntr *counter;

	rig.hints->caps |= FI_TRIGGER;
	open_pair();
	counter = open_counter(&a);
	for (int i = 0; i < 5; i++) {
		triggers[i] = (struct fi_triggered_context){ FI_TRIGGER_THRESHOLD,
							     { .threshold = { counter, thresholds[i] } } };
		OK(fi_recv(b.endpoint, NULL, 0, NULL, ANY, NULL));
		OK(fi_sendmsg(a.endpoint,
			      &(struct fi_msg){ .addr = a.peer, .context = &triggers[i], .data = thresholds[i] },
			      FI_TRIGGER | FI_REMOTE_CQ_DATA));
	}
	expect_silence(&b);
	OK(fi_cancel(&a.endpoint->fid, &triggers[3]));
	failure(&a, &triggers[3], FI_ECANCELED);
	OK(fi_cntr_add(counter, 9));
	for (uint64_t i = 1; i <= 3; i++)
		assert_int_equal(completion(&b, NULL).data, i);
	expect_silence(&b);
	assert_int_equal(fi_close(&counter->fid), -FI_EBUSY);
}

static int control_work(int command, struct fi_deferred_work *work)
{
	return fi_control(&a.domain->fid, command, work);
}

/* A write, then a fetch of what it wrote, then a counter: each starts when the one before has completed. */
SCENARIO(deferred_work_forms_a_chain, SOCKETS | RELIABLE)
{
	uint64_t memory = 0, value = 40, fetched = 0;
	struct fi_op_rma write = { .msg = { &(struct iovec){ &value, 8 }, NULL, 1, 0, &(struct fi_rma_iov){ 0, 8, KEY },
					    1 } };
	struct fi_op_fetch_atomic fetch = { .msg = { &(struct fi_ioc){ &value, 1 }, NULL, 1, 0,
						     &(struct fi_rma_ioc){ 0, 1, KEY }, 1, FI_UINT64, FI_SUM, NULL, 0 },
					    .fetch = { &(struct fi_ioc){ &fetched, 1 }, NULL, 1 } };
	struct fi_op_cntr add = { .value = 100 };
	struct fi_deferred_work work[4];
	struct fid_cntr *steps;

	rig.hints->caps |= FI_TRIGGER;
	open_pair();
	open_region(&b, &memory, 8, REMOTE, KEY);
	add.cntr = steps = open_counter(&a);
	write.ep = fetch.ep = a.endpoint;
	work[0] = (struct fi_deferred_work){ .threshold = 1, steps, steps, FI_OP_WRITE, { .rma = &write } };
	work[1] = (struct fi_deferred_work){
		.threshold = 2, steps, steps, FI_OP_FETCH_ATOMIC, { .fetch_atomic = &fetch }
	};
	work[2] = work[3] = (struct fi_deferred_work){ .threshold = 3, steps, NULL, FI_OP_CNTR_ADD, { .cntr = &add } };
	for (int i = 4; i--;)
		OK(control_work(FI_QUEUE_WORK, &work[i]));
	OK(control_work(FI_CANCEL_WORK, &work[3]));
	assert_int_equal(control_work(FI_CANCEL_WORK, &work[3]), -FI_ENOENT);
	OK(fi_cntr_add(steps, 1));
	AWAIT(fi_cntr_read(steps) == 103);
	assert_int_equal(fetched, 40);
	assert_int_equal(memory, 80);
	expect_silence(&a);
	work[3].threshold = 104;
	OK(control_work(FI_QUEUE_WORK, &work[3]));
	OK(control_work(FI_FLUSH_WORK, NULL));
	OK(fi_cntr_add(steps, 1));
	assert_int_equal(fi_cntr_read(steps), 104);
}
