/* Completion queues grow as needed, and keep errors in order with the other entries. */
#pragma once

#include "util/api/wait.h"

struct completion {
	struct fi_cq_tagged_entry entry; /* every other format is a prefix of this one */
	fi_addr_t source;
	size_t overflow;
	int error; /* positive */
};

struct completion_queue {
	struct fid_cq fid;
	struct provider_domain *domain;
	struct wait_source source;
	unsigned users;
	size_t entry_size;
	struct completion *ring;
	size_t capacity, first, count; /* the capacity is a power of two */
	size_t full_at; /* from here on, peers must wait to add entries that nobody posted */
	struct list stalled; /* the tasks of the connections that do */
	unsigned reads;
	bool has_threshold, reading, signalled, overrun;
};

int completion_queue_open(struct fid_domain *fid, struct fi_cq_attr *attr, struct fid_cq **result, void *context);
void completion_add(struct completion_queue *queue, const struct completion *completion);

static inline bool completion_queue_full(const struct completion_queue *queue)
{
	return queue->count >= queue->full_at;
}
