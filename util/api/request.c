#include "util/api/request.h"

#include "util/api/address_vector.h"
#include "util/api/counter.h"
#include "util/api/trigger.h"
#include "util/wire/connection.h"

/* For each frame that a program can send: its completion flags, which are also the capabilities that it needs. */
static const struct {
	uint64_t flags;
	enum counted counted;
} kinds[FRAME_TYPES] = {
	[FRAME_MESSAGE] = { FI_MSG | FI_SEND, COUNT_SEND },	[FRAME_TAGGED] = { FI_TAGGED | FI_SEND, COUNT_SEND },
	[FRAME_WRITE] = { FI_RMA | FI_WRITE, COUNT_WRITE },	[FRAME_READ] = { FI_RMA | FI_READ, COUNT_READ },
	[FRAME_ATOMIC] = { FI_ATOMIC | FI_WRITE, COUNT_WRITE }, [FRAME_FETCH] = { FI_ATOMIC | FI_READ, COUNT_READ },
	[FRAME_COMPARE] = { FI_ATOMIC | FI_READ, COUNT_READ },
};

bool request_take_vector(struct vector *vector, const struct iovec *parts, size_t count)
{
	if (count > VECTOR_LIMIT)
		return false;
	for (size_t i = 0; i < count; i++)
		vector_add(vector, parts[i].iov_base, parts[i].iov_len);
	return true;
}

static struct completion_notice notice_for(struct provider_endpoint *endpoint, const struct transfer_request *request)
{
	struct completion_notice notice = { endpoint,
					    request->context,
					    kinds[request->frame.type].flags,
					    larger(request->local.length, request->result.length),
					    request->counter,
					    false };
	const struct binding *binding = request->receiving ? &endpoint->receive : &endpoint->transmit;

	if (request->receiving)
		notice.flags ^= FI_SEND | FI_RECV;
	if (!request->deferred)
		notice.counter =
			endpoint->counters[request->receiving ? COUNT_RECEIVE : kinds[request->frame.type].counted];
	notice.on_success = binding->queue && !request->silent &&
			    (request->flags & FI_COMPLETION || !(binding->selective || request->deferred));
	return notice;
}

void notice_give(const struct completion_notice *notice, int error)
{
	const struct provider_endpoint *endpoint = notice->endpoint;
	struct completion_queue *queue = notice->flags & FI_RECV ? endpoint->receive.queue : endpoint->transmit.queue;

	if (endpoint->closing)
		return;
	if (queue && (error || notice->on_success)) {
		struct completion completion = { .entry = { notice->context, notice->flags,
							    error ? 0 : notice->length },
						 .source = FI_ADDR_NOTAVAIL,
						 .error = error };

		completion_add(queue, &completion);
	}
	counter_complete(notice->counter, error);
}

static int submit(struct connection *connection, const struct transfer_request *request,
		  const struct completion_notice *notice)
{
	struct submission submission = { &request->frame, &request->local, &request->compare, &request->result,
					 request->flags & FI_FENCE };
	int error = connection_submit(connection, &submission, notice);

	if (error)
		return error;
	notice->endpoint->transmitter->transmit_count++;
	if (notice->counter)
		notice->counter->users++;
	return 0;
}

void request_complete(const struct completion_notice *notice, int error)
{
	notice->endpoint->transmitter->transmit_count--;
	notice_give(notice, error);
	if (notice->counter)
		notice->counter->users--;
}

void request_fail(struct provider_endpoint *endpoint, const struct transfer_request *request, int error)
{
	struct completion_notice notice = notice_for(endpoint, request);

	notice_give(&notice, error);
}

static int check_transmit(const struct provider_endpoint *endpoint, const struct transfer_request *request)
{
	const struct frame *frame = &request->frame;
	bool datagram = endpoint->type == FI_EP_DGRAM;

	if (!endpoint->enabled)
		return -FI_EOPBADSTATE;
	if (request->flags & (FI_MATCH_COMPLETE | FI_COMMIT_COMPLETE | (datagram ? FI_DELIVERY_COMPLETE : 0)))
		return -FI_EBADFLAGS;
	if (datagram && frame->type != FRAME_MESSAGE && frame->type != FRAME_TAGGED)
		return -FI_EOPNOTSUPP;
	if (request->local.length > (datagram ? DATAGRAM_LIMIT : MESSAGE_SIZE_LIMIT) ||
	    (request->flags & FI_INJECT && request->local.length > INJECT_LIMIT))
		return -FI_EMSGSIZE;
	if (frame_fetches(frame->type) && request->result.length != frame_target_length(frame))
		return -FI_EINVAL;
	return frame_valid(frame) ? 0 : -FI_EINVAL;
}

int request_check(const struct provider_endpoint *endpoint, const struct transfer_request *request)
{
	uint64_t interface = kinds[request->frame.type].flags & ~(FI_SEND | FI_READ | FI_WRITE);
	uint64_t directions = request->receiving ? FI_RECV : FI_SEND | FI_READ | FI_WRITE;

	if (!(endpoint->caps & interface) || !(endpoint->caps & directions) || endpoint->contexts)
		return -FI_EOPNOTSUPP;
	if (request->receiving)
		return endpoint->inbox == &endpoint->own_inbox ? 0 : -FI_EOPNOTSUPP;
	return check_transmit(endpoint, request);
}

/* A write that will be reported waits for the target's verdict, unless the caller asked for less. */
static bool wants_reply(const struct transfer_request *request, const struct completion_notice *notice)
{
	bool writes = request->frame.type == FRAME_WRITE || request->frame.type == FRAME_ATOMIC;

	if (request->silent)
		return false;
	if (request->flags & (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE))
		return true;
	return writes && !(request->flags & FI_INJECT_COMPLETE) && (notice->on_success || notice->counter);
}

static int check_connection(const struct connection *connection)
{
	if (connection && connection->state == CONNECTION_DIALLING)
		return -FI_EAGAIN;
	return connection && connection->state == CONNECTION_OPEN ? 0 : -FI_ENOTCONN;
}

static int transmit(struct provider_endpoint *endpoint, struct transfer_request *request)
{
	struct provider_endpoint *owner = endpoint->owner;
	struct connection *connection = owner->connection;
	struct completion_notice notice = notice_for(endpoint, request);
	union inet_address peer;
	int error;

	if (endpoint->transmitter->transmit_count >= endpoint->transmitter->transmit_limit && !request->triggered)
		return -FI_EAGAIN;
	if (owner->type != FI_EP_MSG &&
	    !address_vector_get(owner->vector, request->address, &peer, &request->frame.context))
		return -FI_EINVAL;
	request->frame.flags |= request->flags & FI_REMOTE_CQ_DATA ? FRAME_HAS_DATA : 0;
	if (!(request->flags & FI_REMOTE_CQ_DATA))
		request->frame.data = 0;
	if (owner->type == FI_EP_DGRAM) {
		error = datagram_send(owner, &peer, request);
		if (!error)
			notice_give(&notice, 0);
		return error;
	}
	error = owner->type == FI_EP_MSG ? check_connection(connection) : peers_connection(owner, &peer, &connection);
	if (error)
		return error;
	request->frame.flags |= wants_reply(request, &notice) ? FRAME_WANTS_REPLY : 0;
	return submit(connection, request, &notice);
}

int request_start(struct provider_endpoint *endpoint, struct transfer_request *request)
{
	return request->receiving ? inbox_post(endpoint, request) : transmit(endpoint, request);
}

static bool writes_through(const struct connection *connection)
{
	return connection && connection->channel && connection->channel->writes_through;
}

ssize_t request_post(struct fid_ep *fid, struct transfer_request *request)
{
	struct provider_endpoint *endpoint = endpoint_of(fid)->real;
	struct loop *loop = endpoint_loop(endpoint);
	int error;

	loop_lock(loop);
	if (request->receiving && request->flags & FI_PEEK)
		loop_progress(loop);
	error = request_check(endpoint, request);
	if (!error)
		error = request->flags & FI_TRIGGER ? trigger_add(endpoint, request) : request_start(endpoint, request);
	/* A caller that does nothing but try again still gets somewhere. */
	if (error == -FI_EAGAIN)
		loop_progress(loop);
	if (error || !(request->flags & FI_MORE) || request->receiving) {
		loop_unlock(loop);
	} else if (writes_through(endpoint->connection)) {
		connection_flush_unpushed(endpoint->connection);
		loop_unlock(loop);
	} else {
		loop_unlock_lazily(loop);
	}
	return error;
}
