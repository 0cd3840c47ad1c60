/* fi_msg(3) and fi_tagged(3). A plain message is a tagged one without the tag. */
#include "util/api/object.h"
#include "util/api/request.h"

/* What tells the calls apart. SILENT marks the inject calls. */
enum { PLAIN = 0, TAGGED = 1, RECEIVING = 2, WITH_DATA = 4, SILENT = 8 };

bool request_for_tagged(struct transfer_request *request, const struct fi_msg_tagged *message, uint64_t flags,
			bool receiving)
{
	*request = (struct transfer_request){
		.frame = { .type = FRAME_TAGGED, .tag = message->tag, .data = message->data },
		.receiving = receiving,
		.flags = flags,
		.ignore = message->ignore,
		.address = message->addr,
		.context = message->context
	};
	if (!request_take_vector(&request->local, message->msg_iov, message->iov_count))
		return false;
	request->frame.length = request->local.length;
	return true;
}

bool request_for_message(struct transfer_request *request, const struct fi_msg *message, uint64_t flags, bool receiving)
{
	struct fi_msg_tagged tagged = { .msg_iov = message->msg_iov,
					.iov_count = message->iov_count,
					.addr = message->addr,
					.context = message->context,
					.data = message->data };
	bool built = request_for_tagged(request, &tagged, flags, receiving);

	request->frame.type = FRAME_MESSAGE;
	return built;
}

static ssize_t post_vector(struct fid_ep *fid, unsigned kind, const struct iovec *parts, size_t count,
			   fi_addr_t address, uint64_t tag, uint64_t ignore, uint64_t data, void *context)
{
	struct fi_msg_tagged message = { parts, NULL, count, address, tag, ignore, context, data };
	uint64_t flags = kind & RECEIVING ? endpoint_of(fid)->receive_flags : endpoint_of(fid)->transmit_flags;
	struct transfer_request request;

	if (kind & SILENT)
		flags = FI_INJECT;
	if (kind & TAGGED)
		flags &= ~FI_MULTI_RECV;
	if (!request_for_tagged(&request, &message, flags | (kind & WITH_DATA ? FI_REMOTE_CQ_DATA : 0),
				kind & RECEIVING))
		return -FI_EINVAL;
	request.frame.type = kind & TAGGED ? FRAME_TAGGED : FRAME_MESSAGE;
	request.silent = kind & SILENT;
	return request_post(fid, &request);
}

static ssize_t post_send(struct fid_ep *fid, unsigned kind, const void *buffer, size_t length, fi_addr_t address,
			 uint64_t tag, uint64_t data, void *context)
{
	return post_vector(fid, kind, &(struct iovec){ (void *)buffer, length }, 1, address, tag, 0, data, context);
}

static ssize_t receive_buffer(struct fid_ep *fid, void *buffer, size_t length, void *descriptor, fi_addr_t source,
			      void *context)
{
	return post_vector(fid, RECEIVING, &(struct iovec){ buffer, length }, 1, source, 0, 0, 0, context);
}

static ssize_t receive_vector(struct fid_ep *fid, const struct iovec *parts, void **descriptors, size_t count,
			      fi_addr_t source, void *context)
{
	return post_vector(fid, RECEIVING, parts, count, source, 0, 0, 0, context);
}

static ssize_t receive_message(struct fid_ep *fid, const struct fi_msg *message, uint64_t flags)
{
	struct transfer_request request;

	return request_for_message(&request, message, flags, true) ? request_post(fid, &request) : -FI_EINVAL;
}

static ssize_t send_buffer(struct fid_ep *fid, const void *buffer, size_t length, void *descriptor, fi_addr_t peer,
			   void *context)
{
	return post_send(fid, PLAIN, buffer, length, peer, 0, 0, context);
}

static ssize_t send_vector(struct fid_ep *fid, const struct iovec *parts, void **descriptors, size_t count,
			   fi_addr_t peer, void *context)
{
	return post_vector(fid, PLAIN, parts, count, peer, 0, 0, 0, context);
}

static ssize_t send_message(struct fid_ep *fid, const struct fi_msg *message, uint64_t flags)
{
	struct transfer_request request;

	return request_for_message(&request, message, flags, false) ? request_post(fid, &request) : -FI_EINVAL;
}

static ssize_t inject(struct fid_ep *fid, const void *buffer, size_t length, fi_addr_t peer)
{
	return post_send(fid, SILENT, buffer, length, peer, 0, 0, NULL);
}

static ssize_t send_data(struct fid_ep *fid, const void *buffer, size_t length, void *descriptor, uint64_t data,
			 fi_addr_t peer, void *context)
{
	return post_send(fid, WITH_DATA, buffer, length, peer, 0, data, context);
}

static ssize_t inject_data(struct fid_ep *fid, const void *buffer, size_t length, uint64_t data, fi_addr_t peer)
{
	return post_send(fid, SILENT | WITH_DATA, buffer, length, peer, 0, data, NULL);
}

struct fi_ops_msg message_ops = {
	.size = sizeof(struct fi_ops_msg),
	.recv = receive_buffer,
	.recvv = receive_vector,
	.recvmsg = receive_message,
	.send = send_buffer,
	.sendv = send_vector,
	.sendmsg = send_message,
	.inject = inject,
	.senddata = send_data,
	.injectdata = inject_data,
};

static ssize_t tagged_receive_buffer(struct fid_ep *fid, void *buffer, size_t length, void *descriptor,
				     fi_addr_t source, uint64_t tag, uint64_t ignore, void *context)
{
	return post_vector(fid, TAGGED | RECEIVING, &(struct iovec){ buffer, length }, 1, source, tag, ignore, 0,
			   context);
}

static ssize_t tagged_receive_vector(struct fid_ep *fid, const struct iovec *parts, void **descriptors, size_t count,
				     fi_addr_t source, uint64_t tag, uint64_t ignore, void *context)
{
	return post_vector(fid, TAGGED | RECEIVING, parts, count, source, tag, ignore, 0, context);
}

static ssize_t tagged_receive_message(struct fid_ep *fid, const struct fi_msg_tagged *message, uint64_t flags)
{
	struct transfer_request request;

	return request_for_tagged(&request, message, flags, true) ? request_post(fid, &request) : -FI_EINVAL;
}

static ssize_t tagged_send_buffer(struct fid_ep *fid, const void *buffer, size_t length, void *descriptor,
				  fi_addr_t peer, uint64_t tag, void *context)
{
	return post_send(fid, TAGGED, buffer, length, peer, tag, 0, context);
}

static ssize_t tagged_send_vector(struct fid_ep *fid, const struct iovec *parts, void **descriptors, size_t count,
				  fi_addr_t peer, uint64_t tag, void *context)
{
	return post_vector(fid, TAGGED, parts, count, peer, tag, 0, 0, context);
}

static ssize_t tagged_send_message(struct fid_ep *fid, const struct fi_msg_tagged *message, uint64_t flags)
{
	struct transfer_request request;

	return request_for_tagged(&request, message, flags, false) ? request_post(fid, &request) : -FI_EINVAL;
}

static ssize_t tagged_inject(struct fid_ep *fid, const void *buffer, size_t length, fi_addr_t peer, uint64_t tag)
{
	return post_send(fid, TAGGED | SILENT, buffer, length, peer, tag, 0, NULL);
}

static ssize_t tagged_send_data(struct fid_ep *fid, const void *buffer, size_t length, void *descriptor, uint64_t data,
				fi_addr_t peer, uint64_t tag, void *context)
{
	return post_send(fid, TAGGED | WITH_DATA, buffer, length, peer, tag, data, context);
}

static ssize_t tagged_inject_data(struct fid_ep *fid, const void *buffer, size_t length, uint64_t data, fi_addr_t peer,
				  uint64_t tag)
{
	return post_send(fid, TAGGED | SILENT | WITH_DATA, buffer, length, peer, tag, data, NULL);
}

struct fi_ops_tagged tagged_ops = {
	.size = sizeof(struct fi_ops_tagged),
	.recv = tagged_receive_buffer,
	.recvv = tagged_receive_vector,
	.recvmsg = tagged_receive_message,
	.send = tagged_send_buffer,
	.sendv = tagged_send_vector,
	.sendmsg = tagged_send_message,
	.inject = tagged_inject,
	.senddata = tagged_send_data,
	.injectdata = tagged_inject_data,
};
