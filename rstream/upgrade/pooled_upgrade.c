/*
 * The upgrade toward a known peer on this host, made by the program's own threads between two of their calls.
 *
 * The end that connected posts a link request (peer/link_requests.h) and goes on in the kernel. The end that accepted
 * finds it after a call of its own, engages on a pooled link (peer/pooled_links.h), and answers. The first end finds
 * the answer after its next call, and engages too. Until then it is, to the epoch, an end that is slow to say anything.
 */
#include "rstream/base/clock.h"
#include "rstream/base/log.h"
#include "rstream/link/transport.h"
#include "rstream/peer/local.h"
#include "rstream/stream/service_list.h"
#include "rstream/upgrade/parts.h"
#include "rstream/wait/service.h"

enum { MOST_FORCED_LOOKS = 16 };

/* Some service of this process is busy, so a new stream may have something to do at once. */
static _Atomic bool any_eager;
/* The place of the peer that last answered a link request, which is shown the next socket without having to ask. */
static _Atomic unsigned last_answerer;

enum next_step { STEP_NONE, STEP_SEARCH, STEP_ENGAGE };

static void stop_looking(struct stream *stream)
{
	store_relaxed(&stream->pooled.look_at, NEVER);
	pooled_withdraw(stream, stream->closed ? REASON_CLOSED : REASON_PEER_LEFT);
}

/* The inode of the connection's other socket if this peer may hold it, or 0. */
static uint64_t find_other_end(const struct stream *stream, const struct peer *peer)
{
	struct local_socket ours = { stream->anchor.fd, stream->anchor.inode, &stream->anchor.tuple };
	uint32_t uid;
	uint64_t inode;

	return local_ask_kernel(&ours, &uid, &inode) && local_may_speak(peer->who.uid, uid) ? inode : 0;
}

static bool fits(const struct stream *stream, uint32_t window)
{
	return window <= local_window() && window <= (stream->options.largest_window ?: LINK_WINDOW) &&
	       window <= anchor_fitting_window(stream->anchor.fd);
}

static enum reason engage(struct stream *stream, struct pooled_link *pooled)
{
	struct attachment *attachment = &stream->attachment;
	bool is_new = !stream->serviced;

	stream->deferred = is_new;

	enum reason why = stream_engage(stream, pooled->peer, &pooled->shm.link, 0);

	if (why) {
		stream->deferred = false;
		return why;
	}
	if (is_new)
		service_list_add_deferred(stream);
	if (!stream->search.discovery.listed)
		stream->search.discovery.local = true;
	attachment->header = pooled->header;
	attachment->their_flags = &pooled->shm.rx->notice[SHM_NOTICE_FLAGS];
	pooled->header->deferred[stream->anchor.connector] = is_new;
	pooled->header->handles[stream->anchor.connector] = attachment->handle;
	stream->pooled.taken = true;
	stream->pooled.forced_looks = 0;
	store_relaxed(&stream->busy_at, NEVER);
	stream_explain(stream, REASON_UPGRADING);
	log_trace(&stream->anchor.tuple, "takes spare link %u", pooled->number);
	stop_looking(stream);
	return REASON_NONE;
}

static enum reason obstacle_to_answer(struct stream *stream, const struct pooled_link *pooled)
{
	if (!stream_may_upgrade(stream))
		return REASON_PEER_LEFT;

	uint64_t inode = find_other_end(stream, pooled->peer);

	if (!inode || pooled->header->inodes[0] != inode || pooled->header->inodes[1] != stream->anchor.inode ||
	    !proof_check(pooled->peer, inode))
		return REASON_STRANGER;
	return peer_is_clear(pooled->peer) && fits(stream, pooled->window) ? REASON_NONE : REASON_PEER_LEFT;
}

static void take_answer(struct stream *stream, unsigned index)
{
	uint64_t lender;
	struct pooled_link *pooled = pooled_take_answer(stream, index, &lender);

	if (!pooled)
		return;

	struct peer *peer = pooled->peer;
	enum reason why = obstacle_to_answer(stream, pooled) ?: engage(stream, pooled);

	if (why) {
		pooled_refuse(pooled, lender, why);
		stop_looking(stream);
		return;
	}
	stream->attachment.peer_handle = lender;
	pooled_withdraw_proof(stream);
	store_relaxed(&last_answerer, index);
	stream_step_with(stream, EVENT(GREETED));
	peer_release(peer);
}

/* False when the stream should not try again. */
static bool answer(struct stream *stream, struct peer *peer)
{
	if (!peer_is_clear(peer))
		return true;
	if (!stream_may_upgrade(stream) || !fits(stream, local_window()))
		return false;

	uint64_t inode = find_other_end(stream, peer);

	if (!inode)
		return false;
	if (requests_challenge(peer, pooled_ports(stream), REQUEST_UNPROVEN))
		return true;
	/* The peer may have shown its socket to another since. */
	if (!proof_check(peer, inode)) {
		requests_challenge(peer, pooled_ports(stream), REQUEST_OPEN);
		return true;
	}

	struct pooled_link *pooled = pooled_links_lend(peer, local_window());

	if (!pooled)
		return true;
	pooled->header->inodes[0] = stream->anchor.inode;
	pooled->header->inodes[1] = inode;
	if (engage(stream, pooled)) {
		transport_close(&pooled->shm.link);
		return false;
	}
	/* Our notice is there first, so the peer can start as it engages. */
	stream_step_with(stream, EVENT(GREETED));
	if (stream_is_engaged(stream) && !(proof_show(&stream->search.discovery.shown, peer, stream->anchor.fd, true) &&
					   pooled_links_answer(pooled, pooled_ports(stream))))
		stream_hand_back(stream, REASON_PEER_LEFT, URGENCY_GENTLE);
	return true;
}

static void prove_request(struct stream *stream, unsigned index)
{
	requests_prove(index, pooled_ports(stream), &stream->search.discovery.shown, stream->anchor.fd);
}

static void engage_with_peer(struct stream *stream)
{
	if (stream->anchor.connector) {
		uint64_t settled = requests_settled(stream->pooled.requested, pooled_ports(stream));

		for (; settled && stream->pooled.requested; settled &= settled - 1) {
			if (requests_is_challenged(__builtin_ctzll(settled), pooled_ports(stream)))
				prove_request(stream, __builtin_ctzll(settled));
			else
				take_answer(stream, __builtin_ctzll(settled));
		}
		return;
	}

	int index = requests_find(pooled_ports(stream));
	struct peer *peer = index < 0 ? NULL : requests_hold_peer(index);

	if (!peer)
		return;
	if (!answer(stream, peer))
		stop_looking(stream);
	peer_release(peer);
}

static void consult_history(struct stream *stream, uint64_t heat)
{
	struct pooled_upgrade *pooled = &stream->pooled;
	uint64_t now = clock_now();
	struct history *history = services_lock(stream);

	if (heat >= most(2 * pooled->counted, FIRST_COUNT)) {
		history_add_calls(history, heat - pooled->counted, now);
		pooled->counted = heat;
	}
	pooled->when = history_thresholds(history, pooled_ports(stream), now);
	services_unlock();
	if (pooled->when.ask != THRESHOLD_NEVER && !load_relaxed(&any_eager))
		any_eager = true;
}

static bool identify(struct stream *stream)
{
	struct tuple *tuple = &stream->anchor.tuple;

	if (!stream->pooled.identified)
		stream->pooled.identified =
			anchor_identify(stream->anchor.fd, tuple) && tuple_is_local(tuple) && !settings_exclude(tuple);
	return stream->pooled.identified;
}

static bool is_backing_off(const struct stream *stream)
{
	return stream->retry.at && clock_now() < stream->retry.at;
}

/* A proof costs system calls, so only the likeliest peer gets one unasked. */
static void request_link(struct stream *stream)
{
	uint64_t posted = requests_post(request_peers & ~stream->pooled.requested, pooled_ports(stream));
	unsigned likeliest = load_relaxed(&last_answerer);

	stream->pooled.requested |= posted;
	if (posted)
		prove_request(stream, posted >> likeliest & 1 ? likeliest : (unsigned)__builtin_ctzll(posted));
}

static bool has_partner(struct stream *stream, uint64_t heat)
{
	struct pooled_upgrade *pooled = &stream->pooled;

	if (!stream->anchor.connector)
		return (heat >= pooled->when.answer || pooled->forced_looks) &&
		       requests_find(pooled_ports(stream)) >= 0;
	if (heat >= pooled->when.ask || pooled->taken || pooled->forced_looks)
		request_link(stream);
	return requests_settled(pooled->requested, pooled_ports(stream));
}

static enum next_step decide(struct stream *stream)
{
	struct pooled_upgrade *pooled = &stream->pooled;
	uint64_t heat = load_relaxed(&stream->heat);

	if (stream_is_engaged(stream) || stream->policy.pin || heat > pooled->last_look) {
		stop_looking(stream);
		return STEP_NONE;
	}
	if (!identify(stream)) {
		stop_looking(stream);
		pooled->searched = services_hasten(stream);
		return pooled->searched ? STEP_SEARCH : STEP_NONE;
	}
	consult_history(stream, heat);
	if (is_backing_off(stream))
		return STEP_NONE;
	if (has_partner(stream, heat))
		return STEP_ENGAGE;
	if (heat < pooled->when.search || pooled->searched || stream->phase != PHASE_COLD)
		return STEP_NONE;
	pooled->searched = true;
	history_add_search(services_lock(stream));
	services_unlock();
	return STEP_SEARCH;
}

static void acquire_and_engage(struct stream *stream, uint64_t kernel_calls)
{
	bool acquired = !service_acquire();

	lock(&stream->lock);
	if (stream_is_same_socket(stream, kernel_calls) && !stream_is_engaged(stream)) {
		if (acquired && !stream->policy.pin)
			engage_with_peer(stream);
		else
			stop_looking(stream);
	}
	stream_unlock(stream);
	if (acquired)
		service_release();
}

/* With no lock. A stream of few calls costs nothing while no service is busy and no peer asks. */
static bool has_nothing_to_do(const struct stream *stream)
{
	return load_relaxed(&stream->heat) < FIRST_COUNT && !load_relaxed(&any_eager) &&
	       (stream->anchor.connector || !requests_are_waiting());
}

bool pooled_upgrade_look(struct stream *stream, uint64_t kernel_calls)
{
	if (has_nothing_to_do(stream))
		return false;
	lock(&stream->lock);
	enum next_step step = stream_is_same_socket(stream, kernel_calls) ? decide(stream) : STEP_NONE;

	unlock(&stream->lock);
	if (step == STEP_ENGAGE)
		acquire_and_engage(stream, kernel_calls);
	return step == STEP_SEARCH && !stream->pooled.forced_looks;
}

bool pooled_upgrade_force(struct stream *stream, uint64_t kernel_calls)
{
	struct pooled_upgrade *pooled = &stream->pooled;

	lock(&stream->lock);
	bool forced = stream_is_same_socket(stream, kernel_calls) && stream->phase == PHASE_COLD && request_peers &&
		      !stream->policy.pin && identify(stream) && pooled->forced_looks < MOST_FORCED_LOOKS;

	pooled->forced_looks = forced ? pooled->forced_looks + 1 : 0;
	if (forced) {
		any_eager = true;
		pooled->look_at = 0;
		pooled->last_look = stream->heat + LOOKING_CALLS;
		stream_explain(stream, REASON_UPGRADING);
	}
	unlock(&stream->lock);
	if (forced)
		pooled_upgrade_look(stream, kernel_calls);
	return forced;
}

void pooled_upgrade_close(struct stream *stream)
{
	struct pooled_upgrade *pooled = &stream->pooled;

	pooled_withdraw_proof(stream);
	if (!pooled->identified)
		return;
	stop_looking(stream);

	uint64_t on_link = stream->link_calls, calls = stream->heat + on_link;
	struct history *history = services_lock(stream);

	if (calls >= FIRST_COUNT)
		history_add_calls(history, calls - pooled->counted, clock_now());
	history_add_life(history, calls, on_link, pooled->taken);
	services_unlock();
}

void pooled_upgrade_forget(void)
{
	any_eager = false;
}
