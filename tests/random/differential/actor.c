/* One end of the connections: takes its turns at a script's steps, and keeps in step with the other end. */
#include "tests/random/differential/actor.h"

#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <stdarg.h>

/* An end's progress is the step that it has come to, times this, plus its meetings in that step. */
enum { MEETINGS = 64 };

struct board *board;
struct end *self, *other;
_Atomic unsigned broken_pipes;
static unsigned me;
static int board_descriptor;

static char *current_outcome(void)
{
	return board->seen[self->next_step ? self->next_step - 1 : 0][me];
}

static void note_list(const char *format, va_list arguments)
{
	char *text = current_outcome();
	size_t used = strlen(text);

	if (used && used < OUTCOME_SIZE - 1)
		text[used++] = ' ';
	vsnprintf(text + used, OUTCOME_SIZE - used, format, arguments);
}

void note(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	note_list(format, arguments);
	va_end(arguments);
}

void note_result(long result)
{
	if (result < 0)
		note("%s", strerrorname_np(errno));
	else
		note("%ld", result);
	if (atomic_exchange(&broken_pipes, 0))
		note("SIGPIPE");
}

/* An end that has forked or exec'd is not killed with the driver, so it looks now and then. */
static void await_word(_Atomic uint32_t *word, uint32_t value)
{
	while (!word_await(word, value, clock_now() + SECOND))
		if (kill(board->driver, 0))
			_exit(1);
}

/* The process stays as it is until the driver kills it, for a debugger to look at. */
static _Noreturn void abandon(void)
{
	word_set(&board->finished, ABANDONED);
	for (;;)
		await_word(&board->started, ABANDONED);
}

void give_up(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	note_list(format, arguments);
	va_end(arguments);
	abandon();
}

static void advance(uint32_t progress)
{
	word_set(&board->progress[me], progress);
	await_word(&board->progress[!me], progress);
}

void meet(void)
{
	advance(board->progress[me] + 1);
}

struct view view_of_slot(const struct slot *slot)
{
	return (struct view){ slot->fd, slot->connection, &self->sides[slot->connection],
			      &other->sides[slot->connection], true };
}

bool view_of(const struct step *step, struct view *view)
{
	const struct slot *named = &board->ends[step->end].slots[step->slot];

	if (named->fd < 0)
		return false;
	*view = view_of_slot(named);
	if (step->end == me)
		return true;
	view->leads = false;
	for (unsigned i = 0; i < SLOTS; i++) {
		view->fd = self->slots[i].fd;
		if (view->fd >= 0 && self->slots[i].connection == named->connection)
			return true;
	}
	return false;
}

static bool kernel_has_settled(const struct view *view)
{
	int state = kernel_state(view->fd);

	if (view->near->reset || (finished(view) && view->near->shut_write))
		return state == TCP_CLOSE;
	return state == TCP_CLOSE_WAIT;
}

static const char *unsettled(const struct view *view)
{
	struct pollfd entry = { view->fd, POLLRDHUP, 0 };
	int queued = -1;

	if (ioctl(view->fd, FIONREAD, &queued) || (uint64_t)queued != unread(view))
		return "FIONREAD";
	/* On a fabric the credit for bytes that were read may still be on its way, as an acknowledgement can be. */
	if (view->near->sent == view->far->consumed && poll(&(struct pollfd){ view->fd, POLLOUT, 0 }, 1, 0) != 1)
		return "POLLOUT";
	if (!finished(view) && !view->near->reset)
		return NULL;
	if (!kernel_has_settled(view))
		return "the kernel's state";
	return poll(&entry, 1, 0) == 1 ? NULL : "POLLRDHUP";
}

/* The kernel merges a burst into one buffer, and the unread end of that can keep its window shut. */
static void widen_if_full(int fd)
{
	uint32_t memory[SK_MEMINFO_VARS] = { 0 };

	CHECK(sys(getsockopt, fd, SOL_SOCKET, SO_MEMINFO, memory, &(socklen_t){ sizeof(memory) }) == 0);
	if (memory[SK_MEMINFO_RMEM_ALLOC] > memory[SK_MEMINFO_RCVBUF] / 2)
		set_option(fd, SOL_SOCKET, SO_RCVBUF, memory[SK_MEMINFO_RCVBUF]);
}

void settle(const struct view *view)
{
	uint64_t deadline = clock_now() + board->patience * MILLISECOND;
	const char *lacking;

	for (unsigned tries = 0; (lacking = unsettled(view)); tries++) {
		int queued = -1;

		pause_for(least(tries + 1, 200) * 5 * MICROSECOND);
		if (tries == 200)
			widen_if_full(view->fd);
		if (clock_left(deadline))
			continue;
		ioctl(view->fd, FIONREAD, &queued);
		give_up("%s never settled (state %d, %d of %d bytes)", lacking, kernel_state(view->fd), queued,
			(int)unread(view));
	}
}

void settle_all(void)
{
	unsigned done = 0;

	for (const struct slot *slot = self->slots; slot < self->slots + SLOTS; slot++) {
		if (slot->fd < 0 || done & 1 << slot->connection)
			continue;
		struct view view = view_of_slot(slot);

		settle(&view);
		done |= 1 << slot->connection;
	}
}

static void *run_step(void *argument)
{
	const struct step *step = argument;

	kinds[step->kind].run(step);
	return NULL;
}

static void run_in_place(struct step *step)
{
	pthread_t thread;
	pid_t child;

	if (step->place == HERE) {
		run_step(step);
	} else if (step->place == IN_THREAD) {
		CHECK(pthread_create(&thread, NULL, run_step, step) == 0 && pthread_join(thread, NULL) == 0);
	} else if ((child = fork_tied())) {
		CHECK(reap(child) == 0);
	} else {
		run_step(step);
		_exit(0);
	}
}

static void run_steps(void)
{
	while (self->next_step < board->script.count) {
		unsigned index = self->next_step++;
		struct step *step = &board->script.steps[index];

		if (step->end != me && !(kinds[step->kind].traits & PAIRED))
			continue;
		advance((index + 1) * MEETINGS);
		run_in_place(step);
		if (board->compare && strcmp(board->seen[index][me], board->expected[index][me]) != 0)
			abandon();
	}
	advance((MAX_STEPS + 1) * MEETINGS);
	for (unsigned i = 0; i < SLOTS; i++)
		if (self->slots[i].fd >= 0)
			MUST(close(self->slots[i].fd));
	if (self->set >= 0) {
		MUST(close(self->set));
		MUST(close(self->bell));
	}
	self->next_step = MAX_STEPS + 1;
}

/* Most scripts find the service thread and the control channel in place, as the streams of a busy program do. */
static void tend_spare_stream(void)
{
	static int spare = -1;

	if (board->script.seed / 8 % 8 == 0) {
		close(spare);
		spare = -1;
		return;
	}
	if (spare < 0)
		spare = connect_to_other(&board->listeners, me, FAMILY_IPV4);
	if (path_of(spare) == PATH_KERNEL)
		force_busy(spare);
}

static void connect_and_run(void)
{
	self->set = -1;
	for (unsigned i = 0; i < SLOTS; i++)
		self->slots[i].fd = -1;
	for (unsigned i = 0; i < board->script.connections; i++) {
		self->slots[i] = (struct slot){ connect_to_other(&board->listeners, me, board->script.family), i };
		self->sides[i].open = true;
	}
	run_steps();
}

/* When the script's processes are gone, this one takes the remaining turns, with every slot closed. */
static void run_mortal(void)
{
	int status;

	if (!MUST(fork())) {
		connect_and_run();
		_exit(0);
	}
	while (wait(&status) > 0)
		if (status)
			give_up("a process ended with status %#x", status);
	if (self->next_step <= MAX_STEPS) {
		self->set = -1;
		run_steps();
	}
}

void exec_actor(bool preloaded)
{
	exec_end(preloaded ? getenv("LD_PRELOAD") : NULL, "resume", board_descriptor, me);
}

static void on_signal(int number)
{
	broken_pipes += number == SIGPIPE;
}

void actor_main(int board_fd, unsigned end, bool resume)
{
	board_descriptor = board_fd;
	board = shared_map(board_fd, sizeof(*board));
	me = end;
	self = &board->ends[me];
	other = &board->ends[!me];
	MUST(sigaction(SIGPIPE, &(struct sigaction){ .sa_handler = on_signal }, NULL));
	MUST(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = on_signal }, NULL));
	sys(prctl, PR_SET_TIMERSLACK, 1000);
	if (resume) {
		run_steps();
		_exit(0);
	}
	sys(prctl, PR_SET_CHILD_SUBREAPER, 1);
	for (uint32_t round = 1;; round++) {
		await_word(&board->started, round);
		tend_spare_stream();
		if (board->script.mortal)
			run_mortal();
		else
			connect_and_run();
		if (++board->arrivals == 2 * round)
			word_set(&board->finished, round);
	}
}
