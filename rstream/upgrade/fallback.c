#include "rstream/upgrade/fallback.h"

#include "rstream/base/clock.h"
#include "rstream/base/log.h"
#include "rstream/link/fabric/devices.h"
#include "rstream/policy/outages.h"
#include "rstream/stream/step.h"
#include "rstream/wait/progress.h"

/* A fork child keeps what its parent has learnt. */
static struct outages outages;

static bool is_hardware(unsigned index)
{
	return settings.transports[index].path == PATH_HARDWARE;
}

static bool has_turn(struct stream *stream, uint64_t now)
{
	struct fallback *fallback = &stream->fallback;
	enum outage_verdict verdict =
		fallback->on_trial ? OUTAGE_TRIAL : outages_ask(&outages, &stream->anchor.tuple.peer, now);

	fallback->on_trial = verdict == OUTAGE_TRIAL;
	fallback->waits = verdict == OUTAGE_WAIT;
	return !fallback->waits;
}

bool fallback_must_wait(struct stream *stream, unsigned index)
{
	if (!is_hardware(index))
		return false;
	stream->fallback.began = 0;
	return !has_turn(stream, clock_now());
}

void fallback_note_attempt(struct stream *stream, unsigned index)
{
	if (!is_hardware(index))
		return;
	stream->fallback.devices = devices_fingerprint();
	stream->fallback.began = stream->anchor.connector ? clock_now() : 0;
}

/* An end without a device or locked memory says so at once, so nobody need be spared the asking. */
void fallback_note_failure(struct stream *stream)
{
	struct fallback *fallback = &stream->fallback;
	const struct in6_addr *host = &stream->anchor.tuple.peer;

	if (!fallback->began || !(stream->retry.failed_transports & settings_transports_on(PATH_HARDWARE)))
		return;
	fallback->waits = stream->retry.transport_reason == REASON_LINK_FAILED;
	if (fallback->waits)
		outages_note_failure(&outages, host, fallback->began, clock_now());
	else if (fallback->on_trial)
		outages_note_mended(&outages, host, fallback->began);
	fallback->began = 0;
	fallback->on_trial = false;
}

static bool is_on_link(const struct stream *stream)
{
	return stream_is_engaged(stream) && !stream->session.epoch.urgency && stream->session.link->state == LINK_UP;
}

/* Preparing also lets go of a device that is being removed. */
static bool has_new_device(struct stream *stream)
{
	static const struct transport hardware = { PATH_HARDWARE, "" };
	struct tuple anchor = stream->anchor.tuple;
	uint64_t devices = stream->fallback.devices ? devices_fingerprint() : 0;

	if (devices == stream->fallback.devices)
		return false;
	stream->fallback.devices = devices;
	unlock(&stream->lock);
	enum reason why = progress_prepare(&hardware, &anchor);

	lock(&stream->lock);
	return !why && is_on_link(stream);
}

void fallback_serve(struct stream *stream, uint64_t now)
{
	struct fallback *fallback = &stream->fallback;

	if (!is_on_link(stream))
		return;
	if (is_hardware(stream->attachment.transport)) {
		if (fallback->on_trial)
			outages_note_mended(&outages, &stream->anchor.tuple.peer, fallback->began);
		fallback->on_trial = false;
	} else if ((has_new_device(stream) || fallback->waits) && is_on_link(stream) && has_turn(stream, now)) {
		log_trace(&stream->anchor.tuple, "tries hardware again");
		stream_hand_back(stream, REASON_UPGRADING, URGENCY_GENTLE);
	}
}
