/* The event queue. It holds only connection events. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rstream/base/clock.h"
#include "rstream/provider/provider.h"

static struct rstream_event_queue *queue_of(struct fid *fid)
{
	return container_of(fid, struct rstream_event_queue, fid.fid);
}

static void remove_event(struct rstream_event_queue *queue, struct rstream_event *event)
{
	TAILQ_REMOVE(&queue->events, event, in_queue);
	free(event);
}

int events_bind(struct rstream_fabric *fabric, struct rstream_event_queue **slot, struct fid *fid)
{
	if (fid->fclass != FI_CLASS_EQ || queue_of(fid)->fabric != fabric || *slot)
		return -FI_EINVAL;
	pthread_mutex_lock(&fabric->lock);
	*slot = queue_of(fid);
	(*slot)->users++;
	pthread_mutex_unlock(&fabric->lock);
	return 0;
}

void events_unbind(struct rstream_event_queue *queue, const struct fid *fid)
{
	if (!queue)
		return;
	queue->users--;
	for (struct rstream_event *event = TAILQ_FIRST(&queue->events), *next; event; event = next) {
		next = TAILQ_NEXT(event, in_queue);
		if (event->fid == fid) {
			fi_freeinfo(event->info);
			remove_event(queue, event);
		}
	}
}

static ssize_t take_event(struct rstream_event_queue *queue, uint32_t *kind, void *buffer, size_t length,
			  uint64_t flags)
{
	engine_progress(queue->fabric, true);

	struct rstream_event *event = TAILQ_FIRST(&queue->events);

	if (!event)
		return queue->overrun ? -FI_EOVERRUN : -FI_EAGAIN;
	if (event->error)
		return -FI_EAVAIL;

	struct fi_eq_cm_entry entry = { .fid = event->fid, .info = event->info };

	if (length < sizeof entry)
		return -FI_ETOOSMALL;
	*kind = event->kind;
	memcpy(buffer, &entry, sizeof entry);
	if (!(flags & FI_PEEK))
		remove_event(queue, event);
	return sizeof entry;
}

static ssize_t read_waiting(struct fid_eq *fid, uint32_t *kind, void *buffer, size_t length, int timeout,
			    uint64_t flags)
{
	struct rstream_event_queue *queue = queue_of(&fid->fid);
	uint64_t deadline = clock_deadline_of_poll(timeout);
	ssize_t result;

	pthread_mutex_lock(&queue->fabric->lock);
	do
		result = take_event(queue, kind, buffer, length, flags);
	while (result == -FI_EAGAIN && engine_wait(queue->fabric, &queue->waiter, deadline));
	pthread_mutex_unlock(&queue->fabric->lock);
	return result;
}

static ssize_t read_now(struct fid_eq *fid, uint32_t *kind, void *buffer, size_t length, uint64_t flags)
{
	return read_waiting(fid, kind, buffer, length, 0, flags);
}

static ssize_t read_error(struct fid_eq *fid, struct fi_eq_err_entry *entry, uint64_t flags)
{
	struct rstream_event_queue *queue = queue_of(&fid->fid);
	ssize_t result = -FI_EAGAIN;

	pthread_mutex_lock(&queue->fabric->lock);
	struct rstream_event *event = TAILQ_FIRST(&queue->events);

	if (event && event->error) {
		*entry = (struct fi_eq_err_entry){ .fid = event->fid,
						   .context = event->fid->context,
						   .err = -event->error,
						   .prov_errno = -event->error,
						   .err_data = entry->err_data_size ? entry->err_data : NULL };
		result = sizeof *entry;
		if (!(flags & FI_PEEK))
			remove_event(queue, event);
	}
	pthread_mutex_unlock(&queue->fabric->lock);
	return result;
}

static const char *describe_error(struct fid_eq *fid, int error, const void *data, char *buffer, size_t length)
{
	(void)fid, (void)data;
	if (buffer && length)
		snprintf(buffer, length, "%s", fi_strerror(error));
	return fi_strerror(error);
}

static int control(struct fid *fid, int command, void *argument)
{
	return waiter_control(queue_of(fid)->fabric, &queue_of(fid)->waiter, command, argument);
}

static int close_queue(struct fid *fid)
{
	struct rstream_event_queue *queue = queue_of(fid);
	struct rstream_fabric *fabric = queue->fabric;

	pthread_mutex_lock(&fabric->lock);
	bool busy = queue->users;

	if (!busy) {
		fabric->users--;
		waiter_close(&queue->waiter);
		free(queue);
	}
	pthread_mutex_unlock(&fabric->lock);
	return busy ? -FI_EBUSY : 0;
}

static struct fi_ops fid_operations = FID_OPERATIONS(close_queue, no_bind, control);

static struct fi_ops_eq operations = {
	.size = sizeof operations,
	.read = read_now,
	.sread = read_waiting,
	.readerr = read_error,
	.strerror = describe_error,
	UNSUPPORTED(fi_ops_eq, write),
};

int events_open(struct fid_fabric *fabric, struct fi_eq_attr *attributes, struct fid_eq **fid, void *context)
{
	enum fi_wait_obj wait = attributes->wait_obj;

	if (attributes->flags & FI_WRITE || (wait != FI_WAIT_NONE && wait != FI_WAIT_UNSPEC && wait != FI_WAIT_FD))
		return -FI_ENOSYS;

	struct rstream_event_queue *queue = calloc(1, sizeof *queue);

	if (!queue)
		return -FI_ENOMEM;
	queue->fid = (struct fid_eq){ { FI_CLASS_EQ, context, &fid_operations }, &operations };
	queue->fabric = container_of(fabric, struct rstream_fabric, fid);
	TAILQ_INIT(&queue->events);
	pthread_mutex_lock(&queue->fabric->lock);
	queue->fabric->users++;
	pthread_mutex_unlock(&queue->fabric->lock);
	*fid = &queue->fid;
	return 0;
}
