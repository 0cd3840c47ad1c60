#include "util/api/event_queue.h"

#include "util/api/object.h"

struct queued_event {
	struct list link;
	uint32_t type;
	int error;
	struct fi_eq_entry subject;
	struct fi_info *info; /* ours until the event is read */
	size_t required, length; /* a reader's buffer may cut what follows the required part */
	uint8_t bytes[];
};

static struct queued_event *add_event(struct event_queue *queue, uint32_t type, const void *head, size_t head_length,
				      const void *data, size_t length)
{
	struct queued_event *event = calloc(1, sizeof(*event) + head_length + length);

	if (!event) {
		FI_WARN(queue->fabric->transport->provider, FI_LOG_EQ, "no memory for an event\n");
		return NULL;
	}
	event->type = type;
	event->required = head_length;
	event->length = head_length + length;
	if (head_length)
		memcpy(event->bytes, head, head_length);
	if (length)
		memcpy(event->bytes + head_length, data, length);
	list_append(&queue->events, &event->link);
	waiter_ring(queue->source.waiter);
	return event;
}

int event_report_connection(struct event_queue *queue, uint32_t type, struct fid *subject, struct fi_info *info,
			    const void *data, size_t length)
{
	struct fi_eq_cm_entry entry = { .fid = subject, .info = info };
	struct queued_event *event = add_event(queue, type, &entry, sizeof(entry), data, length);

	if (!event)
		return -FI_ENOMEM;
	event->subject.fid = subject;
	event->info = info;
	return 0;
}

int event_report(struct event_queue *queue, uint32_t type, struct fi_eq_entry entry)
{
	struct queued_event *event = add_event(queue, type, &entry, sizeof(entry), NULL, 0);

	if (!event)
		return -FI_ENOMEM;
	event->subject = entry;
	return 0;
}

int event_report_error(struct event_queue *queue, struct fi_eq_entry entry, int error, const void *data, size_t length)
{
	struct queued_event *event = add_event(queue, FI_NOTIFY, NULL, 0, data, length);

	if (!event)
		return -FI_ENOMEM;
	event->subject = entry;
	event->error = error;
	return 0;
}

static void drop_events(struct event_queue *queue, const struct fid *subject)
{
	list_for_each(node, &queue->events) {
		struct queued_event *event = owner_of(node, struct queued_event, link);

		if (subject && event->subject.fid != subject)
			continue;
		list_remove(node);
		if (event->info)
			fi_freeinfo(event->info);
		free(event);
	}
}

int event_queue_attach(struct event_queue **slot, struct fid *fid, const struct provider_fabric *fabric)
{
	struct event_queue *queue = owner_of(fid, struct event_queue, fid.fid);

	if (fid->fclass != FI_CLASS_EQ || queue->fabric != fabric || (*slot && *slot != queue))
		return -FI_EINVAL;
	queue->users += !*slot;
	*slot = queue;
	return 0;
}

void event_queue_detach(struct event_queue *queue, const struct fid *subject)
{
	if (!queue)
		return;
	drop_events(queue, subject);
	queue->users--;
}

bool event_queue_holds(const struct event_queue *queue, const struct fid *handle)
{
	list_for_each(node, &queue->events) {
		const struct fi_info *info = owner_of(node, struct queued_event, link)->info;

		if (info && info->handle == handle)
			return true;
	}
	return false;
}

static struct queued_event *first_event(struct event_queue *queue)
{
	return list_empty(&queue->events) ? NULL : owner_of(queue->events.next, struct queued_event, link);
}

static bool has_event(void *queue)
{
	return first_event(queue);
}

static bool has_news(struct wait_source *source)
{
	return has_event(owner_of(source, struct event_queue, source));
}

static ssize_t take_event(struct event_queue *queue, uint32_t *type, void *buffer, size_t length, uint64_t flags)
{
	struct queued_event *event = first_event(queue);

	if (!event)
		return -FI_EAGAIN;
	if (event->error)
		return -FI_EAVAIL;
	if (length < event->required)
		return -FI_ETOOSMALL;
	length = smaller(length, event->length);
	if (length)
		memcpy(buffer, event->bytes, length);
	if (type)
		*type = event->type;
	if (!(flags & FI_PEEK)) {
		list_remove(&event->link);
		free(event);
	}
	return length;
}

static ssize_t read_event(struct fid_eq *fid, uint32_t *type, void *buffer, size_t length, uint64_t flags)
{
	struct event_queue *queue = owner_of(fid, struct event_queue, fid);
	ssize_t result;

	loop_lock(&queue->fabric->loop);
	if (!has_event(queue))
		loop_survey(&queue->fabric->loop);
	result = take_event(queue, type, buffer, length, flags);
	loop_unlock(&queue->fabric->loop);
	return result;
}

static ssize_t wait_for_event(struct fid_eq *fid, uint32_t *type, void *buffer, size_t length, int timeout,
			      uint64_t flags)
{
	struct event_queue *queue = owner_of(fid, struct event_queue, fid);
	ssize_t result;

	loop_lock(&queue->fabric->loop);
	result = waiter_block(queue->source.waiter, timeout, has_event, queue);
	if (!result || result == -FI_ETIMEDOUT || result == -FI_EINTR)
		result = take_event(queue, type, buffer, length, flags);
	loop_unlock(&queue->fabric->loop);
	return result;
}

static void describe_error(const struct event_queue *queue, struct queued_event *event, struct fi_eq_err_entry *entry)
{
	entry->fid = event->subject.fid;
	entry->context = event->subject.context;
	entry->data = event->subject.data;
	entry->err = entry->prov_errno = event->error;
	if (queue->fabric->fid.api_version < FI_VERSION(1, 5) || !entry->err_data_size || !entry->err_data) {
		entry->err_data = event->length ? event->bytes : NULL;
		entry->err_data_size = event->length;
		return;
	}
	/* A caller that reuses its entry hands back the data of the last error. */
	entry->err_data_size = smaller(entry->err_data_size, event->length);
	if (queue->last_error && entry->err_data == queue->last_error->bytes) {
		entry->err_data = event->bytes;
		entry->err_data_size = event->length;
	} else {
		memcpy(entry->err_data, event->bytes, entry->err_data_size);
	}
}

static ssize_t read_error(struct fid_eq *fid, struct fi_eq_err_entry *entry, uint64_t flags)
{
	struct event_queue *queue = owner_of(fid, struct event_queue, fid);
	ssize_t result = -FI_EAGAIN;
	struct queued_event *event;

	loop_lock(&queue->fabric->loop);
	event = first_event(queue);
	if (event && event->error) {
		describe_error(queue, event, entry);
		if (!(flags & FI_PEEK)) {
			list_remove(&event->link);
			free(queue->last_error);
			queue->last_error = event;
		}
		result = sizeof(*entry);
	}
	loop_unlock(&queue->fabric->loop);
	return result;
}

static ssize_t write_event(struct fid_eq *fid, uint32_t type, const void *buffer, size_t length, uint64_t flags)
{
	struct event_queue *queue = owner_of(fid, struct event_queue, fid);
	bool added;

	loop_lock(&queue->fabric->loop);
	added = add_event(queue, type, buffer, length, NULL, 0);
	loop_unlock(&queue->fabric->loop);
	return added ? (ssize_t)length : -FI_ENOMEM;
}

static const char *describe(struct fid_eq *fid, int error, const void *data, char *buffer, size_t length)
{
	return object_describe_error(error, buffer, length);
}

static int control_queue(struct fid *fid, int command, void *argument)
{
	return source_control(&owner_of(fid, struct event_queue, fid.fid)->source, command, argument);
}

static int close_queue(struct fid *fid)
{
	struct event_queue *queue = owner_of(fid, struct event_queue, fid.fid);

	if (fabric_release(queue->fabric, &queue->fabric->users, &queue->users))
		return -FI_EBUSY;
	source_close(&queue->source);
	drop_events(queue, NULL);
	free(queue->last_error);
	free(queue);
	return 0;
}

static struct fi_ops object_ops = OBJECT_OPS(close_queue, object_no_bind, control_queue);

static struct fi_ops_eq queue_ops = {
	.size = sizeof(struct fi_ops_eq),
	.read = read_event,
	.readerr = read_error,
	.write = write_event,
	.sread = wait_for_event,
	.strerror = describe,
};

int event_queue_open(struct fid_fabric *fid, struct fi_eq_attr *attr, struct fid_eq **result, void *context)
{
	struct provider_fabric *fabric = owner_of(fid, struct provider_fabric, fid);
	struct event_queue *queue;
	int error;

	if (!attr)
		return -FI_EINVAL;
	queue = calloc(1, sizeof(*queue));
	if (!queue)
		return -FI_ENOMEM;
	queue->fid = (struct fid_eq){ { FI_CLASS_EQ, context, &object_ops }, &queue_ops };
	queue->fabric = fabric;
	list_init(&queue->events);
	error = source_open(&queue->source, fabric, attr->wait_obj, attr->wait_set, has_news);
	if (error) {
		free(queue);
		return error;
	}
	fabric_hold(fabric, &fabric->users);
	*result = &queue->fid;
	return 0;
}
