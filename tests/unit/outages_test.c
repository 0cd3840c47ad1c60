/* When RDMA is tried again toward a host, in made-up time. */
#include "rstream/base/clock.h"
#include "rstream/policy/outages.h"
#include "tests/lib/unit.h"

static const uint64_t CONNECTING = 3 * SECOND;
static struct outages outages;
static struct in6_addr host, other;
static uint64_t now;

static int reset(void **state)
{
	(void)state;
	outages = (struct outages){ 0 };
	host = tuple_map(1);
	other = tuple_map(2);
	now = SECOND;
	return 0;
}

static enum outage_verdict ask(void)
{
	return outages_ask(&outages, &host, now);
}

static void try_in_vain(void)
{
	now += CONNECTING;
	outages_note_failure(&outages, &host, now - CONNECTING, now);
}

static unsigned seconds_until_trial(void)
{
	unsigned seconds = 0;
	enum outage_verdict verdict;

	for (; (verdict = ask()) == OUTAGE_WAIT; now += SECOND)
		seconds++;
	assert_int_equal(verdict, OUTAGE_TRIAL);
	return seconds;
}

TEST_WITH(only_the_host_that_failed_waits, reset, NULL)
{
	assert_int_equal(ask(), OUTAGE_NONE);
	try_in_vain();
	assert_int_equal(ask(), OUTAGE_WAIT);
	assert_int_equal(outages_ask(&outages, &other, now), OUTAGE_NONE);
}

TEST_WITH(the_wait_doubles_up_to_a_limit, reset, NULL)
{
	static const unsigned waits[] = { 2, 4, 8, 16, 32, 64, 64, 64 };

	for (size_t i = 0; i < ARRAY_LENGTH(waits); i++) {
		try_in_vain();
		assert_int_equal(seconds_until_trial(), waits[i]);
	}
}

TEST_WITH(the_streams_of_one_trunk_count_as_one_failure, reset, NULL)
{
	uint64_t began = now;

	for (int stream = 0; stream < 500; stream++)
		outages_note_failure(&outages, &host, began, now += MICROSECOND);
	assert_int_equal(seconds_until_trial(), 2);
}

TEST_WITH(one_stream_has_the_trial_and_the_rest_follow_it, reset, NULL)
{
	try_in_vain();
	seconds_until_trial();

	uint64_t began = now;

	now += CONNECTING;
	assert_int_equal(ask(), OUTAGE_WAIT);
	outages_note_mended(&outages, &host, began);
	assert_int_equal(ask(), OUTAGE_NONE);
	assert_int_equal(ask(), OUTAGE_NONE);
}

TEST_WITH(a_trial_without_a_result_passes_to_another_stream, reset, NULL)
{
	try_in_vain();
	seconds_until_trial();
	assert_int_equal(seconds_until_trial(), 5);
}

TEST_WITH(a_link_from_before_the_failure_mends_nothing, reset, NULL)
{
	uint64_t began = now;

	try_in_vain();
	outages_note_mended(&outages, &host, began);
	assert_int_equal(ask(), OUTAGE_WAIT);
}

TEST_WITH(a_path_that_connects_and_then_stalls_is_tried_ever_less_often, reset, NULL)
{
	try_in_vain();
	for (unsigned wait = 2; wait <= 16; wait *= 2) {
		assert_int_equal(seconds_until_trial(), wait);
		outages_note_mended(&outages, &host, now);
		try_in_vain();
	}
}

TEST_WITH(old_failures_are_forgotten, reset, NULL)
{
	for (int i = 0; i < 4; i++) {
		try_in_vain();
		seconds_until_trial();
	}
	outages_note_mended(&outages, &host, now);
	now += 600 * SECOND;
	try_in_vain();
	assert_int_equal(seconds_until_trial(), 2);
}

TEST_WITH(a_full_table_forgets_the_wait_that_ends_first, reset, NULL)
{
	for (unsigned i = 0; i <= MOST_OUTAGES; i++) {
		host = tuple_map(i);
		now += MILLISECOND;
		outages_note_failure(&outages, &host, now, now);
	}
	for (unsigned i = 0; i <= MOST_OUTAGES; i++) {
		host = tuple_map(i);
		assert_int_equal(ask(), i ? OUTAGE_WAIT : OUTAGE_NONE);
	}
}

int main(void)
{
	return unit_run("outages", NULL, NULL);
}
