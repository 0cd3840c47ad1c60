/* How long pieces are copied into a shared ring. */
#include "rstream/link/shm/copy_nontemporal.h"
#include "tests/lib/unit.h"

enum { PIECE = 32 << 10, PIECES = 2048, ROOM = 512, UNTOUCHED = 0xff };

/* Returns how many of the pieces were streamed, with these nanoseconds for a piece. Each fifth is interrupted. */
static unsigned streamed_at(struct copier *copier, uint64_t cached, uint64_t streaming)
{
	unsigned streamed = 0;

	for (int i = 0; i < PIECES; i++) {
		struct fill_plan plan = copier_plan(copier);
		uint64_t time = plan.way == FILL_CACHED ? cached : streaming;

		streamed += plan.way == FILL_STREAMING;
		if (plan.timed)
			copier_note(copier, plan.way, PIECE, i % 5 ? time : 5000000);
	}
	return streamed;
}

TEST(cores_that_share_a_cache_never_stream)
{
	assert_int_equal(streamed_at(&(struct copier){ 0 }, 1000, 100), 0);
}

TEST(a_slow_source_is_no_reason_to_stream)
{
	assert_in_range(streamed_at(&(struct copier){ 0 }, 20000, 15000), 1, PIECES / 100);
}

TEST(the_way_follows_the_cores)
{
	struct copier copier = { 0 };

	assert_in_range(streamed_at(&copier, 20000, 1500), PIECES * 95 / 100, PIECES);
	assert_in_range(streamed_at(&copier, 1000, 1500), 1, PIECES / 20);
	assert_int_equal(streamed_at(&copier, 1000, 1500), 0);
}

static void expect_exact_copy(enum fill_way way, size_t offset, size_t length)
{
	uint8_t source[ROOM], expected[ROOM];
	_Alignas(64) uint8_t ring[ROOM];

	for (size_t i = 0; i < ROOM; i++)
		source[i] = i % 251;
	memset(expected, UNTOUCHED, ROOM);
	memset(ring, UNTOUCHED, ROOM);
	memcpy(expected + offset, source + length % 16, length);
	copier_copy_by(way, ring + offset, source + length % 16, length);
	assert_memory_equal(ring, expected, ROOM);
}

TEST(both_ways_copy_exactly_at_any_alignment)
{
	for (size_t offset = 0; offset <= 64; offset++)
		for (size_t length = 0; length < 300; length++) {
			expect_exact_copy(FILL_CACHED, offset, length);
			expect_exact_copy(FILL_STREAMING, offset, length);
		}
}

int main(void)
{
	return unit_run("copier", NULL, NULL);
}
