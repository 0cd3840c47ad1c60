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

static void enlist(struct call *call, struct calls *calls)
{
	if (calls->count == calls->limit)
		call_end(TAILQ_FIRST(&calls->oldest_first));
	call->list = calls;
	TAILQ_INSERT_TAIL(&calls->oldest_first, call, entry);
	calls->count++;
}

static void delist(struct call *call)
{
	TAILQ_REMOVE(&call->list->oldest_first, call, entry);
	call->list->count--;
}

void call_move(struct call *call, struct calls *calls)
{
	delist(call);
	enlist(call, calls);
}

struct call *call_start(struct calls *calls, int fd, uint32_t events, void (*ready)(struct source *, uint32_t))
{
	struct call *call = pool_get(&pool);

	if (!call) {
		hidden_close(&fd);
		return NULL;
	}
	*call = (struct call){ .source.ready = ready, .timeout.fire = time_out, .fd = fd };
	enlist(call, calls);
	loop_schedule(&call->timeout, clock_now() + CALL_TIMEOUT);
	if (loop_watch(fd, events, &call->source) == 0)
		return call;
	call_end(call);
	return NULL;
}

void call_end(struct call *call)
{
	delist(call);
	if (call->list->ending)
		call->list->ending(call);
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
		return handshake_is_complete(&call->heard, call->heard_length);
	}
	if (length != -EAGAIN)
		call_end(call);
	return false;
}

bool call_send(struct call *call, const struct key *keys, unsigned key_count, enum greeting_kind kind)
{
	struct rendezvous_greeting greeting;

	handshake_write(&call->handshake, keys, key_count, kind, &greeting);
	call->heard_length = 0;
	if (sys(sendto, call->fd, &greeting, sizeof greeting, MSG_NOSIGNAL) == sizeof greeting)
		return true;
	call_end(call);
	return false;
}

void calls_forget(void)
{
	pool = (struct pool)SECRET_POOL_OF(struct call);
}
