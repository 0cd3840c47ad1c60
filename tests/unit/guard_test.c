/* Signals that come while a thread is inside the library. */
#include "rstream/base/guard.h"
#include "rstream/base/mask.h"
#include "tests/lib/unit.h"

static volatile sig_atomic_t handled;

static void count(int number)
{
	(void)number;
	handled++;
}

static bool is_pending(int number)
{
	sigset_t pending;

	sigpending(&pending);
	return sigismember(&pending, number);
}

static void enter_and_raise(int flags)
{
	struct sigaction action = { .sa_handler = count, .sa_flags = flags };

	handled = 0;
	assert_int_equal(guard_sigaction(SIGUSR1, &action, NULL, sigaction), 0);
	guard_enter();
	assert_int_equal(raise(SIGUSR1), 0);
}

static void leave_and_expect_one_call(void)
{
	assert_int_equal(handled, 0);
	guard_leave();
	assert_int_equal(handled, 1);
	assert_false(is_pending(SIGUSR1));
	assert_false(mask_exchange(0) & mask_bit(SIGUSR1));
}

TEST(a_signal_waits_in_the_kernel)
{
	enter_and_raise(0);
	assert_true(is_pending(SIGUSR1));
	leave_and_expect_one_call();
}

/* ThreadSanitizer unblocks signals in a loop, until none comes. */
TEST(a_signal_that_is_let_in_again_does_not_come_a_third_time)
{
	enter_and_raise(0);
	mask_exchange(0);
	assert_false(is_pending(SIGUSR1));
	leave_and_expect_one_call();
}

TEST(such_a_signal_uses_up_a_one_shot_handler)
{
	struct sigaction action;

	enter_and_raise(SA_RESETHAND);
	mask_exchange(0);
	leave_and_expect_one_call();
	assert_int_equal(guard_sigaction(SIGUSR1, NULL, &action, sigaction), 0);
	assert_ptr_equal(action.sa_handler, SIG_DFL);
}

int main(void)
{
	return unit_run("guard", NULL, NULL);
}
