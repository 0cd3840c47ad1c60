#include "rstream/stream/offer.h"

#include <errno.h>

#include "rstream/base/hidden.h"
#include "rstream/base/log.h"
#include "rstream/base/pool.h"
#include "rstream/base/shared.h"
#include "rstream/link/shm.h"
#include "rstream/stream/epoch.h"
#include "rstream/stream/local.h"
#include "rstream/stream/pump.h"
#include "rstream/stream/seek.h"

static _Atomic uint64_t ring_memory;
static struct pool shm_links = POOL_OF(struct shm_link);

/* FNV-1a, never 0. */
static uint32_t transport_code(const struct transport *transport)
{
	uint32_t code = 2166136261U;

	for (size_t i = 0; i < sizeof *transport; i++)
		code = (code ^ ((const uint8_t *)transport)[i]) * 16777619U;
	return code ?: 1;
}

static bool is_usable(const struct stream *stream, unsigned index)
{
	return !(stream->failed_transports >> index & 1) &&
	       (stream->search.local || settings.transports[index].path != PATH_SHM);
}

bool offer_can_leave_host(void)
{
	for (unsigned i = 0; i < settings.transport_count; i++)
		if (settings.transports[i].path != PATH_SHM)
			return true;
	return false;
}

void offer_list_transports(const struct stream *stream, struct message *seek)
{
	for (unsigned i = 0, listed = 0; i < settings.transport_count; i++)
		if (is_usable(stream, i))
			seek->transports[listed++] = transport_code(&settings.transports[i]);
}

static bool is_listed(const struct message *seek, unsigned index)
{
	for (unsigned i = 0; i < MAX_TRANSPORTS; i++)
		if (seek->transports[i] == transport_code(&settings.transports[index]))
			return true;
	return false;
}

static void rule_out(struct stream *stream, unsigned index, enum reason reason)
{
	stream->failed_transports |= 1U << index;
	stream->transport_reason = reason;
	log_trace(&stream->search.tuple, "not on %s: %s", path_name(settings.transports[index].path),
		  reason_words(reason));
}

uint32_t offer_window(const struct stream *stream)
{
	return least(least(local_window(), anchor_fitting_window(stream->fd)), stream->largest_window ?: LINK_WINDOW);
}

void offer_free_link(struct link *link)
{
	ring_memory -= shm_size(link->window);
	if (link_needs_progress(link))
		pump_link_closed();
	link->ops->close(link);
}

static void dispose_of_shm(struct shm_link *shm, void *memory)
{
	shared_unmap_rings(memory, shm_size(shm->link.window));
	pool_put(&shm_links, shm);
}

static struct link *map_shm(struct stream *stream, int fd, uint32_t window, enum reason *why)
{
	struct shm_link *shm = fd < 0 ? NULL : pool_get(&shm_links);
	void *memory = shm ? shared_map_rings(fd, shm_size(window)) : NULL;

	if (!memory) {
		if (shm)
			pool_put(&shm_links, shm);
		*why = fd == -1 || fd == -EMFILE ? REASON_DESCRIPTORS : REASON_MEMORY;
		return NULL;
	}
	if (!shm_open_link(shm, memory, window, !stream->connector)) {
		dispose_of_shm(shm, memory);
		*why = REASON_VERSION;
		return NULL;
	}
	shm->dispose = dispose_of_shm;
	return &shm->link;
}

/* The end that connected listens on the fabric, and fills in the offer's invitation. */
static struct link *open_fabric(struct stream *stream, unsigned index, struct message *offer, enum reason *why)
{
	struct tuple anchor = stream->search.tuple;
	struct fabric_request request = { &settings.transports[index], &anchor, offer->number, stream,
					  &stream->limits };
	struct fabric_invitation invitation = offer->invitation;

	unlock(&stream->lock);
	*why = pump_prepare(request.transport, &anchor);
	lock(&stream->lock);
	if (!*why && stream->phase != PHASE_SEEKING)
		*why = REASON_PEER_LEFT;
	if (*why)
		return NULL;

	struct link *link = stream->connector ? fabric_listen(&request, &invitation, why)
					      : fabric_connect(&request, &invitation, why);

	offer->invitation = invitation;
	if (link)
		pump_link_opened();
	return link;
}

static enum reason engage(struct stream *stream, struct channel *channel, unsigned index, struct message *offer, int fd)
{
	enum reason why = REASON_MEMORY;
	struct link *link = NULL;

	if (ring_memory + shm_size(offer->number) <= settings.memory)
		link = settings.transports[index].path == PATH_SHM ? map_shm(stream, fd, offer->number, &why)
								   : open_fabric(stream, index, offer, &why);
	if (!link)
		return why;
	ring_memory += shm_size(link->window);
	why = stream_engage(stream, channel, link, index);
	if (why)
		offer_free_link(link);
	else
		seek_end(stream);
	return why;
}

static bool is_window(uint32_t window)
{
	return window >= LINK_SMALLEST_WINDOW && window <= LINK_WINDOW && !(window & (window - 1));
}

static enum reason offer_transport(struct stream *stream, struct channel *channel, unsigned index, uint32_t wish)
{
	struct message offer = seek_message(stream, MESSAGE_OFFER);
	bool on_shm = settings.transports[index].path == PATH_SHM;
	uint32_t window = offer_window(stream);

	if (is_window(wish))
		window = least(window, wish);

	int fd = on_shm ? shared_create("fabsock-rings", shm_size(window)) : -1;

	offer.number = window;
	offer.transport = transport_code(&settings.transports[index]);
	enum reason why = engage(stream, channel, index, &offer, fd);

	offer.from = stream->attachment.handle;
	if (!why && !on_shm)
		channel_send(channel, &offer);
	else if (!why && !channel_send_with(channel, &offer, fd))
		stream_declined(stream, REASON_UPGRADING);
	hidden_close(&fd);
	return why;
}

/* After the last transport, a later search starts again from the first. */
static void give_up(struct stream *stream, enum reason why)
{
	if (why == REASON_NO_TRANSPORT && stream->transport_reason)
		why = stream->transport_reason;
	stream->failed_transports = 0;
	stream->transport_reason = REASON_NONE;
	if (stream->phase == PHASE_SEEKING)
		stream_rest(stream, why);
}

void offer_make(struct stream *stream, struct channel *channel, const struct message *seek)
{
	enum reason why = REASON_NO_TRANSPORT;

	if (!channel_is_clear(channel) || (!channel->session && !channel->mailbox))
		return;
	for (unsigned i = 0; i < settings.transport_count && why == REASON_NO_TRANSPORT; i++) {
		if (!is_usable(stream, i) || !is_listed(seek, i))
			continue;
		why = offer_transport(stream, channel, i, seek->number);
		if (epoch_blames_transport(why)) {
			rule_out(stream, i, why);
			why = REASON_NO_TRANSPORT;
		}
	}
	if (!why)
		return;

	struct message refusal = seek_message(stream, MESSAGE_REFUSE);

	give_up(stream, why);
	refusal.reason = stream->reason;
	channel_send(channel, &refusal);
}

void offer_refused(struct stream *stream, unsigned reason)
{
	give_up(stream, epoch_peers_reason(reason));
}

void offer_decline(struct channel *channel, const struct message *message, enum reason reason)
{
	channel_send(channel, &(struct message){ .type = MESSAGE_DECLINE, .reason = reason, .to = message->from });
}

void offer_take(struct stream *stream, struct channel *channel, const struct message *offer, int memory_fd)
{
	struct message copy = *offer;
	enum reason why = REASON_NO_TRANSPORT;
	unsigned index = 0;

	while (index < settings.transport_count && transport_code(&settings.transports[index]) != offer->transport)
		index++;
	if (!is_window(offer->number) || !offer->from || (!channel->session && !channel->mailbox))
		why = REASON_PEER_BROKEN;
	else if (channel->deaf)
		why = REASON_DESCRIPTORS;
	else if (index < settings.transport_count && is_usable(stream, index))
		why = engage(stream, channel, index, &copy, memory_fd);

	if (!why) {
		stream->attachment.peer_handle = offer->from;
		channel_send(channel, &(struct message){ .type = MESSAGE_ACCEPT,
							 .to = offer->from,
							 .from = stream->attachment.handle });
		return;
	}
	offer_decline(channel, offer, why);
	if (epoch_blames_transport(why))
		rule_out(stream, index, why);
	else
		give_up(stream, why);
}

void offer_forget(void)
{
	ring_memory = 0;
	shm_links = (struct pool)POOL_OF(struct shm_link);
}
