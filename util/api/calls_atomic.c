/* fi_atomic(3). */
#include "util/api/object.h"
#include "util/api/request.h"
#include "util/wire/arithmetic.h"

/* Where an operation goes and what it does there. */
struct aim {
	fi_addr_t peer;
	uint64_t address, key;
	enum fi_datatype datatype;
	enum fi_op op;
	void *context;
};

static enum frame_type type_of(bool fetches, bool compares)
{
	if (compares)
		return FRAME_COMPARE;
	return fetches ? FRAME_FETCH : FRAME_ATOMIC;
}

static bool take_elements(struct vector *vector, const struct fi_ioc *parts, size_t count, size_t size)
{
	if (count > VECTOR_LIMIT)
		return false;
	for (size_t i = 0; i < count; i++) {
		if (parts[i].count > ATOMIC_SIZE_LIMIT)
			return false;
		vector_add(vector, parts[i].addr, parts[i].count * size);
	}
	return true;
}

static bool take_targets(struct frame *frame, const struct fi_msg_atomic *message, size_t size)
{
	if (message->rma_iov_count > TARGET_LIMIT)
		return false;
	frame->target_count = message->rma_iov_count;
	for (size_t i = 0; i < message->rma_iov_count; i++) {
		const struct fi_rma_ioc *target = &message->rma_iov[i];

		if (target->count > ATOMIC_SIZE_LIMIT)
			return false;
		frame->targets[i] = (struct target){ target->addr, target->count * size, target->key };
	}
	return true;
}

bool request_for_atomic(struct transfer_request *request, const struct fi_msg_atomic *message,
			const struct fi_msg_fetch *fetch, const struct fi_msg_compare *compare, uint64_t flags)
{
	size_t size = arithmetic_size(message->datatype);
	size_t operands = message->op == FI_ATOMIC_READ ? 0 : message->iov_count;

	*request = (struct transfer_request){ .frame = { .type = type_of(fetch, compare),
							 .flags = fetch ? FRAME_WANTS_REPLY : 0,
							 .datatype = message->datatype,
							 .op = message->op,
							 .data = message->data },
					      .flags = flags,
					      .address = message->addr,
					      .context = message->context };
	if (!arithmetic_valid(request->frame.type, message->datatype, message->op) ||
	    !take_targets(&request->frame, message, size) ||
	    !take_elements(&request->local, message->msg_iov, operands, size) ||
	    (fetch && !take_elements(&request->result, fetch->msg_iov, fetch->iov_count, size)) ||
	    (compare && !take_elements(&request->compare, compare->msg_iov, compare->iov_count, size)))
		return false;
	request->frame.length = request->local.length + request->compare.length;
	return !compare || request->compare.length == request->local.length;
}

static ssize_t post_message(struct fid_ep *fid, const struct fi_msg_atomic *message, const struct fi_msg_fetch *fetch,
			    const struct fi_msg_compare *compare, uint64_t flags, bool silent)
{
	struct transfer_request request;

	if (!arithmetic_valid(type_of(fetch, compare), message->datatype, message->op))
		return -FI_EOPNOTSUPP;
	if (!request_for_atomic(&request, message, fetch, compare, flags))
		return -FI_EINVAL;
	request.silent = silent;
	return request_post(fid, &request);
}

/* FI_ATOMIC_READ has no operands, so the results give the count. */
static ssize_t post_vector(struct fid_ep *fid, struct aim aim, const struct fi_ioc *parts, size_t count,
			   const struct fi_msg_fetch *fetch, const struct fi_msg_compare *compare, bool silent)
{
	struct fi_rma_ioc target = { aim.address, 0, aim.key };
	struct fi_msg_atomic message = {
		parts, NULL, count, aim.peer, &target, 1, aim.datatype, aim.op, aim.context, 0
	};

	for (size_t i = 0; i < (fetch ? fetch->iov_count : count) && i < VECTOR_LIMIT; i++)
		target.count += fetch ? fetch->msg_iov[i].count : parts[i].count;
	return post_message(fid, &message, fetch, compare, silent ? FI_INJECT : endpoint_of(fid)->transmit_flags,
			    silent);
}

static ssize_t write_vector(struct fid_ep *fid, const struct fi_ioc *parts, void **descriptors, size_t count,
			    fi_addr_t peer, uint64_t address, uint64_t key, enum fi_datatype datatype, enum fi_op op,
			    void *context)
{
	return post_vector(fid, (struct aim){ peer, address, key, datatype, op, context }, parts, count, NULL, NULL,
			   false);
}

static ssize_t write_buffer(struct fid_ep *fid, const void *buffer, size_t count, void *descriptor, fi_addr_t peer,
			    uint64_t address, uint64_t key, enum fi_datatype datatype, enum fi_op op, void *context)
{
	return write_vector(fid, &(struct fi_ioc){ (void *)buffer, count }, NULL, 1, peer, address, key, datatype, op,
			    context);
}

static ssize_t write_message(struct fid_ep *fid, const struct fi_msg_atomic *message, uint64_t flags)
{
	return post_message(fid, message, NULL, NULL, flags, false);
}

static ssize_t inject(struct fid_ep *fid, const void *buffer, size_t count, fi_addr_t peer, uint64_t address,
		      uint64_t key, enum fi_datatype datatype, enum fi_op op)
{
	return post_vector(fid, (struct aim){ peer, address, key, datatype, op, NULL },
			   &(struct fi_ioc){ (void *)buffer, count }, 1, NULL, NULL, true);
}

static ssize_t fetch_vector(struct fid_ep *fid, const struct fi_ioc *parts, void **descriptors, size_t count,
			    struct fi_ioc *results, void **result_descriptors, size_t result_count, fi_addr_t peer,
			    uint64_t address, uint64_t key, enum fi_datatype datatype, enum fi_op op, void *context)
{
	return post_vector(fid, (struct aim){ peer, address, key, datatype, op, context }, parts, count,
			   &(struct fi_msg_fetch){ results, NULL, result_count }, NULL, false);
}

static ssize_t fetch_buffer(struct fid_ep *fid, const void *buffer, size_t count, void *descriptor, void *result,
			    void *result_descriptor, fi_addr_t peer, uint64_t address, uint64_t key,
			    enum fi_datatype datatype, enum fi_op op, void *context)
{
	return fetch_vector(fid, &(struct fi_ioc){ (void *)buffer, count }, NULL, 1, &(struct fi_ioc){ result, count },
			    NULL, 1, peer, address, key, datatype, op, context);
}

static ssize_t fetch_message(struct fid_ep *fid, const struct fi_msg_atomic *message, struct fi_ioc *results,
			     void **result_descriptors, size_t result_count, uint64_t flags)
{
	return post_message(fid, message, &(struct fi_msg_fetch){ results, NULL, result_count }, NULL, flags, false);
}

static ssize_t compare_vector(struct fid_ep *fid, const struct fi_ioc *parts, void **descriptors, size_t count,
			      const struct fi_ioc *compares, void **compare_descriptors, size_t compare_count,
			      struct fi_ioc *results, void **result_descriptors, size_t result_count, fi_addr_t peer,
			      uint64_t address, uint64_t key, enum fi_datatype datatype, enum fi_op op, void *context)
{
	return post_vector(fid, (struct aim){ peer, address, key, datatype, op, context }, parts, count,
			   &(struct fi_msg_fetch){ results, NULL, result_count },
			   &(struct fi_msg_compare){ compares, NULL, compare_count }, false);
}

static ssize_t compare_buffer(struct fid_ep *fid, const void *buffer, size_t count, void *descriptor,
			      const void *compare, void *compare_descriptor, void *result, void *result_descriptor,
			      fi_addr_t peer, uint64_t address, uint64_t key, enum fi_datatype datatype, enum fi_op op,
			      void *context)
{
	struct fi_ioc parts[] = { { (void *)buffer, count }, { (void *)compare, count }, { result, count } };

	return compare_vector(fid, &parts[0], NULL, 1, &parts[1], NULL, 1, &parts[2], NULL, 1, peer, address, key,
			      datatype, op, context);
}

static ssize_t compare_message(struct fid_ep *fid, const struct fi_msg_atomic *message, const struct fi_ioc *compares,
			       void **compare_descriptors, size_t compare_count, struct fi_ioc *results,
			       void **result_descriptors, size_t result_count, uint64_t flags)
{
	return post_message(fid, message, &(struct fi_msg_fetch){ results, NULL, result_count },
			    &(struct fi_msg_compare){ compares, NULL, compare_count }, flags, false);
}

static int element_limit(enum frame_type type, enum fi_datatype datatype, enum fi_op op, size_t *count)
{
	if (!arithmetic_valid(type, datatype, op))
		return -FI_EOPNOTSUPP;
	if (count)
		*count = ATOMIC_SIZE_LIMIT / arithmetic_size(datatype);
	return 0;
}

static int write_valid(struct fid_ep *fid, enum fi_datatype datatype, enum fi_op op, size_t *count)
{
	return element_limit(FRAME_ATOMIC, datatype, op, count);
}

static int fetch_valid(struct fid_ep *fid, enum fi_datatype datatype, enum fi_op op, size_t *count)
{
	return element_limit(FRAME_FETCH, datatype, op, count);
}

static int compare_valid(struct fid_ep *fid, enum fi_datatype datatype, enum fi_op op, size_t *count)
{
	return element_limit(FRAME_COMPARE, datatype, op, count);
}

int atomic_query(struct fid_domain *fid, enum fi_datatype datatype, enum fi_op op, struct fi_atomic_attr *attr,
		 uint64_t flags)
{
	enum frame_type type = type_of(flags, flags == FI_COMPARE_ATOMIC);

	if (flags && flags != FI_FETCH_ATOMIC && flags != FI_COMPARE_ATOMIC)
		return flags & FI_TAGGED ? -FI_EOPNOTSUPP : -FI_EBADFLAGS;
	if (attr)
		attr->size = arithmetic_size(datatype);
	return element_limit(type, datatype, op, attr ? &attr->count : NULL);
}

struct fi_ops_atomic atomic_ops = {
	.size = sizeof(struct fi_ops_atomic),
	.write = write_buffer,
	.writev = write_vector,
	.writemsg = write_message,
	.inject = inject,
	.readwrite = fetch_buffer,
	.readwritev = fetch_vector,
	.readwritemsg = fetch_message,
	.compwrite = compare_buffer,
	.compwritev = compare_vector,
	.compwritemsg = compare_message,
	.writevalid = write_valid,
	.readwritevalid = fetch_valid,
	.compwritevalid = compare_valid,
};
