/* Event queues grow as needed, and keep errors in order with the other events. Reports are made under the loop's lock.
 */
#pragma once

#include "util/api/wait.h"

struct event_queue {
	struct fid_eq fid;
	struct provider_fabric *fabric;
	struct wait_source source;
	unsigned users;
	struct list events;
	struct queued_event *last_error; /* the application may still be reading its data */
};

int event_queue_open(struct fid_fabric *fid, struct fi_eq_attr *attr, struct fid_eq **result, void *context);
/* Binds the queue `fid` of `fabric` to an object's empty slot. */
int event_queue_attach(struct event_queue **slot, struct fid *fid, const struct provider_fabric *fabric);
/* Unbinds it, and drops the events that name the object. */
void event_queue_detach(struct event_queue *queue, const struct fid *subject);
/* Whether a connection request with this handle is still unread. */
bool event_queue_holds(const struct event_queue *queue, const struct fid *handle);

/* The queue takes `info` if this succeeds. */
int event_report_connection(struct event_queue *queue, uint32_t type, struct fid *subject, struct fi_info *info,
			    const void *data, size_t length);
int event_report(struct event_queue *queue, uint32_t type, struct fi_eq_entry entry);
/* `error` is positive. */
int event_report_error(struct event_queue *queue, struct fi_eq_entry entry, int error, const void *data, size_t length);
