/* What every file that fills in one of libfabric's operation tables needs. */
#pragma once

#include <rdma/fabric.h>

/* libfabric fixes the signatures, and most operations ignore some of their arguments. */
#pragma GCC diagnostic ignored "-Wunused-parameter"

int object_no_bind(struct fid *fid, struct fid *other, uint64_t flags);
int object_no_control(struct fid *fid, int command, void *argument);
int object_no_ops_open(struct fid *fid, const char *name, uint64_t flags, void **ops, void *context);
/* Serves fi_cq_strerror and fi_eq_strerror. */
const char *object_describe_error(int error, char *buffer, size_t length);

#define OBJECT_OPS(closer, binder, controller)                                                                         \
	{                                                                                                              \
		.size = sizeof(struct fi_ops), .close = (closer), .bind = (binder), .control = (controller),           \
		.ops_open = object_no_ops_open                                                                         \
	}
