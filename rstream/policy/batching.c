#include "rstream/policy/batching.h"

enum { FEWEST_SLEEPERS = 3, STREAMING_FRAMES = 16, MOST_FRAMES = 128, STREAMING_FROM = 4 };
/* The timer delays too few of the writes in a longer burst to matter. */
enum { LONGEST_BURST = 1024 };

static const uint64_t PAUSE = 20 * MICROSECOND;

static bool is_streaming(const struct batch *batch)
{
	return batch->writes_in_a_row >= STREAMING_FROM + batch->prompt_writes;
}

/* A thread that writes in bursts, and never waits in our sight, would leave the end of each to the timer. */
static void count_write(struct batch *batch, uint64_t now)
{
	uint64_t pause = now - batch->wrote_at;

	if (pause >= BATCH_BACKSTOP / 3 && is_streaming(batch) && batch->writes_in_a_row < LONGEST_BURST)
		batch->prompt_writes = 2 * batch->writes_in_a_row;
	if (pause >= PAUSE)
		batch->writes_in_a_row = 0;
	batch->writes_in_a_row += batch->writes_in_a_row < 4 * LONGEST_BURST;
	batch->wrote_at = now;
}

bool batching_expects_more(struct batch *batch, const void *link, uint64_t consumed, size_t unread, uint64_t now)
{
	/* An answer: the thread has read this stream empty since its last write. That may have taken no wait. */
	if (link == batch->link && consumed != batch->consumed && !unread)
		batch->writes_in_a_row = 0;
	batch->link = link;
	batch->consumed = consumed;
	batch->events -= batch->events > 0;
	count_write(batch, now);
	return batch->events || batch->loaded || is_streaming(batch);
}

/* Half of the events or of the threads, so that the peer has work while we do the other half. */
unsigned batching_enough_frames(const struct batch *batch, unsigned yielders, int threads_due)
{
	if (batch->limit)
		return least(most(batch->limit, BATCH_FEWEST_FRAMES), MOST_FRAMES);
	if (is_streaming(batch))
		return STREAMING_FRAMES;
	/* Sleepers are not counted, but half of them have run when as many frames wait as threads do. */
	return least(yielders ? yielders / 2 + 1 : most(threads_due, FEWEST_SLEEPERS), MOST_FRAMES);
}

bool batching_is_due(unsigned frames, uint64_t backstop, uint64_t now)
{
	return frames > 1 && backstop && now + PAUSE >= backstop;
}
