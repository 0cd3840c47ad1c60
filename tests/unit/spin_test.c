/* Spinning on the real clock: when spins run out, and on a machine whose system calls are slow. */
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
		cmocka_unit_test(a_slow_yield_is_not_taken_for_a_shared_core),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
