/* Counters of completed operations. Only counter_open takes the lock; the other calls expect it held. */
#pragma once

#include "util/api/wait.h"

struct counter {
	struct fid_cntr fid;
	struct provider_domain *domain;
	struct wait_source source;
	unsigned users;
	uint64_t value, errors;
	uint64_t completions; /* for poll sets, which ignore what the application adds itself */
	bool unread;
};

int counter_open(struct fid_domain *fid, struct fi_cntr_attr *attr, struct fid_cntr **result, void *context);
/* The counter behind `fid` if it belongs to `domain`, or NULL. */
struct counter *counter_of(struct fid *fid, const struct provider_domain *domain);
/* Counts one operation. The counter may be NULL. */
void counter_complete(struct counter *counter, int error);
/* Follows every change of the values. */
void counter_changed(struct counter *counter);
