#include "util/api/completion_queue.h"

#include "util/api/object.h"

enum {
	FIRST_CAPACITY = 64,
	DEFAULT_SIZE = 16384,
	PROGRESS_PERIOD = 32, /* a queue that is never empty must not starve the network */
};

struct completion_wish {
	struct completion_queue *queue;
	size_t count;
};

static struct completion *slot(const struct completion_queue *queue, size_t index)
{
	return &queue->ring[(queue->first + index) & (queue->capacity - 1)];
}

static bool grow(struct completion_queue *queue)
{
	size_t capacity = larger(queue->capacity * 2, FIRST_CAPACITY);
	struct completion *ring = calloc(capacity, sizeof(*ring));

	if (!ring)
		return false;
	for (size_t i = 0; i < queue->count; i++)
		ring[i] = *slot(queue, i);
	free(queue->ring);
	queue->ring = ring;
	queue->capacity = capacity;
	queue->first = 0;
	return true;
}

void completion_add(struct completion_queue *queue, const struct completion *completion)
{
	if (queue->count < queue->capacity || grow(queue))
		*slot(queue, queue->count++) = *completion;
	else
		queue->overrun = true;
	if (!queue->reading)
		waiter_ring(queue->source.waiter);
}

static void drop_first(struct completion_queue *queue)
{
	queue->first++;
	if (--queue->count <= queue->full_at / 2)
		task_schedule_all(&queue->domain->fabric->loop, &queue->stalled);
}

static ssize_t take(struct completion_queue *queue, char *entries, size_t count, fi_addr_t *sources)
{
	size_t taken = 0;

	if (!queue->count)
		return queue->overrun ? -FI_EOVERRUN : -FI_EAGAIN;
	if (slot(queue, 0)->error)
		return -FI_EAVAIL;
	for (; taken < count && queue->count && !slot(queue, 0)->error; taken++) {
		memcpy(entries + taken * queue->entry_size, &slot(queue, 0)->entry, queue->entry_size);
		if (sources)
			sources[taken] = slot(queue, 0)->source;
		drop_first(queue);
	}
	return taken;
}

/* Entries that the reader takes away at once need wake nobody, which saves two system calls. */
static ssize_t read_from(struct fid_cq *fid, void *entries, size_t count, fi_addr_t *sources)
{
	struct completion_queue *queue = owner_of(fid, struct completion_queue, fid);
	struct loop *loop = &queue->domain->fabric->loop;
	ssize_t result;

	loop_lock(loop);
	if (!queue->count || !count || ++queue->reads % PROGRESS_PERIOD == 0) {
		queue->reading = true;
		loop_progress(loop);
		queue->reading = false;
	}
	result = take(queue, entries, count, sources);
	if (queue->count)
		waiter_ring(queue->source.waiter);
	loop_unlock(loop);
	return result;
}

static ssize_t read_entries(struct fid_cq *fid, void *entries, size_t count)
{
	return read_from(fid, entries, count, NULL);
}

static bool wish_met(void *argument)
{
	const struct completion_wish *wish = argument;
	const struct completion_queue *queue = wish->queue;

	for (size_t i = 0; i < queue->count && i < wish->count; i++)
		if (slot(queue, i)->error)
			return true;
	return queue->count >= wish->count || queue->signalled || queue->overrun;
}

static ssize_t wait_from(struct fid_cq *fid, void *entries, size_t count, fi_addr_t *sources, const void *condition,
			 int timeout)
{
	struct completion_queue *queue = owner_of(fid, struct completion_queue, fid);
	struct completion_wish wish = { queue, 1 };
	ssize_t result;

	if (queue->has_threshold && condition)
		wish.count = larger(smaller(*(const size_t *)condition, count), 1);
	loop_lock(&queue->domain->fabric->loop);
	result = waiter_block(queue->source.waiter, timeout, wish_met, &wish);
	if (queue->count < wish.count)
		queue->signalled = false;
	if (!result || result == -FI_ETIMEDOUT || result == -FI_EINTR)
		result = take(queue, entries, count, sources);
	loop_unlock(&queue->domain->fabric->loop);
	return result;
}

static ssize_t wait_for_entries(struct fid_cq *fid, void *entries, size_t count, const void *condition, int timeout)
{
	return wait_from(fid, entries, count, NULL, condition, timeout);
}

static ssize_t read_error(struct fid_cq *fid, struct fi_cq_err_entry *error, uint64_t flags)
{
	struct completion_queue *queue = owner_of(fid, struct completion_queue, fid);
	struct provider_fabric *fabric = queue->domain->fabric;
	ssize_t result = -FI_EAGAIN;

	loop_lock(&fabric->loop);
	if (queue->count && slot(queue, 0)->error) {
		const struct completion *first = slot(queue, 0);

		memcpy(error, &first->entry, sizeof(first->entry));
		error->olen = first->overflow;
		error->err = error->prov_errno = first->error;
		if (fabric->fid.api_version < FI_VERSION(1, 5) || !error->err_data_size)
			error->err_data = NULL;
		if (fabric->fid.api_version >= FI_VERSION(1, 5))
			error->err_data_size = 0;
		drop_first(queue);
		result = 1;
	}
	loop_unlock(&fabric->loop);
	return result;
}

static int signal_queue(struct fid_cq *fid)
{
	struct completion_queue *queue = owner_of(fid, struct completion_queue, fid);

	loop_lock(&queue->domain->fabric->loop);
	queue->signalled = true;
	waiter_ring(queue->source.waiter);
	loop_unlock(&queue->domain->fabric->loop);
	return 0;
}

static const char *describe(struct fid_cq *fid, int error, const void *data, char *buffer, size_t length)
{
	return object_describe_error(error, buffer, length);
}

static bool has_news(struct wait_source *source)
{
	return owner_of(source, struct completion_queue, source)->count;
}

static int control_queue(struct fid *fid, int command, void *argument)
{
	return source_control(&owner_of(fid, struct completion_queue, fid.fid)->source, command, argument);
}

static int close_queue(struct fid *fid)
{
	struct completion_queue *queue = owner_of(fid, struct completion_queue, fid.fid);

	if (fabric_release(queue->domain->fabric, &queue->domain->users, &queue->users))
		return -FI_EBUSY;
	source_close(&queue->source);
	free(queue->ring);
	free(queue);
	return 0;
}

static struct fi_ops object_ops = OBJECT_OPS(close_queue, object_no_bind, control_queue);

static struct fi_ops_cq queue_ops = {
	.size = sizeof(struct fi_ops_cq),
	.read = read_entries,
	.readfrom = read_from,
	.readerr = read_error,
	.sread = wait_for_entries,
	.sreadfrom = wait_from,
	.signal = signal_queue,
	.strerror = describe,
};

int completion_queue_open(struct fid_domain *fid, struct fi_cq_attr *attr, struct fid_cq **result, void *context)
{
	static const size_t entry_sizes[] = {
		[FI_CQ_FORMAT_UNSPEC] = sizeof(struct fi_cq_entry),
		[FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
		[FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),
		[FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
		[FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry),
	};
	struct provider_domain *domain = owner_of(fid, struct provider_domain, fid);
	struct completion_queue *queue;
	int error;

	if (!attr || attr->format > FI_CQ_FORMAT_TAGGED || attr->flags & ~FI_AFFINITY)
		return -FI_EINVAL;
	queue = calloc(1, sizeof(*queue));
	if (!queue)
		return -FI_ENOMEM;
	queue->fid = (struct fid_cq){ { FI_CLASS_CQ, context, &object_ops }, &queue_ops };
	queue->domain = domain;
	queue->entry_size = entry_sizes[attr->format];
	queue->full_at = attr->size ? attr->size : DEFAULT_SIZE;
	queue->has_threshold = attr->wait_cond == FI_CQ_COND_THRESHOLD;
	list_init(&queue->stalled);
	error = source_open(&queue->source, domain->fabric, attr->wait_obj, attr->wait_set, has_news);
	if (error) {
		free(queue);
		return error;
	}
	if (attr->format == FI_CQ_FORMAT_UNSPEC)
		attr->format = FI_CQ_FORMAT_CONTEXT;
	fabric_hold(domain->fabric, &domain->users);
	*result = &queue->fid;
	return 0;
}
