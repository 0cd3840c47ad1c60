#include "rstream/upgrade/upgrade.h"

#include "rstream/base/guard.h"
#include "rstream/stream/service_list.h"
#include "rstream/upgrade/parts.h"
#include "rstream/wait/service.h"

static bool may_seek(struct stream *stream)
{
	if (stream->phase != PHASE_COLD || stream->busy_at == NEVER)
		return false;
	store_relaxed(&stream->busy_at, stream->heat + settings.upgrade_after);
	return (!stream->retry.at || clock_now() >= stream->retry.at) && !services_postpone(stream) &&
	       stream_may_upgrade(stream);
}

/* After a slow reader the ends become busy at different times, and one that waited would keep the other idle. */
static bool is_worth_awaiting(const struct stream *stream)
{
	bool out_of_step = stream->policy.reason == REASON_SLOW_READER || stream->policy.reason == REASON_UNREAD ||
			   stream->policy.reason == REASON_NO_PEER || stream->policy.reason == REASON_PEER_OFF;

	return settings.upgrade_wait && (stream->policy.best_path == PATH_KERNEL || !out_of_step);
}

static void begin_search(struct stream *stream)
{
	bool awaited = is_worth_awaiting(stream);

	stream->phase = PHASE_SEEKING;
	store_relaxed(&stream->busy_at, NEVER);
	/* What has failed is likely to fail again, and takes seconds to. */
	if (stream->policy.reason != REASON_NO_PEER && stream->policy.reason != REASON_LINK_FAILED)
		stream_explain(stream, REASON_UPGRADING);
	if (awaited) {
		stream->retry.wait_until = clock_now() + settings.upgrade_wait * MILLISECOND;
		stream->kernel_calls |= CALLS_AWAITED;
	}
	service_list_add(stream);
}

static void seek_if_allowed(struct stream *stream, uint64_t kernel_calls)
{
	if (CHECKED_BUILD && settings.test_shortcut && pooled_upgrade_force(stream, kernel_calls))
		return;
	lock(&stream->lock);
	bool wanted = stream_is_same_socket(stream, kernel_calls) && may_seek(stream);

	unlock(&stream->lock);
	if (!wanted)
		return;

	enum reason obstacle = service_acquire();

	if (obstacle == REASON_UPGRADING && guard.handler_origin == ORIGIN_ANY_CODE_OF_PARENT)
		obstacle = REASON_NO_THREAD;
	lock(&stream->lock);
	if (stream_is_same_socket(stream, kernel_calls) && stream->phase == PHASE_COLD && !stream->policy.pin) {
		if (obstacle)
			stream_rest(stream, obstacle);
		else
			begin_search(stream);
	}
	unlock(&stream->lock);
	if (!obstacle)
		service_release();
}

void upgrade_begin(struct stream *stream, uint64_t kernel_calls)
{
	PROCESS_GUARDED(seek_if_allowed(stream, kernel_calls));
}

static void on_warmed(struct stream *stream, uint64_t kernel_calls)
{
	bool searches = false;

	if (load_relaxed(&stream->heat) >= load_relaxed(&stream->pooled.look_at))
		PROCESS_GUARDED(searches = pooled_upgrade_look(stream, kernel_calls));
	if (searches || load_relaxed(&stream->heat) >= load_relaxed(&stream->busy_at))
		upgrade_begin(stream, kernel_calls);
}

static void on_closed(struct stream *stream)
{
	pooled_upgrade_close(stream);
	services_note_remote_life(stream);
}

void upgrade_start(void)
{
	stream_upgrader = (struct stream_upgrader){ on_warmed, offer_serve, on_closed };
	peer_handlers = &dispatch_handlers;
}

void upgrade_forget(void)
{
	pooled_upgrade_forget();
	services_forget();
	service_list_forget();
}
