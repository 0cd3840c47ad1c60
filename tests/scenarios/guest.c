/* What the library must leave as it is in a program: signals, clocks, memory. */

#include "tests/scenarios/scenario.h"

enum { QUEUED = 50, KINDS = 3 };

/* How the signals are sent and handled. */
static struct {
	int kinds, flags;
	bool to_process, fills_queue;
} plan;
static volatile int seen[KINDS], seen_in_all;
static char alternate_stack[1 << 17];

static void check_turn(int number, siginfo_t *info, void *context)
{
	uintptr_t depth = (uintptr_t)__builtin_frame_address(0) - (uintptr_t)alternate_stack;
	int turn = seen[number - SIGRTMIN]++;

	CHECK(info->si_signo == number && info->si_code == SI_QUEUE && info->si_pid == peer && context);
	/* Without the block, the kernel stacks all the frames at once, and the last comes first. */
	CHECK(info->si_value.sival_int == (plan.flags & SA_NODEFER ? QUEUED - 1 - turn : turn));
	CHECK(is_blocked(SIGUSR2) && is_blocked(number) == !(plan.flags & SA_NODEFER) && !is_blocked(SIGUSR1));
	CHECK((depth < sizeof alternate_stack) == !!(plan.flags & SA_ONSTACK));
	seen_in_all++;
}

static void queue(pid_t process, int number, int value)
{
	siginfo_t info = { .si_signo = number, .si_code = SI_QUEUE };

	info.si_pid = getpid();
	info.si_value.sival_int = value;
	MUST(plan.to_process ? sigqueue(process, number, info.si_value)
			     : syscall(SYS_rt_tgsigqueueinfo, process, process, number, &info));
}

/* The reader is stopped meanwhile, so that it finds them all pending. */
static void queue_for_the_reader(int fd)
{
	pid_t reader = getppid();

	await_sleep(reader);
	MUST(kill(reader, SIGSTOP));
	EVENTUALLY(state_of(reader) == 'T');
	for (int i = 0; i < QUEUED * plan.kinds; i++)
		queue(reader, SIGRTMIN + i % plan.kinds, i / plan.kinds);
	if (plan.fills_queue)
		MUST(prlimit(reader, RLIMIT_SIGPENDING, &(struct rlimit){ 0, 0 }, NULL));
	MUST(kill(reader, SIGCONT));
	send_pattern(fd, 1);
	expect_end(fd);
}

static void expect_queued_signals(int kinds, int flags)
{
	struct sigaction action = { .sa_sigaction = check_turn, .sa_flags = SA_SIGINFO | SA_RESTART | flags };

	skip_if_sanitized();
	plan.kinds = kinds;
	plan.flags = flags;
	sigaddset(&action.sa_mask, SIGUSR2);
	for (int i = 0; i < kinds; i++)
		MUST(sigaction(SIGRTMIN + i, &action, NULL));

	int fd = open_stream(queue_for_the_reader);

	expect_pattern(fd, 1);
	CHECK(seen_in_all == QUEUED * kinds && !is_blocked(SIGRTMIN) && !is_blocked(SIGUSR2));
	finish(fd);
}

SCENARIO(queued_signals_keep_their_order)
{
	expect_queued_signals(1, 0);
}

SCENARIO(queued_signals_of_several_numbers_keep_their_order)
{
	expect_queued_signals(KINDS, 0);
}

SCENARIO(queued_signals_for_the_process_keep_their_order)
{
	plan.to_process = true;
	expect_queued_signals(KINDS, 0);
}

SCENARIO(queued_signals_survive_a_full_queue)
{
	plan.fills_queue = true;
	expect_queued_signals(1, 0);
}

SCENARIO(queued_signals_run_on_the_alternate_stack)
{
	MUST(sigaltstack(&(stack_t){ .ss_sp = alternate_stack, .ss_size = sizeof alternate_stack }, NULL));
	expect_queued_signals(KINDS, SA_ONSTACK);
}

SCENARIO(queued_signals_nest_without_the_block)
{
	expect_queued_signals(1, SA_NODEFER);
}

static void count(int number)
{
	(void)number;
	seen_in_all++;
}

SCENARIO(signals_that_a_call_lets_in_together_are_blocked_again)
{
	const int numbers[] = { SIGUSR1, SIGUSR2, SIGRTMIN };
	int fd = open_stream(NULL);
	sigset_t none, set;

	skip_if_sanitized();
	sigemptyset(&none);
	sigemptyset(&set);
	for (size_t i = 0; i < ARRAY_LENGTH(numbers); i++) {
		handle(numbers[i], count, 0);
		sigaddset(&set, numbers[i]);
		MUST(sigprocmask(SIG_BLOCK, &set, NULL));
		raise(numbers[i]);
	}
	raise(SIGRTMIN);
	FAILS(ppoll(&(struct pollfd){ fd, POLLIN, 0 }, 1, NULL, &none), EINTR);
	CHECK(seen_in_all == 3 || seen_in_all == 4);
	for (size_t i = 0; i < ARRAY_LENGTH(numbers); i++)
		CHECK(is_blocked(numbers[i]));
	MUST(sigprocmask(SIG_UNBLOCK, &set, NULL));
	CHECK(seen_in_all == 4);
	finish(fd);
}

static int stream;

static void write_a_byte(int number)
{
	(void)number;
	send_pattern(stream, 1);
}

static void abort_the_reader(int fd)
{
	uint64_t received_by_kernel = kernel_received(fd);

	await_sleep(getppid());
	MUST(kill(getppid(), SIGABRT));
	expect_pattern(fd, 1);
	CHECK(!is_preloaded() || kernel_received(fd) == received_by_kernel);
	send_pattern(fd, 1);
	expect_end(fd);
}

SCENARIO(handler_of_a_sent_sigabrt_writes_under_a_blocked_read)
{
	handle(SIGABRT, write_a_byte, SA_RESTART);
	stream = open_stream(abort_the_reader);
	expect_pattern(stream, 1);
	finish(stream);
}

static bool frozen;

/* Stands in front of libc's for the whole process, as libfaketime's does. */
EXPORT int clock_gettime(clockid_t clock, struct timespec *now)
{
	*now = frozen ? (struct timespec){ .tv_sec = 1577836800 } : kernel_clock(clock);
	return 0;
}

SCENARIO(timeouts_pass_while_the_clocks_of_libc_stand_still)
{
	frozen = true;
	int fd = open_stream(NULL);
	uint64_t began = clock_now();

	CHECK(poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, 50) == 0);
	MUST(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ .tv_usec = 50000 }, sizeof(struct timeval)));
	FAILS(read(fd, &(char){ 0 }, 1), EAGAIN);
	CHECK(clock_now() - began >= 90 * MILLISECOND);
	close(fd);
	CHECK(reap(peer) == 0);
}
