#include "rstream/peer/remote/remote.h"

#include <errno.h>
#include <string.h>

#include "rstream/base/pool.h"
#include "rstream/base/secret.h"
#include "rstream/base/settings.h"
#include "rstream/base/space.h"
#include "rstream/peer/remote/route.h"
#include "rstream/peer/remote/search.h"

static struct pool search_pool = POOL_OF(struct remote_search);
static struct pool session_pool = SECRET_POOL_OF(struct remote_session);

/* A failed attempt to load it searches many folders. */
static bool has_sodium(void)
{
	static uint64_t retry_at;

	if (clock_now() >= retry_at && crypto_load())
		return true;
	retry_at = most(retry_at, (clock_now() / SECOND + 1) * SECOND);
	return false;
}

enum reason remote_allowed(const struct tuple *anchor)
{
	enum reason reason = settings_exclude(anchor);

	if (reason == REASON_NONE && !settings_name_networks())
		reason = route_check_direct(anchor);
	if (reason == REASON_NONE)
		reason = keyring_refresh();
	if (reason == REASON_NONE && !space_allow(SPACE_HEAP))
		reason = REASON_MEMORY;
	if (reason == REASON_NONE && !has_sodium())
		reason = REASON_NO_SODIUM;
	return reason;
}

bool remote_is_current(const struct remote_session *session)
{
	const struct keyring *keys = keyring_current();

	for (unsigned i = 0; i < keys->count; i++)
		if (session_is_from(session, &keys->keys[i]))
			return true;
	return false;
}

enum reason search_read_greeting(struct call *call, enum greeting_kind kind)
{
	enum reason verdict = REASON_NO_PEER;
	const struct keyring *keys = keyring_current();

	for (unsigned i = 0; i < keys->count && verdict; i++) {
		verdict = handshake_read(&call->handshake, &keys->keys[i], kind, &call->heard, call->heard_length);
		if (!verdict)
			secret_copy(&call->key, &keys->keys[i], sizeof call->key);
	}
	return verdict;
}

struct remote_search *remote_search_start(const struct tuple *anchor, bool connector, remote_found *found, void *owner,
					  enum reason *why)
{
	struct remote_search *search = pool_get(&search_pool);

	if (search) {
		*search = (struct remote_search){
			.anchor = *anchor, .connector = connector, .found = found, .owner = owner
		};
		if (connector ? connector_start(search) : acceptor_start(search))
			return search;
		pool_put(&search_pool, search);
	}
	*why = REASON_MEMORY;
	return NULL;
}

enum reason remote_search_reason(const struct remote_search *search)
{
	return (search->connector ? connector_reason(search) : acceptor_reason(search)) ?: REASON_NO_PEER;
}

void remote_search_stop(struct remote_search *search)
{
	if (search->connector)
		connector_stop(search);
	else
		acceptor_stop(search);
	pool_put(&search_pool, search);
}

enum reason search_reason_of_error(int error)
{
	switch (-error) {
	case EMFILE:
	case ENFILE:
		return REASON_DESCRIPTORS;
	case ENOMEM:
	case ENOBUFS:
		return REASON_MEMORY;
	case EADDRINUSE:
	case EACCES:
		return REASON_SIDE_PORT;
	default:
		return REASON_NO_PEER;
	}
}

void search_succeed(struct remote_search *search, struct call *call)
{
	struct remote_session *session = pool_get(&session_pool);
	int fd = call->fd;

	if (session) {
		session_start(session, &call->handshake, &call->key, search->connector);
		loop_unwatch(fd);
		call->fd = -1;
	}
	call_end(call);
	if (session)
		search->found(search->owner, fd, session);
}

bool remote_has_called(const struct remote_session *session)
{
	return session->connector;
}

bool remote_is_duplicate(const struct remote_session *session, const struct remote_session *older)
{
	return session->connector && older->connector &&
	       memcmp(&session->shared_key, &older->shared_key, sizeof older->shared_key) == 0 &&
	       memcmp(session->acceptor_mark, older->acceptor_mark, MARK_SIZE) == 0;
}

void remote_session_free(struct remote_session *session)
{
	explicit_bzero(session, sizeof *session);
	pool_put(&session_pool, session);
}

void remote_forget(void)
{
	session_pool = (struct pool)SECRET_POOL_OF(struct remote_session);
	calls_forget();
	connector_forget();
	acceptor_forget();
	keyring_forget();
}
