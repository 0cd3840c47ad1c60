#include "tests/differential/threads/board.h"

/* A writer may be unable to finish its piece before a later phase, so the wait for it is short. */
static const uint64_t PIECE_PATIENCE = 2 * MILLISECOND;

void board_take_turn(struct board *board, unsigned act)
{
	const struct plan *plan = &board->plan;
	unsigned writers = 0;

	for (unsigned i = 0; i < plan->stream_count; i++)
		writers += plan->streams[i].from[0].writers + plan->streams[i].from[1].writers;
	word_await(&board->now.ready, 2, NEVER);
	word_await(&board->now.acts_done, act, NEVER);
	word_await(&board->now.pieces, writers * (act + 1), clock_now() + PIECE_PATIENCE * plan->stream_count);
	word_set(&board->now.phase, act + 1);
}
