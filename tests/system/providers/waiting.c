/* Counters, wait descriptors, sets, automatic progress and threads. */
#include "tests/system/providers/rig.h"

/* The providers keep calls that libfabric 2 deprecates. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

#define ANY FI_ADDR_UNSPEC
#define REMOTE (FI_REMOTE_READ | FI_REMOTE_WRITE)

enum { KEY = 3, THREADS = 4, EACH = 300 };
enum { SENT, RECEIVED, READ, WRITTEN, REMOTELY_READ, REMOTELY_WRITTEN, KINDS };

static struct fid_cntr *counters[2][KINDS];

static void bind_counters(struct node *node)
{
	static const uint64_t flags[KINDS] = { FI_SEND, FI_RECV, FI_READ, FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE };

	for (int kind = 0; kind < KINDS; kind++) {
		counters[node == &b][kind] = open_counter(node);
		OK(fi_ep_bind(node->endpoint, &counters[node == &b][kind]->fid, flags[kind]));
	}
}

SCENARIO(counters_count_each_kind_at_both_ends, USUAL | RELIABLE)
{
	static const uint64_t expected[2][KINDS] = { { 1, 0, 1, 3, 0, 0 }, { 0, 1, 0, 0, 1, 3 } };
	uint64_t memory = 0, fetched;
	struct fid_cntr *of_region;

	rig.hints->caps |= FI_RMA_EVENT;
	rig.before_enable = bind_counters;
	open_pair();
	of_region = open_counter(&b);
	OK(fi_mr_bind(open_region(&b, &memory, 8, REMOTE, KEY), &of_region->fid, FI_REMOTE_WRITE));
	exchange(&a, &b);
	POST(fi_inject_write(a.endpoint, "1234567", 8, a.peer, 0, KEY));
	POST(fi_write(a.endpoint, "1234567", 8, NULL, a.peer, 0, KEY, NULL));
	POST(fi_atomic(a.endpoint, "1", 1, NULL, a.peer, 0, KEY, FI_UINT8, FI_SUM, NULL));
	POST(fi_write(a.endpoint, "1234567", 8, NULL, a.peer, 1, KEY, NULL));
	POST(fi_read(a.endpoint, &fetched, 8, NULL, a.peer, 0, KEY, NULL));
	AWAIT(fi_cntr_read(counters[0][READ]));
	for (int i = 0; i < 2 * KINDS; i++)
		assert_int_equal(fi_cntr_read(counters[i / KINDS][i % KINDS]), expected[i / KINDS][i % KINDS]);
	assert_int_equal(fi_cntr_readerr(counters[0][WRITTEN]), 1);
	assert_int_equal(fi_cntr_read(of_region), 3);
}

SCENARIO(a_counter_can_be_set_and_waited_for, BOTH | RDM)
{
	struct fid_cntr *counter;

	open_node(&a);
	counter = open_counter(&a);
	OK(fi_cntr_set(counter, 5));
	OK(fi_cntr_add(counter, 2));
	OK(fi_cntr_seterr(counter, 3));
	OK(fi_cntr_adderr(counter, 1));
	OK(fi_cntr_wait(counter, 7, 0));
	assert_int_equal(fi_cntr_wait(counter, 8, 5), -FI_ETIMEDOUT);
	assert_int_equal(fi_cntr_readerr(counter), 4);
}

static struct pollfd descriptor_of(struct fid *fid)
{
	struct pollfd watch = { .events = POLLIN };

	OK(fi_control(fid, FI_GETWAIT, &watch.fd));
	return watch;
}

static bool may_sleep(struct node *node)
{
	struct fid *fid = &node->queue->fid;

	return !fi_trywait(node->fabric, &fid, 1);
}

/* Progress is made only when a descriptor asks for it, so a lost wake-up or an unannounced timer ends the case. */
SCENARIO(descriptors_alone_drive_a_transfer, USUAL | CARRIED | UD | RELIABLE)
{
	enum { SIZE = 8 << 20 };
	uint8_t *sent = pattern(SIZE, 1), *received = allocate(SIZE);
	struct node *nodes[] = { &a, &b };
	struct fi_cq_tagged_entry entry;
	struct pollfd watches[2];
	int left = 2;

	open_pair();
	for (int i = 0; i < 2; i++) {
		watches[i] = descriptor_of(&nodes[i]->queue->fid);
		assert_true(may_sleep(nodes[i]));
	}
	OK(fi_recv(b.endpoint, received, SIZE, NULL, ANY, NULL));
	OK(fi_send(a.endpoint, sent, SIZE, NULL, a.peer, NULL));
	while (left) {
		assert_true(poll(watches, 2, PATIENCE_MS) > 0);
		for (int i = 0; i < 2; i++) {
			for (bool awake = watches[i].revents; awake; awake = !may_sleep(nodes[i]))
				left -= fi_cq_read(nodes[i]->queue, &entry, 1) == 1;
		}
	}
	OK(memcmp(received, sent, SIZE));
}

SCENARIO(an_idle_descriptor_stays_quiet, USUAL | CARRIED | RELIABLE | DGRAM)
{
	struct pollfd watch;

	open_pair();
	exchange(&a, &b);
	watch = descriptor_of(&b.queue->fid);
	AWAIT(may_sleep(&b) && !poll(&watch, 1, 50));
	OK(fi_send(b.endpoint, "x", 1, NULL, b.peer, NULL));
	assert_int_equal(poll(&watch, 1, PATIENCE_MS), 1);
	assert_false(may_sleep(&b));
}

static void *signal_queue(void *queue)
{
	fi_cq_signal(queue);
	return NULL;
}

SCENARIO(a_blocking_read_times_out_or_is_signalled, BOTH | RDM)
{
	struct fi_cq_tagged_entry entry;
	uint64_t start = now_ms();
	pthread_t thread;

	open_node(&a);
	assert_int_equal(fi_cq_sread(a.queue, &entry, 1, NULL, 20), -FI_EAGAIN);
	assert_true(now_ms() - start >= 20);
	OK(pthread_create(&thread, NULL, signal_queue, a.queue));
	assert_int_equal(fi_cq_sread(a.queue, &entry, 1, NULL, -1), -FI_EAGAIN);
	pthread_join(thread, NULL);
}

SCENARIO(an_event_queue_takes_the_application_s_events, BOTH | MSG)
{
	struct fi_eq_entry written = { .data = 9 }, found;
	uint32_t type;

	open_node(&a);
	assert_int_equal(fi_eq_sread(a.events, &type, &found, sizeof(found), 5, 0), -FI_EAGAIN);
	assert_int_equal(fi_eq_write(a.events, FI_NOTIFY, &written, sizeof(written), 0), sizeof(written));
	assert_int_equal(fi_eq_read(a.events, &type, &found, 1, 0), -FI_ETOOSMALL);
	assert_int_equal(fi_eq_read(a.events, &type, &found, sizeof(found), FI_PEEK), sizeof(found));
	assert_int_equal(fi_eq_sread(a.events, &type, &found, sizeof(found), -1, 0), sizeof(found));
	assert_int_equal(found.data, 9);
	assert_int_equal(fi_eq_read(a.events, &type, &found, sizeof(found), 0), -FI_EAGAIN);
}

SCENARIO(a_poll_set_names_what_has_news, USUAL | RDM)
{
	struct fid_poll *set;
	void *found[4];

	rig.before_enable = bind_counters;
	open_pair();
	OK(fi_poll_open(b.domain, &(struct fi_poll_attr){ 0 }, &set));
	keep(&set->fid);
	OK(fi_poll_add(set, &b.queue->fid, 0));
	OK(fi_poll_add(set, &counters[1][RECEIVED]->fid, 0));
	OK(fi_poll(set, found, 4));
	OK(fi_recv(b.endpoint, NULL, 0, NULL, ANY, NULL));
	POST(fi_inject(a.endpoint, NULL, 0, a.peer));
	AWAIT(fi_cntr_read(counters[1][RECEIVED]));
	assert_int_equal(fi_poll(set, found, 4), 2);
	assert_int_equal(fi_poll(set, found, 4), 1);
	assert_ptr_equal(found[0], &b);
	OK(fi_poll_del(set, &b.queue->fid, 0));
	OK(fi_poll(set, found, 4));
}

SCENARIO(a_wait_set_wakes_for_any_member, USUAL | RDM | DGRAM)
{
	struct fi_cntr_attr attr = { .wait_obj = FI_WAIT_SET };
	struct fid_cntr *counter;

	rig.hints->domain_attr->data_progress = FI_PROGRESS_AUTO;
	open_node(&a);
	rig.hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
	open_node(&b);
	OK(fi_wait_open(b.fabric, &(struct fi_wait_attr){ .wait_obj = FI_WAIT_FD }, &attr.wait_set));
	keep(&attr.wait_set->fid);
	rig.queue_attr.wait_obj = FI_WAIT_SET;
	rig.queue_attr.wait_set = attr.wait_set;
	b.queue = open_queue(&b);
	OK(fi_cntr_open(b.domain, &attr, &counter, NULL));
	keep(&counter->fid);
	join(&a, &b);
	assert_int_equal(fi_wait(attr.wait_set, 5), -FI_ETIMEDOUT);
	OK(fi_cntr_add(counter, 1));
	OK(fi_wait(attr.wait_set, PATIENCE_MS));
	OK(fi_recv(b.endpoint, NULL, 0, NULL, ANY, CONTEXT(1)));
	OK(fi_inject(a.endpoint, NULL, 0, a.peer));
	OK(fi_wait(attr.wait_set, PATIENCE_MS));
	OK(fi_cq_read(b.queue, NULL, 0));
	assert_int_equal(fi_close(&attr.wait_set->fid), -FI_EBUSY);
}

SCENARIO(automatic_progress_serves_a_peer_that_makes_no_call, USUAL | CARRIED | RELIABLE)
{
	enum { SIZE = 1 << 20 };
	uint8_t *memory = pattern(SIZE, 1), *fetched = allocate(SIZE);
	struct fi_cq_tagged_entry entry;

	open_node(&a);
	rig.hints->domain_attr->data_progress = FI_PROGRESS_AUTO;
	open_node(&b);
	join(&a, &b);
	open_region(&b, memory, SIZE, REMOTE, KEY);
	OK(fi_read(a.endpoint, fetched, SIZE, NULL, a.peer, 0, KEY, NULL));
	assert_int_equal(fi_cq_sread(a.queue, &entry, 1, NULL, PATIENCE_MS), 1);
	assert_memory_equal(fetched, memory, SIZE);
}

/* The threads return NULL if all went well. */
static void *send_numbers(void *tag)
{
	for (unsigned i = 0; i < EACH; i++) {
		struct fi_cq_tagged_entry entry;

		if (fi_tsenddata(a.endpoint, NULL, 0, NULL, i, a.peer, (char *)tag - contexts, NULL) ||
		    fi_cq_sread(a.queue, &entry, 1, NULL, PATIENCE_MS) != 1)
			return tag;
	}
	return NULL;
}

static void *receive_numbers(void *sum)
{
	for (unsigned i = 0; i < EACH; i++) {
		struct fi_cq_tagged_entry entry;

		if (fi_trecv(b.endpoint, NULL, 0, NULL, ANY, 0, UINT64_MAX, NULL) ||
		    fi_cq_sread(b.queue, &entry, 1, NULL, PATIENCE_MS) != 1)
			return sum;
		*(uint64_t *)sum += entry.tag * EACH + entry.data;
	}
	return NULL;
}

static void *wait_for_count(void *threshold)
{
	return fi_cntr_wait(counters[1][RECEIVED], (char *)threshold - contexts, PATIENCE_MS) ? threshold : NULL;
}

SCENARIO(threads_share_endpoints_queues_and_counters, USUAL | RELIABLE)
{
	pthread_t threads[THREADS][3];
	uint64_t sums[THREADS] = { 0 }, total = 0;
	unsigned failures = 0;

	rig.hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
	rig.before_enable = bind_counters;
	open_node(&a);
	rig.hints->domain_attr->data_progress = FI_PROGRESS_AUTO;
	open_node(&b);
	join(&a, &b);
	for (int i = 0; i < THREADS; i++) {
		OK(pthread_create(&threads[i][0], NULL, wait_for_count, CONTEXT((THREADS - i) * EACH)));
		OK(pthread_create(&threads[i][1], NULL, receive_numbers, &sums[i]));
		OK(pthread_create(&threads[i][2], NULL, send_numbers, CONTEXT(i)));
	}
	for (int i = 0; i < 3 * THREADS; i++) {
		void *failed;

		pthread_join(threads[i / 3][i % 3], &failed);
		failures += !!failed;
	}
	for (int i = 0; i < THREADS; i++)
		total += sums[i];
	OK(failures);
	assert_int_equal(total, THREADS * EACH * (THREADS * EACH - 1) / 2);
}
