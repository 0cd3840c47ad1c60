/* Spinning: when spins run out or waste a shared core, and on a machine whose system calls are slow. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <sys/prctl.h>

#include <cmocka.h>

#include "rstream/wait/spin.h"

enum { INSTRUCTIONS = 3000, SPINS = 2000 };

/* However many waits pass meanwhile. A machine that stalls can only make the pause longer. */
static void spins_that_keep_running_out_take_a_small_share_of_the_time(void **state)
{
	struct spin spin;
	uint64_t lost_at = 0;

	(void)state;
	settings.spin = 50;
	spin_record = (struct spin_record){ 0 };
	for (int losses = 0; losses < 10; losses++) {
		while (!spin_begin(&spin))
			;
		lost_at = clock_now();
		spin.began = lost_at - SECOND;
		assert_false(spin_check(&spin, NEVER));
	}
	while (!spin_begin(&spin))
		;
	assert_true(clock_now() - lost_at >= 50 * (settings.spin * MICROSECOND));
}

/* So many waits, each with this much spinning, and a yield to another thread in the first `shared`. */
static bool sleeps_after(struct waste *waste, unsigned shared, uint64_t spinning, uint64_t now)
{
	for (unsigned i = 0; i < WASTE_WAITS; i++, waste->waits++) {
		bool was_shared = false;

		waste_add_spin(waste, &was_shared, spinning);
		waste_add_yield(waste, &was_shared, i < shared, i < shared ? 100 * MICROSECOND : 200);
	}
	assert_true(waste_is_in_doubt(waste));
	return waste_must_sleep(waste, now);
}

static void spinning_stops_only_where_it_is_long_and_others_want_the_core(void **state)
{
	(void)state;
	assert_false(sleeps_after(&(struct waste){ 0 }, 0, 9 * MICROSECOND, SECOND));
	assert_false(sleeps_after(&(struct waste){ 0 }, WASTE_WAITS / 4, 9 * MICROSECOND, SECOND));
	assert_false(sleeps_after(&(struct waste){ 0 }, WASTE_WAITS, MICROSECOND, SECOND));
	assert_true(sleeps_after(&(struct waste){ 0 }, WASTE_WAITS, 9 * MICROSECOND, SECOND));
}

static void wasteful_spinning_is_tried_ever_more_seldom_but_within_a_second(void **state)
{
	struct waste waste = { 0 };
	uint64_t now = SECOND, pause = 0;

	(void)state;
	for (int i = 0; i < 20; i++) {
		assert_true(sleeps_after(&waste, WASTE_WAITS, 9 * MICROSECOND, now));
		assert_in_range(waste.sleeps_until - now, pause, SECOND);
		pause = waste.sleeps_until - now;
		assert_true(waste_must_sleep(&waste, now + pause - 1));
		assert_false(waste_must_sleep(&waste, now += pause));
		assert_false(waste_is_in_doubt(&waste));
	}
	assert_true(pause > SECOND / 4);
}

/* A long seccomp filter does it. */
static bool slow_down_system_calls(void)
{
	static struct sock_filter code[INSTRUCTIONS];

	/* The kernel would skip a filter that ignores the arguments. */
	code[0] = (struct sock_filter)BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args));
	for (int i = 1; i < INSTRUCTIONS - 1; i++)
		code[i] = (struct sock_filter)BPF_STMT(BPF_ALU | BPF_MUL | BPF_K, 12345);
	code[INSTRUCTIONS - 1] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
	return !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) &&
	       !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ INSTRUCTIONS, code });
}

/* Other programs may take some of the yields, but not every one. */
static void a_slow_yield_is_not_taken_for_a_shared_core(void **state)
{
	bool alone = false;

	(void)state;
	if (!slow_down_system_calls())
		skip();
	settings.spin = 50;
	for (int i = 0; i < SPINS && !alone; i++) {
		struct spin spin;

		spin_record = (struct spin_record){ .sharing = true };
		assert_true(spin_begin(&spin));
		spin_check(&spin, NEVER);
		alone = !spin_record.sharing;
	}
	assert_true(alone);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(spins_that_keep_running_out_take_a_small_share_of_the_time),
		cmocka_unit_test(spinning_stops_only_where_it_is_long_and_others_want_the_core),
		cmocka_unit_test(wasteful_spinning_is_tried_ever_more_seldom_but_within_a_second),
		cmocka_unit_test(a_slow_yield_is_not_taken_for_a_shared_core),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
