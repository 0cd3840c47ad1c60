#include "rstream/stream/cork.h"

#include "rstream/base/clock.h"
#include "rstream/stream/step.h"
#include "rstream/wait/batch.h"

static const uint64_t LONGEST_HOLD = 200 * MILLISECOND;

void cork_hold(struct stream *stream, bool first)
{
	if (first)
		stream->cork.since = clock_now();
	if (!stream->cork.timed) {
		stream->cork.timed = true;
		stream_post_lazily(stream);
	}
}

/* Where this fails, the direction is being handed back, and the replay has the bytes. */
void cork_push(struct stream *stream)
{
	struct link *link = stream->session.link;

	if (!link || !link->staged || !link->ops->publish(link, 0))
		return;
	if (link->doorbells_due)
		stream_ring_peer(stream);
	batch_after_publish(stream->session.link, &stream->metering.cost);
}

/* The timer runs on while the program keeps corking, so that its writes need not wake the service thread. */
uint64_t cork_serve(struct stream *stream, uint64_t now)
{
	struct cork *cork = &stream->cork;

	cork->timed = now < cork->since + LONGEST_HOLD;
	if (cork->timed)
		return cork->since + LONGEST_HOLD;
	cork_push(stream);
	return NEVER;
}
