/* From a busy stream to its link: the search, and the agreement on a transport. Service thread only. */
#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/log.h"
#include "rstream/link/ciphers.h"
#include "rstream/link/fabric/traffic_class.h"
#include "rstream/link/transport.h"
#include "rstream/peer/local.h"
#include "rstream/stream/governing.h"
#include "rstream/upgrade/fallback.h"
#include "rstream/upgrade/parts.h"
#include "rstream/upgrade/sizing.h"
#include "rstream/wait/progress.h"

enum { MOST_DOUBLINGS = 11, SPARSE_DOUBLINGS = 6 };

static const uint64_t FIRST_RETRY = 2 * MILLISECOND, UNANSWERED_AFTER = 250 * MILLISECOND;
static const uint64_t QUIET_AFTER = 2 * SECOND, REQUIRED_WITHIN = 3 * SECOND;

static bool is_usable(const struct stream *stream, const struct peer *peer, unsigned index)
{
	if ((peer->kind == PEER_MET || discovery_is_redirected(&stream->search.discovery)) &&
	    settings.transports[index].path != PATH_SHM)
		return false;
	return !(stream->retry.failed_transports >> index & 1) &&
	       (!peer_is_remote(peer) || transport_can_leave_host(&settings.transports[index]));
}

static uint32_t largest_window(const struct stream *stream)
{
	return least(least(local_window(), anchor_fitting_window(stream->anchor.fd)),
		     stream->options.largest_window ?: LINK_WINDOW);
}

static struct message message_about(const struct stream *stream, const struct peer *peer, enum message_type type)
{
	struct message message = { .type = type, .bytes = { 0 } };

	discovery_describe(&stream->search.discovery, peer, stream->anchor.inode, &message);
	return message;
}

/* A seek that `answers` one of the peer's says that it shows our socket, even if that failed, so that none follows. */
static void ask(struct stream *stream, struct peer *peer, bool answers)
{
	struct discovery *discovery = &stream->search.discovery;
	struct message seek = message_about(stream, peer, MESSAGE_SEEK);
	bool knocks = !peer->admitted;

	if (knocks && (peer->knocked || !proof_create(peer)))
		return;
	if (discovery_takes_proof(peer)) {
		bool shown = proof_show(&discovery->shown, peer, stream->anchor.fd, answers || knocks);

		seek.flags |=
			(shown || answers ? SEEK_SHOWS : 0) | (discovery_was_with(discovery, peer) ? SEEK_BELIEVES : 0);
	}
	seek.from = stream->anchor.connector;
	seek.number = largest_window(stream);
	sizing_announce(stream, &seek);
	seek.seal_kinds = ciphers_allowed();
	seek.flags |= stream_is_asked_for(stream) ? SEEK_INSISTS : 0;
	for (unsigned i = 0, listed = 0; i < settings.transport_count; i++)
		if (is_usable(stream, peer, i))
			seek.transports[listed++] = transport_code(&settings.transports[i]);
	if (knocks) {
		seek.type = MESSAGE_KNOCK;
		seek.to = peer->proof.token;
		peer->knocked = peer_send_with(peer, &seek, peer->proof.set);
	} else if (peer_is_clear(peer)) {
		peer_send_soon(peer, &seek);
	}
}

static struct stream *stream_of(struct discovery *search)
{
	return container_of(search, struct stream, search.discovery);
}

static void on_found(struct discovery *search, struct peer *peer)
{
	struct stream *stream = stream_of(search);

	lock(&stream->lock);
	if (stream->phase == PHASE_SEEKING)
		ask(stream, peer, false);
	unlock(&stream->lock);
}

static const struct syn_marks *marks_of(struct discovery *search)
{
	return syn_capture_marks(stream_of(search));
}

static void capture_write(struct discovery *search)
{
	syn_capture_request(stream_of(search));
}

/* A client learns its SYN from a write. A server saves it only if it has a key by then, as we may not have had either.
 */
static bool peer_can_know_syn(const struct stream *stream)
{
	uint64_t received;

	if (stream->anchor.connector)
		return stream->capture.saver != SAVER_UNKNOWN;
	return !anchor_count_received(stream->anchor.fd, &received) || received;
}

static enum reason begin_search(struct stream *stream, uint64_t now)
{
	if (!anchor_identify(stream->anchor.fd, &stream->anchor.tuple))
		return REASON_CLOSED;
	stream->policy.pin = settings_exclude(&stream->anchor.tuple);
	if (stream->policy.pin)
		return stream->policy.pin;
	discovery_begin(&stream->search.discovery, &stream->anchor.tuple, stream->anchor.connector, on_found);
	stream->search.discovery.marks = marks_of;
	stream->search.discovery.capture_write = capture_write;
	stream->search.discovery.captured = &stream->capture.sent_as;
	stream->search.discovery.peer_can_know_syn =
		!tuple_is_loopback(&stream->anchor.tuple) && peer_can_know_syn(stream);
	stream->search.began = stream->search.active_at = now;
	stream->search.heat = 0;
	governing_watch(stream, now);
	return REASON_NONE;
}

static bool has_searched_enough(struct search *search, uint64_t heat, uint64_t now)
{
	if (search->heat != heat) {
		search->heat = heat;
		search->active_at = now;
	}
	return settings.require ? now - search->began > REQUIRED_WITHIN : now - search->active_at > QUIET_AFTER;
}

/* Returns why the search should end, if it should. */
static enum reason search_once(struct stream *stream, uint64_t now)
{
	struct search *search = &stream->search;
	struct peer *peers[DISCOVERY_ASKS + 1];
	int state = anchor_state(stream->anchor.fd);

	if (state == TCP_SYN_SENT || state == TCP_SYN_RECV)
		return REASON_NONE;
	if (state != TCP_ESTABLISHED)
		return REASON_CLOSED;

	enum reason end = search->discovery.listed ? REASON_NONE : begin_search(stream, now);

	if (end)
		return end;
	if (has_searched_enough(search, stream->heat, now))
		return search->discovery.blame;
	end = discovery_attempt(
		&search->discovery,
		&(struct local_socket){ stream->anchor.fd, stream->anchor.inode, &stream->anchor.tuple },
		transport_any_can_leave_host(), now, peers);
	for (struct peer **peer = peers; *peer; peer++)
		ask(stream, *peer, false);
	if (now - search->began >= UNANSWERED_AFTER)
		stream_explain(stream, search->discovery.blame);
	return end;
}

static void end_search(struct stream *stream)
{
	stream->search.due = stream->search.retries = 0;
	discovery_end(&stream->search.discovery);
	pooled_withdraw_proof(stream);
}

static uint64_t search_when_due(struct stream *stream, uint64_t now)
{
	struct search *search = &stream->search;

	if (now < search->due)
		return search->due;

	enum reason end = search_once(stream, now);

	if (end) {
		stream_rest(stream, end);
		return NEVER;
	}

	/* A stream that has been too sparse is likely to be so again, and then two looks tell as much as many. */
	unsigned fewest = search->discovery.acquaintance.refusal == REASON_SPARSE ? SPARSE_DOUBLINGS : 0;

	search->due = now + (FIRST_RETRY << least(most(search->retries++, fewest), MOST_DOUBLINGS));
	return search->due;
}

uint64_t offer_serve(struct stream *stream, uint64_t now)
{
	fallback_serve(stream, now);

	uint64_t due = stream->phase == PHASE_SEEKING ? search_when_due(stream, now) : NEVER;

	if (stream->phase != PHASE_SEEKING)
		end_search(stream);
	return due;
}

static void rule_out(struct stream *stream, unsigned index, enum reason reason)
{
	stream->retry.failed_transports |= 1U << index;
	stream->retry.transport_reason = reason;
	fallback_note_failure(stream);
	log_trace(&stream->anchor.tuple, "not on %s: %s", path_name(settings.transports[index].path),
		  reason_words(reason));
}

/* After the last transport, a later search starts again from the first. */
static void give_up(struct stream *stream, enum reason why)
{
	if (why == REASON_NO_TRANSPORT && stream->retry.transport_reason)
		why = stream->retry.transport_reason;
	stream->retry.failed_transports = 0;
	stream->retry.transport_reason = REASON_NONE;
	if (stream->phase == PHASE_SEEKING)
		stream_rest(stream, why);
}

/* Fills in the request for a link, once its transport is ready. */
static enum reason prepare(struct stream *stream, unsigned index, uint32_t window, struct link_spec *request)
{
	*request = (struct link_spec){ &settings.transports[index], &stream->search.discovery.tuple, window,
				       &stream->link_owner,	    &stream->options.limits,	     NULL };
	if (!transport_is_driven(request->transport))
		return REASON_NONE;
	fallback_note_attempt(stream, index);
	if (stream->anchor.connector && !transport_is_bundled(request->transport))
		traffic_class_set(request->anchor, anchor_traffic_class(stream->anchor.fd, request->anchor));
	unlock(&stream->lock);
	enum reason why = progress_prepare(request->transport, request->anchor);

	lock(&stream->lock);
	return why || stream->phase == PHASE_SEEKING ? why : REASON_PEER_LEFT;
}

/* The last step before a link is made. */
static enum reason prepare_trunk(struct stream *stream, struct peer *peer, struct link_spec *request)
{
	request->trunks = &peer->trunks;
	if (!transport_is_driven(request->transport) || transport_is_bundled(request->transport) ||
	    trunk_exists(request->trunks, request->transport))
		return REASON_NONE;

	bool listens = !stream->anchor.connector;

	unlock(&stream->lock);
	progress_prepare_trunk(request->transport, request->anchor, listens);
	lock(&stream->lock);
	return stream->phase == PHASE_SEEKING ? REASON_NONE : REASON_PEER_LEFT;
}

static enum reason engage(struct stream *stream, struct peer *peer, struct link *link, unsigned index)
{
	pooled_withdraw(stream, REASON_UPGRADING);

	enum reason why = stream_engage(stream, peer, link, index);

	if (link_needs_progress(link))
		progress_link_opened();
	if (why)
		transport_close(link);
	else
		end_search(stream);
	return why;
}

/* Fills in the request and the offer's size of a trunk. REASON_UPGRADING while the governor watches on. */
static enum reason plan_link(struct stream *stream, struct peer *peer, unsigned index, const struct message *seek,
			     struct link_spec *request, struct message *offer)
{
	uint32_t wanted = link_is_window(seek->number) ? seek->number : LINK_WINDOW;
	enum reason why = governing_admit(stream, peer, &settings.transports[index], seek)
				  ?: discovery_check_route(&stream->search.discovery, peer, stream->anchor.fd)
				  ?: prepare(stream, index, least(largest_window(stream), wanted), request);

	if (why || !transport_is_driven(request->transport))
		return why;

	struct sizes sizes = sizing_choose(stream, request, seek);

	request->window = sizes.window;
	offer->trunk_shift = __builtin_ctz(sizes.ring);
	if (governing_judges_nic(stream, request->transport, seek))
		why = governing_admit_to_nic(stream, peer, sizes.window);
	return why;
}

static enum reason offer_link(struct stream *stream, struct peer *peer, unsigned index, struct link_spec *request,
			      struct message offer)
{
	enum reason why = prepare_trunk(stream, peer, request);
	int fd = -1;

	offer.flags |= stream->metering.charged ? OFFER_GOVERNED : 0;

	struct link *link = why ? NULL : transport_offer(request, &offer, &fd, &why);

	if (link)
		why = engage(stream, peer, link, index);
	offer.from = stream->attachment.handle;
	if (!why && fd < 0)
		peer_send_soon(peer, &offer);
	else if (!why && !peer_send_with(peer, &offer, fd))
		stream_declined(stream, REASON_UPGRADING);
	hidden_close(&fd);
	return why;
}

static bool is_listed(const struct message *seek, unsigned index)
{
	for (unsigned i = 0; i < MAX_TRANSPORTS; i++)
		if (seek->transports[i] == transport_code(&settings.transports[index]))
			return true;
	return false;
}

static bool lacks_mailbox(const struct peer *peer)
{
	return !peer_is_remote(peer) && !peer->mailbox;
}

static void refuse(struct stream *stream, struct peer *peer, enum reason why)
{
	struct message refusal = message_about(stream, peer, MESSAGE_REFUSE);

	give_up(stream, why);
	discovery_note_refusal(&stream->search.discovery, peer, stream->policy.reason);
	refusal.reason = stream->policy.reason;
	peer_send(peer, &refusal);
}

static void make_offer(struct stream *stream, struct peer *peer, const struct message *seek)
{
	enum reason why = REASON_NO_TRANSPORT;

	if (!peer_is_clear(peer) || lacks_mailbox(peer))
		return;
	fallback_note_failure(stream);
	for (unsigned i = 0; i < settings.transport_count && why == REASON_NO_TRANSPORT; i++) {
		if (is_usable(stream, peer, i) && is_listed(seek, i) && fallback_must_wait(stream, i))
			rule_out(stream, i, REASON_LINK_FAILED);
		if (!is_usable(stream, peer, i) || !is_listed(seek, i))
			continue;

		struct message offer = message_about(stream, peer, MESSAGE_OFFER);
		struct link_spec request;

		why = plan_link(stream, peer, i, seek, &request, &offer);
		if (why == REASON_UPGRADING)
			return;
		if (!why)
			why = offer_link(stream, peer, i, &request, offer);
		if (epoch_blames_transport(why)) {
			rule_out(stream, i, why);
			why = REASON_NO_TRANSPORT;
		}
	}
	if (why)
		refuse(stream, peer, why);
}

void offer_decline(struct peer *peer, const struct message *message, enum reason reason)
{
	peer_send(peer,
		  &(struct message){ .type = MESSAGE_DECLINE, .reason = reason, .to = message->from, .bytes = { 0 } });
}

static enum reason accept_link(struct stream *stream, struct peer *peer, const struct message *offer, int fd,
			       unsigned index)
{
	struct link_spec request;

	if (!(link_is_window(offer->number) || sizing_takes_window(stream, offer)) || !offer->from ||
	    lacks_mailbox(peer))
		return REASON_PEER_BROKEN;
	/* A stream that engaged now would lose its peer at once, which on a fabric resets it. */
	if (peer_is_ending(peer))
		return REASON_UPGRADING;
	if (peer->deaf)
		return REASON_DESCRIPTORS;
	if (index == settings.transport_count || !is_usable(stream, peer, index))
		return REASON_NO_TRANSPORT;

	enum reason why = discovery_check_route(&stream->search.discovery, peer, stream->anchor.fd)
				  ?: prepare(stream, index, offer->number, &request)
				  ?: prepare_trunk(stream, peer, &request);

	governing_follow(stream, offer);

	struct link *link = why ? NULL : transport_accept(&request, offer, fd, &why);

	return link ? engage(stream, peer, link, index) : why;
}

static void take_offer(struct stream *stream, struct peer *peer, const struct message *offer, int fd)
{
	unsigned index = 0;

	while (index < settings.transport_count && transport_code(&settings.transports[index]) != offer->transport)
		index++;

	enum reason why = accept_link(stream, peer, offer, fd, index);

	if (!why) {
		stream->attachment.peer_handle = offer->from;
		peer_send_soon(peer, &(struct message){ .type = MESSAGE_ACCEPT,
							.to = offer->from,
							.from = stream->attachment.handle,
							.bytes = { 0 } });
		return;
	}
	offer_decline(peer, offer, why);
	if (epoch_blames_transport(why))
		rule_out(stream, index, why);
	else
		give_up(stream, why);
}

static void answer_seek(struct stream *stream, struct peer *peer, const struct message *seek)
{
	enum deferral deferral = discovery_defer(&stream->search.discovery, peer, seek);
	/* An offer, or a refusal, ends our search and with it our proof. So the peer must have seen that. */
	bool is_believed = !discovery_takes_proof(peer) || seek->flags & SEEK_BELIEVES;

	peer->trunks.keying.peer_kinds = seek->seal_kinds;
	if (!stream->anchor.connector || deferral == DEFER_AND_ASK || !is_believed)
		ask(stream, peer, true);
	else if (deferral == DEFER_NOT && syn_capture_settle(stream))
		make_offer(stream, peer, seek);
}

static struct stream *lock_seeking_stream(struct peer *peer, const struct message *message)
{
	for (struct discovery *search = NULL; (search = discovery_find(peer, message, search));) {
		struct stream *stream = stream_of(search);

		lock(&stream->lock);
		if (stream->phase == PHASE_SEEKING)
			return stream;
		unlock(&stream->lock);
	}
	return NULL;
}

/* A client that cannot prove itself yet may do so after its next write, and then asks again. */
static void doubt(struct stream *stream, struct peer *peer, const struct message *message, enum reason why)
{
	if (message->type == MESSAGE_OFFER) {
		offer_decline(peer, message, why);
		give_up(stream, why);
		discovery_note_refusal(&stream->search.discovery, peer, why);
	} else if (why == REASON_PROXY) {
		refuse(stream, peer, why);
	} else if (!stream->anchor.connector) {
		ask(stream, peer, true);
	}
}

static void hear_holder(struct stream *stream, struct peer *peer, const struct message *message, int fd)
{
	if (message->type == MESSAGE_REFUSE) {
		give_up(stream, epoch_peers_reason(message->reason));
		discovery_note_refusal(&stream->search.discovery, peer, stream->policy.reason);
		return;
	}

	enum reason why = discovery_vet(&stream->search.discovery, peer, message);

	if (why)
		doubt(stream, peer, message, why);
	else if (message->type == MESSAGE_OFFER)
		take_offer(stream, peer, message, fd);
	else
		answer_seek(stream, peer, message);
}

void offer_hear(struct peer *peer, const struct message *message, int fd)
{
	struct stream *stream = lock_seeking_stream(peer, message);

	if (stream && discovery_believes(&stream->search.discovery, peer, message))
		hear_holder(stream, peer, message, fd);
	else if (message->type == MESSAGE_OFFER)
		offer_decline(peer, message, REASON_UPGRADING);
	else if (stream && message->type == MESSAGE_SEEK && !(message->flags & SEEK_SHOWS))
		ask(stream, peer, true);
	if (stream)
		stream_unlock(stream);
}

bool offer_admit(struct peer *peer, const struct message *message, int *fd)
{
	struct message seek = *message;

	if (message->type != (peer->side == 1 ? MESSAGE_KNOCK : MESSAGE_SEEK) || peer_is_ending(peer))
		return false;
	seek.type = MESSAGE_SEEK;

	struct stream *stream = lock_seeking_stream(peer, &seek);

	if (!stream)
		return false;

	bool admitted = discovery_admit(&stream->search.discovery, peer, &seek, fd);

	if (admitted) {
		services_note_new_peer(stream);
		answer_seek(stream, peer, &seek);
	}
	stream_unlock(stream);
	return admitted;
}
