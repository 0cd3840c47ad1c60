#include "tests/random/threaded/board.h"

/* So many unread bytes from each writer fit into any path's buffers. */
enum { SURE_TO_FIT = 40000 };

static bool may_fill_up(const struct stream_plan *stream, unsigned from)
{
	const struct flow_plan *flow = &stream->from[from];

	return flow->pace != PACE_EAGER && (flow->share > SURE_TO_FIT || stream->small_buffers);
}

/* An act should meet traffic, but a writer that is stopped or out of room cannot finish its piece. */
static void await_pieces(struct board *board, unsigned act)
{
	const struct plan *plan = &board->plan;
	uint64_t patience = 200 * MILLISECOND;
	unsigned writers = 0;

	if (act && plan->acts[act - 1].kind == ACT_STOP)
		return;
	for (unsigned i = 0; i < 2 * plan->stream_count; i++) {
		writers += plan->streams[i / 2].from[i % 2].writers;
		if (may_fill_up(&plan->streams[i / 2], i % 2))
			patience = 2 * MILLISECOND * plan->stream_count;
	}
	word_await(&board->now.pieces, writers * (act + 1), clock_now() + patience);
}

void board_take_turn(struct board *board, unsigned act)
{
	word_await(&board->now.ready, 2, NEVER);
	word_await(&board->now.acts_done, act, NEVER);
	await_pieces(board, act);
	word_set(&board->now.phase, act + 1);
}
