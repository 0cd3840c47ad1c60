/* The survey's verdicts, for traffic like that of docs/benchmarks.md. */
#include "tests/lib/unit.h"

#include "rstream/base/settings.h"
#include "tools/survey/verdict.h"

enum { ETHERNET_SEGMENT = 1448, LOOPBACK_SEGMENT = 65483 };

/* Redis with 50 clients in one process. */
static struct observation busy(enum peer_place place)
{
	return (struct observation){ .place = place,
				     .calls = 200000,
				     .bytes = 200000 * 40,
				     .life = LASTING_LIFE,
				     .open = 50,
				     .pairs = 1,
				     .cores = 2,
				     .round_trip = 20 * MICROSECOND,
				     .cpu = 1,
				     .kernel_cpu = 0.8 };
}

static enum finding with_life(enum peer_place place, uint32_t life, unsigned open)
{
	struct observation seen = busy(place);

	seen.life = life;
	seen.open = open;
	return survey_judge(&seen).finding;
}

static void assert_governed(struct observation seen, enum reason reason)
{
	struct judgement judgement = survey_judge(&seen);

	assert_int_equal(judgement.finding, FINDING_GOVERNED);
	assert_int_equal(judgement.reason, reason);
	assert_int_equal(judgement.path, PATH_KERNEL);
	/* Shared memory has no governor. */
	seen.place = PLACE_CONTAINER;
	assert_int_equal(survey_judge(&seen).path, PATH_SHM);
}

TEST(busy_lasting_connections_gain_on_the_path_of_their_place)
{
	static const enum path paths[] = { PATH_SHM, PATH_SHM, PATH_SOCKETS };

	for (enum peer_place place = PLACE_NAMESPACE; place <= PLACE_HOST; place++) {
		struct observation seen = busy(place);
		struct judgement judgement = survey_judge(&seen);

		assert_int_equal(judgement.finding, FINDING_GAIN);
		assert_int_equal(judgement.path, paths[place]);
		assert_true(1 <= judgement.least_gain && judgement.least_gain < judgement.most_gain);
	}
}

TEST(the_gain_is_bounded_by_the_time_in_the_kernel_and_by_the_calls)
{
	struct observation seen = busy(PLACE_NAMESPACE);

	assert_float_equal(survey_judge(&seen).most_gain, 5, 0.01);
	seen.kernel_cpu = 1;
	assert_float_equal(survey_judge(&seen).most_gain, 10, 0.01);
	seen.kernel_cpu = 0.02;
	assert_int_equal(survey_judge(&seen).finding, FINDING_COMPUTES);
	assert_int_equal(survey_judge(&seen).path, PATH_SHM);
	seen.kernel_cpu = 0.9;
	seen.calls = seen.bytes = 500;
	assert_int_equal(survey_judge(&seen).finding, FINDING_COMPUTES);
}

TEST(brief_connections_may_gain_nothing)
{
	struct observation seen = busy(PLACE_NAMESPACE);

	assert_float_equal(survey_judge(&seen).least_gain, 1.25, 0.01);
	seen.life = 60;
	assert_float_equal(survey_judge(&seen).least_gain, 1, 0.01);
}

TEST(without_cpu_times_there_is_no_range)
{
	struct observation seen = busy(PLACE_NAMESPACE);

	seen.cpu = seen.kernel_cpu = 0;
	assert_int_equal(survey_judge(&seen).finding, FINDING_GAIN);
	assert_true(survey_judge(&seen).most_gain == 0);
}

TEST(an_obstacle_outweighs_the_library_but_not_silence)
{
	struct observation seen = busy(PLACE_NAMESPACE);

	seen.preloaded = true;
	assert_int_equal(survey_judge(&seen).finding, FINDING_PRELOADED);
	seen.obstacle = OBSTACLE_GO;
	assert_int_equal(survey_judge(&seen).finding, FINDING_OBSTACLE);
	seen.calls = seen.bytes = 0;
	assert_int_equal(survey_judge(&seen).finding, FINDING_PRELOADED);
	seen.preloaded = false;
	assert_int_equal(survey_judge(&seen).finding, FINDING_QUIET);
	assert_int_equal(survey_judge(&(struct observation){ 0 }).finding, FINDING_QUIET);
}

TEST(a_few_large_calls_are_busy)
{
	struct observation seen = busy(PLACE_NAMESPACE);

	seen.calls = 1;
	seen.bytes = 1e9;
	assert_int_equal(survey_judge(&seen).finding, FINDING_GAIN);
}

TEST(in_one_namespace_a_dozen_requests_are_enough)
{
	assert_int_equal(with_life(PLACE_NAMESPACE, 2, 16), FINDING_SHORT);
	assert_int_equal(with_life(PLACE_NAMESPACE, 23, 16), FINDING_SHORT);
	assert_int_equal(with_life(PLACE_NAMESPACE, 24, 16), FINDING_GAIN);
}

TEST(a_process_for_each_connection_needs_longer)
{
	struct observation seen = busy(PLACE_NAMESPACE);

	seen.forks = true;
	seen.life = DEFAULT_UPGRADE_AFTER;
	assert_int_equal(survey_judge(&seen).finding, FINDING_SHORT);
	seen.life = 1000;
	assert_int_equal(survey_judge(&seen).finding, FINDING_GAIN);
}

TEST(elsewhere_it_takes_hundreds_and_fewer_on_a_shared_trunk)
{
	assert_int_equal(with_life(PLACE_CONTAINER, 60, 16), FINDING_SHORT);
	assert_int_equal(with_life(PLACE_HOST, 200, 16), FINDING_SHORT);
	assert_int_equal(with_life(PLACE_HOST, 400, 2), FINDING_SHORT);
	assert_int_equal(with_life(PLACE_CONTAINER, 400, 16), FINDING_SHORT);
	assert_int_equal(with_life(PLACE_HOST, 400, 16), FINDING_GAIN);
	assert_int_equal(with_life(PLACE_CONTAINER, 2000, 2), FINDING_GAIN);
}

TEST(between_hosts_the_governor_decides)
{
	struct observation far = busy(PLACE_HOST), bulk = far, sparse = far, spread = far, lone = far;

	far.round_trip = MILLISECOND;
	assert_governed(far, REASON_FAR);
	bulk.bytes = bulk.calls * 8192;
	assert_governed(bulk, REASON_BULK);
	sparse.calls = 4000;
	sparse.bytes = 4000 * 40;
	assert_governed(sparse, REASON_SPARSE);
	/* It would be tried, and sent back. */
	spread.pairs = 25;
	assert_governed(spread, REASON_SPARSE);
	lone.open = lone.pairs = 8;
	assert_governed(lone, REASON_UNBATCHED);
	lone.open = lone.pairs = 1;
	assert_int_equal(survey_judge(&lone).finding, FINDING_GAIN);
}

TEST(calls_are_guessed_from_segments)
{
	struct segment_count none = { 0 }, small = { 1000, 1000 * 64 }, pages = { 1000, 1000 * 1000 };
	struct segment_count large = { 46000, 1000 * 65536 };

	assert_int_equal(survey_calls(none, none, 0), 0);
	assert_int_equal(survey_calls(small, none, ETHERNET_SEGMENT), 1000);
	assert_int_equal(survey_calls(small, pages, ETHERNET_SEGMENT), 2000);
	assert_int_equal(survey_calls(small, large, ETHERNET_SEGMENT), 2000);
	assert_int_equal(survey_calls(large, none, ETHERNET_SEGMENT), 1);
	assert_int_equal(survey_calls(large, large, ETHERNET_SEGMENT), 2);
	assert_int_equal(survey_calls(large, small, LOOPBACK_SEGMENT), 47000);
}

int main(void)
{
	return unit_run("verdict", NULL, NULL);
}
