#include <errno.h>
#include <string.h>
#include <sys/socket.h>

#include "rstream/base/hidden.h"
#include "rstream/base/secret.h"
#include "rstream/base/sys.h"
#include "rstream/peer/remote/search.h"

static struct pool pool = SECRET_POOL_OF(struct call);

void calls_init(struct calls *calls, unsigned limit)
{
	*calls = (struct calls){ .limit = limit };
	TAILQ_INIT(&calls->oldest_first);
}

void calls_end(struct calls *calls)
{
	while (calls->count)
		call_end(TAILQ_FIRST(&calls->oldest_first));
}

static void time_out(struct timer *timer)
{
	call_end(container_of(timer, struct call, timeout));
}

struct call *call_start(struct calls *calls, int fd, uint32_t events, void (*ready)(struct source *, uint32_t))
{
	if (calls->count == calls->limit)
		call_end(TAILQ_FIRST(&calls->oldest_first));

	struct call *call = pool_get(&pool);

	if (!call) {
		hidden_close(&fd);
		return NULL;
	}
	*call = (struct call){ .list = calls, .source.ready = ready, .timeout.fire = time_out, .fd = fd };
	TAILQ_INSERT_TAIL(&calls->oldest_first, call, entry);
	calls->count++;
	loop_schedule(&call->timeout, clock_now() + CALL_TIMEOUT);
	if (loop_watch(fd, events, &call->source) == 0)
		return call;
	call_end(call);
	return NULL;
}

void call_end(struct call *call)
{
	TAILQ_REMOVE(&call->list->oldest_first, call, entry);
	call->list->count--;
	loop_schedule(&call->timeout, NEVER);
	loop_drop(&call->fd, &call->source);
	explicit_bzero(&call->key, sizeof call->key);
	pool_put(&pool, call);
}

bool call_receive(struct call *call)
{
	long length =
		sys(read, call->fd, (char *)&call->heard + call->heard_length, sizeof call->heard - call->heard_length);

	if (length > 0) {
		call->heard_length += length;
		return call->heard_length == sizeof call->heard;
	}
	if (length != -EAGAIN)
		call_end(call);
	return false;
}

bool call_send(struct call *call, const struct handshake *handshake, enum greeting_kind kind)
{
	struct rendezvous_greeting greeting;

	handshake_write(handshake, &call->key, kind, 0, &greeting);
	if (sys(sendto, call->fd, &greeting, sizeof greeting, MSG_NOSIGNAL) == sizeof greeting)
		return true;
	call_end(call);
	return false;
}

void calls_forget(void)
{
	pool = (struct pool)SECRET_POOL_OF(struct call);
}
