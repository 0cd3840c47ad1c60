/* One end's main thread: connects, starts the workers, takes its turns at the acts, and ends the streams. */
#include "tests/random/threaded/end.h"

enum { SMALL_BUFFER = 8192 };

/* The first upgrade of a process may have libfabric to load. */
static const uint64_t UPGRADE_PATIENCE = 5 * SECOND;

struct board *board;
int board_descriptor;
unsigned me;

static const struct plan *plan;
static struct side sides[MAX_STREAMS];

/* Most scripts find the service thread and the channel in place, as the streams of a busy program do. */
static void tend_spare_stream(void)
{
	static int spare = -1;

	if (plan->seed % 64 == 0 && spare >= 0) {
		MUST(close(spare));
		spare = -1;
		return;
	}
	if (spare < 0)
		spare = connect_to_other(&board->listeners, me, FAMILY_IPV4);
	if (path_of(spare) == PATH_KERNEL)
		force_busy(spare);
}

static void open_side(struct side *side)
{
	int fd = connect_to_other(&board->listeners, me, plan->family);

	*side = (struct side){ .stream = side - sides };
	side->fd = MUST(dup3(fd, first_number(side->stream), O_CLOEXEC));
	MUST(close(fd));
	if (plan->streams[side->stream].nonblocking[me])
		set_nonblocking(side->fd, true);
	if (plan->streams[side->stream].small_buffers) {
		set_option(side->fd, SOL_SOCKET, SO_SNDBUF, SMALL_BUFFER);
		set_option(side->fd, SOL_SOCKET, SO_RCVBUF, 4 * SMALL_BUFFER);
	}
	force_busy(side->fd);
}

static void meet(_Atomic uint32_t *word)
{
	word_add(word);
	word_await(word, 2, NEVER);
}

static void open_streams(void)
{
	board->now.pids[me] = getpid();
	for (struct side *side = sides; side < sides + plan->stream_count; side++)
		open_side(side);
	meet(&board->now.connected);
	uint64_t deadline = plan->cold ? 0 : clock_now() + UPGRADE_PATIENCE;

	for (struct side *side = sides; side < sides + plan->stream_count; side++)
		await_upgrade(side->fd, deadline);
	for (struct side *side = sides; side < sides + plan->stream_count; side++)
		workers_start(side);
	word_add(&board->now.ready);
}

static void yield(unsigned count)
{
	while (count--)
		sched_yield();
}

/* An upgrade takes both ends. A stop is the driver's to do. */
static void take_turns(void)
{
	for (unsigned i = 0; i < plan->act_count; i++) {
		const struct act *act = &plan->acts[i];
		struct side *side = &sides[act->stream];

		if (act->kind == ACT_UPGRADE && act->end != me) {
			word_await(&board->now.acts_done, i, NEVER);
			act_on(side, act);
		}
		if (act->kind == ACT_STOP || act->end != me)
			continue;
		board_take_turn(board, i);
		yield(act->yields);
		board->now.acts++;
		board->now.fast_acts += path_of(side->fd) != PATH_KERNEL;
		act_on(side, act);
		word_add(&board->now.acts_done);
	}
}

static void close_in_order(void)
{
	for (struct side *side = sides; side < sides + plan->stream_count; side++) {
		workers_join(side);
		MUST(close(side->fd));
	}
}

static void close_under_workers(void)
{
	for (struct side *side = sides; side < sides + plan->stream_count; side++) {
		side->closing = true;
		if (plan->ending == END_COVER_UNDER)
			cover(side->fd);
		MUST(close(side->fd));
	}
	word_add(&board->now.acts_done);
	for (struct side *side = sides; side < sides + plan->stream_count; side++) {
		workers_interrupt(side);
		workers_join(side);
	}
}

static void leave(void)
{
	board_take_turn(board, plan->act_count);
	if (!is_abrupt(plan)) {
		word_add(&board->now.acts_done);
		return close_in_order();
	}
	yield(plan->yields);
	if (plan->ending == END_EXIT)
		exit(0);
	if (plan->ending == END_QUICK_EXIT)
		_exit(0);
	if (plan->ending == END_EXEC)
		MUST(execl("/proc/self/exe", "threaded", "leave", NULL));
	if (plan->ending == END_KILL)
		raise(SIGKILL);
	close_under_workers();
}

static void survive(void)
{
	word_await(&board->now.acts_done, plan->act_count + 1, NEVER);
	if (plan->ending == END_KILL) {
		yield(plan->yields);
		for (struct side *side = sides; side < sides + plan->stream_count; side++)
			escape(side, plan->aftermath);
	}
	word_set(&board->now.phase, last_phase(plan));
	close_in_order();
}

static void run_script(void)
{
	open_streams();
	take_turns();
	if (me == plan->leaver)
		leave();
	else
		survive();
}

/* It is registered before any stream is busy, so it runs after the library's own. */
static void linger(void)
{
	if (!plan->lingers)
		return;
	word_add(&board->now.acts_done);
	for (unsigned i = 0; i < plan->stream_count; i++) {
		const struct flow_plan *inward = &plan->streams[i].from[!me];

		while (board->now.flows[i][!me].received < inward->writers * inward->share)
			pause_for(200 * MICROSECOND);
	}
}

static void run_script_in_child(void)
{
	pid_t child = fork_tied();

	if (!child)
		run_script();
	int status = reap(child);

	if (status != (plan->ending == END_KILL ? 128 + SIGKILL : 0))
		fail("the leaver ended with status %d", status);
	word_add(&board->now.acts_done);
}

void end_main(int board_fd, unsigned end)
{
	board_descriptor = board_fd;
	board = shared_map(board_fd, sizeof(*board));
	plan = &board->plan;
	me = end;
	workers_handle_signals();
	CHECK(atexit(linger) == 0);
	for (uint32_t round = 1;; round++) {
		word_await(&board->started, round, NEVER);
		tend_spare_stream();
		if (is_mortal(plan) && me == plan->leaver)
			run_script_in_child();
		else
			run_script();
		word_add(&board->now.finished);
	}
}
