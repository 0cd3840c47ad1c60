/* Poll sets: one call drives progress, and names the queues and counters that have news. */
#pragma once

#include <rdma/fi_domain.h>

int poll_set_open(struct fid_domain *fid, struct fi_poll_attr *attr, struct fid_poll **result);
