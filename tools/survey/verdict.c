#include "tools/survey/verdict.h"

#include "rstream/policy/governor.h"
#include "rstream/policy/lifetimes.h"

/* Enough for the policy to make up its mind. */
enum { LIVES_PLAYED = 32, STEPS_PLAYED = 30 };
static const uint64_t STEP = 100 * MILLISECOND;

/* The rest is for the range alone. The kernel spends at most so many seconds on a call, with its wake-up. */
static const double DEAREST_CALL = 25e-6;
/* The shares of that time which a link saves, at least and at most. */
static const struct {
	double least, most;
} SAVED[PATH_COUNT] = { [PATH_SHM] = { 0.25, 1 }, [PATH_SOCKETS] = { 0, 0.75 } };
static const double SMALLEST_GAIN = 1.05, LARGEST_GAIN = 10;

static bool fills_segments(struct segment_count direction, uint32_t segment_size)
{
	return direction.segments && direction.bytes / direction.segments >= segment_size / 4 * 3;
}

/* A small message takes one segment. One of many segments answers, or is answered by, one in the other direction. */
uint64_t survey_calls(struct segment_count sent, struct segment_count received, uint32_t segment_size)
{
	uint64_t large = least(sent.segments, received.segments) ?: 1;

	if (fills_segments(sent, segment_size) && fills_segments(received, segment_size))
		return 2;
	return (fills_segments(sent, segment_size) ? large : sent.segments) +
	       (fills_segments(received, segment_size) ? large : received.segments);
}

uint64_t survey_heat(uint64_t calls, uint64_t bytes)
{
	return calls + bytes / BYTES_AS_ONE_CALL;
}

static bool lives_long_enough_here(const struct observation *seen)
{
	struct history history = { 0 };

	/* A new process knows no peer and no history, so half of a life must come after the usual wait. */
	if (seen->forks)
		return seen->life >= 2 * DEFAULT_UPGRADE_AFTER;
	for (int index = 0; index < LIVES_PLAYED; index++) {
		history_add_calls(&history, seen->life, SECOND);
		history_add_life(&history, seen->life, 0, false);
	}
	return history_thresholds(&history, 0, SECOND).ask < seen->life;
}

static bool lives_long_enough_elsewhere(const struct observation *seen)
{
	struct history history = { 0 };
	struct remote_life life = { .calls = seen->life, .on_trunk = seen->place == PLACE_HOST };

	for (int index = 0; index < LIVES_PLAYED; index++) {
		life.ended_before = history.ended - seen->open / most(seen->pairs, 1);
		history_add_remote_life(&history, &life, SECOND);
	}
	life.calls = DEFAULT_UPGRADE_AFTER;
	return seen->life > life.calls && !history_postpones(&history, &life);
}

/* The streams of a pair share their sends. With more pairs than cores to spin on, each write also costs a turn. */
static struct write_cost cost_of(const struct observation *seen, uint64_t writes)
{
	uint64_t pairs = most(seen->pairs, 1), streams = most(seen->open / pairs, 1);

	return (struct write_cost){ writes, writes * (COST_SEND / streams + (pairs >= seen->cores ? COST_TURN : 0)) };
}

static enum reason ask_governor(const struct observation *seen)
{
	double share = (double)STEP / SECOND / most(seen->pairs, 1);
	struct traffic step = { seen->calls * share, seen->bytes * share };
	struct governor governor = { 0 };
	uint64_t now = SECOND;

	for (int index = 0; index < STEPS_PLAYED; index++)
		governor_count(&governor, step.calls, false, now += STEP);
	enum reason reason = governor_admit(&governor, (struct traffic){ seen->calls, seen->bytes }, seen->round_trip,
					    now - SECOND, now);

	for (int index = 0; !reason && index < STEPS_PLAYED; index++) {
		governor_count(&governor, step.calls, true, now += STEP);
		reason = governor_review(&governor, step)
				 ?: governor_charge(&governor, cost_of(seen, step.calls / 2), now);
	}
	return reason;
}

static double gain(double share_saved)
{
	return share_saved < 1 - 1 / LARGEST_GAIN ? 1 / (1 - share_saved) : LARGEST_GAIN;
}

/* The kernel's time may also be for files, or for the program's other services. */
static struct judgement weigh(const struct observation *seen, enum path path)
{
	struct judgement judgement = { .finding = FINDING_GAIN, .path = path };
	double for_tcp = survey_heat(seen->calls, seen->bytes) * DEAREST_CALL;

	if (seen->cpu <= 0)
		return judgement;
	double share = (seen->kernel_cpu < for_tcp ? seen->kernel_cpu : for_tcp) / seen->cpu;

	/* Such brief connections move only between processes that have already met, which may take long. */
	judgement.least_gain = seen->life < DEFAULT_UPGRADE_AFTER ? 1 : gain(share * SAVED[path].least);
	judgement.most_gain = gain(share * SAVED[path].most);
	if (judgement.most_gain < SMALLEST_GAIN)
		judgement.finding = FINDING_COMPUTES;
	return judgement;
}

struct judgement survey_judge(const struct observation *seen)
{
	bool is_quiet = survey_heat(seen->calls, seen->bytes) < DEFAULT_UPGRADE_AFTER;

	if (seen->obstacle && !is_quiet)
		return (struct judgement){ .finding = FINDING_OBSTACLE };
	/* The kernel does not count what a link carries. */
	if (seen->preloaded)
		return (struct judgement){ .finding = FINDING_PRELOADED };
	if (is_quiet)
		return (struct judgement){ .finding = FINDING_QUIET };
	if (!(seen->place == PLACE_NAMESPACE ? lives_long_enough_here(seen) : lives_long_enough_elsewhere(seen)))
		return (struct judgement){ .finding = FINDING_SHORT };
	if (seen->place != PLACE_HOST)
		return weigh(seen, PATH_SHM);
	enum reason reason = ask_governor(seen);

	return reason ? (struct judgement){ .finding = FINDING_GOVERNED, .reason = reason } : weigh(seen, PATH_SOCKETS);
}
