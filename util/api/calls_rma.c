/* fi_rma(3). */
#include "util/api/object.h"
#include "util/api/request.h"

bool request_for_rma(struct transfer_request *request, const struct fi_msg_rma *message, uint64_t flags,
		     enum frame_type type)
{
	bool reading = type == FRAME_READ;

	*request = (struct transfer_request){ .frame = { .type = type, .flags = reading ? FRAME_WANTS_REPLY : 0 },
					      .flags = reading ? flags & ~FI_REMOTE_CQ_DATA : flags,
					      .address = message->addr,
					      .context = message->context };
	if (message->rma_iov_count > TARGET_LIMIT ||
	    !request_take_vector(reading ? &request->result : &request->local, message->msg_iov, message->iov_count))
		return false;
	request->frame.data = message->data;
	request->frame.length = request->local.length;
	request->frame.target_count = message->rma_iov_count;
	for (size_t i = 0; i < message->rma_iov_count; i++) {
		const struct fi_rma_iov *target = &message->rma_iov[i];

		request->frame.targets[i] = (struct target){ target->addr, target->len, target->key };
	}
	return true;
}

static ssize_t post_message(struct fid_ep *fid, const struct fi_msg_rma *message, uint64_t flags, enum frame_type type,
			    bool silent)
{
	struct transfer_request request;

	if (!request_for_rma(&request, message, flags, type))
		return -FI_EINVAL;
	request.silent = silent;
	return request_post(fid, &request);
}

/* FI_INJECT in `extra` marks the inject calls, which ignore the endpoint's flags. */
static ssize_t post_vector(struct fid_ep *fid, enum frame_type type, uint64_t extra, const struct iovec *parts,
			   size_t count, fi_addr_t peer, uint64_t address, uint64_t key, uint64_t data, void *context)
{
	struct fi_rma_iov target = { address, 0, key };
	struct fi_msg_rma message = { parts, NULL, count, peer, &target, 1, context, data };
	bool silent = extra & FI_INJECT;

	for (size_t i = 0; i < count && i < VECTOR_LIMIT; i++)
		target.len += parts[i].iov_len;
	return post_message(fid, &message, extra | (silent ? 0 : endpoint_of(fid)->transmit_flags), type, silent);
}

static ssize_t post_write(struct fid_ep *fid, uint64_t extra, const void *buffer, size_t length, fi_addr_t peer,
			  uint64_t address, uint64_t key, uint64_t data, void *context)
{
	struct iovec part = { (void *)buffer, length };

	return post_vector(fid, FRAME_WRITE, extra, &part, 1, peer, address, key, data, context);
}

static ssize_t read_buffer(struct fid_ep *fid, void *buffer, size_t length, void *descriptor, fi_addr_t peer,
			   uint64_t address, uint64_t key, void *context)
{
	return post_vector(fid, FRAME_READ, 0, &(struct iovec){ buffer, length }, 1, peer, address, key, 0, context);
}

static ssize_t read_vector(struct fid_ep *fid, const struct iovec *parts, void **descriptors, size_t count,
			   fi_addr_t peer, uint64_t address, uint64_t key, void *context)
{
	return post_vector(fid, FRAME_READ, 0, parts, count, peer, address, key, 0, context);
}

static ssize_t read_message(struct fid_ep *fid, const struct fi_msg_rma *message, uint64_t flags)
{
	return post_message(fid, message, flags, FRAME_READ, false);
}

static ssize_t write_buffer(struct fid_ep *fid, const void *buffer, size_t length, void *descriptor, fi_addr_t peer,
			    uint64_t address, uint64_t key, void *context)
{
	return post_write(fid, 0, buffer, length, peer, address, key, 0, context);
}

static ssize_t write_vector(struct fid_ep *fid, const struct iovec *parts, void **descriptors, size_t count,
			    fi_addr_t peer, uint64_t address, uint64_t key, void *context)
{
	return post_vector(fid, FRAME_WRITE, 0, parts, count, peer, address, key, 0, context);
}

static ssize_t write_message(struct fid_ep *fid, const struct fi_msg_rma *message, uint64_t flags)
{
	return post_message(fid, message, flags, FRAME_WRITE, false);
}

static ssize_t inject(struct fid_ep *fid, const void *buffer, size_t length, fi_addr_t peer, uint64_t address,
		      uint64_t key)
{
	return post_write(fid, FI_INJECT, buffer, length, peer, address, key, 0, NULL);
}

static ssize_t write_data(struct fid_ep *fid, const void *buffer, size_t length, void *descriptor, uint64_t data,
			  fi_addr_t peer, uint64_t address, uint64_t key, void *context)
{
	return post_write(fid, FI_REMOTE_CQ_DATA, buffer, length, peer, address, key, data, context);
}

static ssize_t inject_data(struct fid_ep *fid, const void *buffer, size_t length, uint64_t data, fi_addr_t peer,
			   uint64_t address, uint64_t key)
{
	return post_write(fid, FI_INJECT | FI_REMOTE_CQ_DATA, buffer, length, peer, address, key, data, NULL);
}

struct fi_ops_rma rma_ops = {
	.size = sizeof(struct fi_ops_rma),
	.read = read_buffer,
	.readv = read_vector,
	.readmsg = read_message,
	.write = write_buffer,
	.writev = write_vector,
	.writemsg = write_message,
	.inject = inject,
	.writedata = write_data,
	.injectdata = inject_data,
};
