/* The threads that write and read. They wait without a timeout, so a lost wake-up is a hang. */
#include <sys/sendfile.h>

#include "tests/random/threaded/end.h"

enum { ASIDE = 24, LARGEST_SPLICE = 1 << 15, STACK_SIZE = 1 << 18 };

static _Thread_local struct worker *_Atomic this_worker, *_Atomic this_writer;

static const struct flow_plan *plan_from(const struct side *side, unsigned end)
{
	return &board->plan.streams[side->stream].from[end];
}

static struct flow *flow_from(const struct side *side, unsigned end)
{
	return &board->now.flows[side->stream][end];
}

static void forget_set(struct worker *worker)
{
	if (worker->set >= 0)
		MUST(close(worker->set));
	worker->set = -1;
}

static int wait_in_epoll(struct worker *worker, short events)
{
	static const uint32_t triggers[WAIT_WAYS] = { [BY_EDGE] = EPOLLET, [BY_ONESHOT] = EPOLLONESHOT };
	struct epoll_event event = { .events = events | triggers[worker->wait_way] };
	int operation = worker->set < 0 ? EPOLL_CTL_ADD : EPOLL_CTL_MOD;

	if (worker->set < 0)
		worker->set = MUST(epoll_create1(EPOLL_CLOEXEC));
	if ((operation == EPOLL_CTL_ADD || worker->wait_way == BY_ONESHOT) &&
	    epoll_ctl(worker->set, operation, worker->fd, &event))
		return -1;
	return epoll_wait(worker->set, &event, 1, -1);
}

static int wait_for(struct worker *worker, short events)
{
	fd_set set;

	if (worker->wait_way >= BY_LEVEL)
		return wait_in_epoll(worker, events);
	if (worker->wait_way < BY_SELECT)
		return poll(&(struct pollfd){ worker->fd, events, 0 }, 1, -1);
	FD_ZERO(&set);
	FD_SET(worker->fd, &set);
	return select(worker->fd + 1, events == POLLIN ? &set : NULL, events == POLLOUT ? &set : NULL, NULL, NULL);
}

/* After a failed call: whether to try again. Otherwise an error of the connection's is left in `error`. */
static bool recover(struct worker *worker, short events, _Atomic int *error)
{
	if (errno == EAGAIN && wait_for(worker, events) > 0)
		return true;
	if (errno == EINTR)
		return true;
	if (errno == EBADF && worker->fd != worker->side->fd) {
		worker->fd = worker->side->fd;
		forget_set(worker);
		return true;
	}
	/* After a reset at a hand-back for good, ENOTCONN follows the error and must not hide it. */
	if (errno == ENOTCONN)
		atomic_compare_exchange_strong(error, &(int){ 0 }, ENOTCONN);
	else if (errno != EBADF || !worker->side->closing)
		*error = errno;
	return false;
}

/* `way` is WRITE_WAYS for a call that must not block. */
static ssize_t write_lane(const struct side *side, int fd, unsigned lane, enum write_way way, size_t length)
{
	struct flow *flow = flow_from(side, me);
	const uint8_t *bytes = board->lanes[lane] + plan_from(side, me)->start + flow->sent[lane];
	ssize_t result;

	flow->offered[lane] = flow->sent[lane] + length;
	if (way == WRITE_WAYS)
		result = send(fd, bytes, length, MSG_DONTWAIT);
	else if (way == BY_SENDFILE)
		result = sendfile(fd, board_descriptor, &(off_t){ bytes - (uint8_t *)board },
				  least(length, LARGEST_SPLICE));
	else
		result = write_bytes_by(way, fd, bytes, way == BY_SPLICE_OUT ? least(length, LARGEST_SPLICE) : length);
	flow->sent[lane] += result > 0 ? result : 0;
	flow->offered[lane] = flow->sent[lane];
	return result;
}

void write_aside(const struct side *side, unsigned lane)
{
	if (write_lane(side, side->fd, lane, WRITE_WAYS, ASIDE) < 0 && errno != EAGAIN && errno != EBADF)
		flow_from(side, me)->write_error = errno;
}

/* sendmmsg can swallow the connection's error, and a cork cannot be pulled from a closed descriptor. */
static enum write_way random_write_way(uint64_t *dice)
{
	enum write_way way = random_below(dice, WRITE_WAYS);

	return way == BY_SENDMMSG || way == BY_CORK ? BY_WRITE : way;
}

static bool write_up_to(struct worker *worker, uint32_t goal)
{
	struct flow *flow = flow_from(worker->side, me);

	for (uint32_t left; (left = goal - flow->sent[worker->index]);) {
		size_t length = least(left, left / 2 + random_size(&worker->dice, 2 * (uint64_t)left));

		if (write_lane(worker->side, worker->fd, worker->index, random_write_way(&worker->dice), length) < 0 &&
		    !recover(worker, POLLOUT, &flow->write_error))
			return false;
	}
	return true;
}

/* The first piece is the largest, because no act has yet sent the stream back to the kernel. */
static uint32_t goal_of_phase(uint32_t share, unsigned phase)
{
	return share / 2 + (share - share / 2) * phase / ending_phase(&board->plan);
}

static bool shuts_down(void)
{
	return board->plan.ending == END_SHUTDOWN || (board->plan.ending == END_CLOSE && me != board->plan.leaver);
}

static void end_flow(const struct side *side)
{
	if (shuts_down() && shutdown(side->fd, SHUT_WR))
		flow_from(side, me)->write_error = errno;
}

static void begin_work(struct worker *worker)
{
	sigset_t none;

	this_worker = worker;
	sigemptyset(&none);
	pthread_sigmask(SIG_SETMASK, &none, NULL);
}

static void *end_work(struct worker *worker)
{
	forget_set(worker);
	/* The way back from the kernel delivers what is pending. */
	sys(getpid);
	if (worker->signals_taken != worker->signals_queued)
		fail("%d of %d queued signals came", worker->signals_taken, worker->signals_queued);
	word_set(&worker->done, 1);
	return NULL;
}

static void *run_writer(void *argument)
{
	struct worker *worker = argument;
	const struct flow_plan *plan = plan_from(worker->side, me);
	bool alive = true;

	this_writer = worker;
	begin_work(worker);
	for (unsigned phase = 0; alive && phase <= ending_phase(&board->plan); phase++) {
		word_await(&board->now.phase, phase, NEVER);
		alive = write_up_to(worker, goal_of_phase(plan->share, phase));
		word_add(&board->now.pieces);
	}
	this_writer = NULL;
	if (++flow_from(worker->side, me)->writers_done == plan->writers)
		end_flow(worker->side);
	return end_work(worker);
}

static void count_bypassed(struct flow *flow, int fd)
{
	uint64_t received = flow->received, by_kernel;

	if (ask_kernel_consumed(fd, &by_kernel) && received > by_kernel + flow->bypassed)
		flow->bypassed = received - by_kernel;
}

static ssize_t read_to_log(const struct side *side, int fd, unsigned index, enum read_way way, size_t length)
{
	struct flow *flow = flow_from(side, !me);
	struct log *log = &board->logs[side->stream][!me][index];
	uint32_t reads = flow->reads[index], used = reads ? log->ends[reads - 1] : 0;

	CHECK(reads < MAX_READS && used < LOG_SIZE);
	ssize_t result = read_by(way, fd, log->bytes + used, least(length, LOG_SIZE - used));

	if (result > 0) {
		log->ends[reads] = used + result;
		flow->reads[index] = reads + 1;
		flow->received += result;
		count_bypassed(flow, fd);
	}
	return result;
}

void read_aside(const struct side *side)
{
	ssize_t result = read_to_log(side, side->fd, LOG_OF_CHILD, BY_DONTWAIT, 1000);

	CHECK(result > 0 || (result < 0 && errno == EAGAIN));
}

/* A child may read too, and neither a peek with its discard nor a splice is one step beside another reader. */
static bool reads_alone(const struct side *side)
{
	for (const struct act *act = board->plan.acts; act < board->plan.acts + board->plan.act_count; act++)
		if (act->kind == ACT_FORK && act->way == FORK_READS)
			return false;
	return plan_from(side, !me)->readers == 1;
}

static ssize_t read_once(struct worker *worker)
{
	uint32_t share = plan_from(worker->side, !me)->share;
	enum read_way way = random_below(&worker->dice, READ_WAYS);
	size_t length = random_size(&worker->dice, share);

	if ((way == BY_PEEK_AND_TRUNC || way == BY_SPLICE_IN) && !reads_alone(worker->side))
		way = BY_READ;
	if (random_below(&worker->dice, 4))
		length += share / 8;
	return read_to_log(worker->side, worker->fd, worker->index, way, least(length, PATTERN_SPAN));
}

static void keep_pace(enum pace pace, unsigned reads)
{
	if (pace == PACE_HELD)
		word_await(&board->now.phase, last_phase(&board->plan), NEVER);
	if (pace == PACE_LATE && !reads) {
		word_await(&board->now.phase, board->plan.late_phase, NEVER);
		pause_for(10 * MILLISECOND);
	}
	if (pace == PACE_LAZY)
		word_await(&board->now.phase, least(reads / 3, ending_phase(&board->plan)), NEVER);
}

static void *run_reader(void *argument)
{
	struct worker *worker = argument;
	struct flow *flow = flow_from(worker->side, !me);
	ssize_t result;

	begin_work(worker);
	do {
		keep_pace(plan_from(worker->side, !me)->pace, flow->reads[worker->index]);
		result = read_once(worker);
	} while (result > 0 || (result < 0 && recover(worker, POLLIN, &flow->read_error)));
	flow->clean_ends += result == 0;
	flow->readers_done++;
	return end_work(worker);
}

/* A thread starts with all signals blocked, until it knows who it is. */
static void start(struct side *side, void *(*run)(void *), unsigned index)
{
	struct worker *worker = &side->workers[side->worker_count++];
	pthread_attr_t attributes;
	sigset_t all, old;

	*worker = (struct worker){ .side = side, .index = index, .fd = side->fd, .set = -1 };
	worker->dice = board->plan.seed << 16 | side->stream << 8 | side->worker_count << 1 | me;
	worker->wait_way = random_below(&worker->dice, WAIT_WAYS);
	pthread_attr_init(&attributes);
	if (!SANITIZED)
		pthread_attr_setstacksize(&attributes, STACK_SIZE);
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &old);
	CHECK(pthread_create(&worker->thread, &attributes, run, worker) == 0);
	pthread_sigmask(SIG_SETMASK, &old, NULL);
	pthread_attr_destroy(&attributes);
}

void workers_start(struct side *side)
{
	for (unsigned i = 0; i < plan_from(side, !me)->readers; i++)
		start(side, run_reader, i);
	for (unsigned i = 0; i < plan_from(side, me)->writers; i++)
		start(side, run_writer, i);
}

void workers_interrupt(struct side *side)
{
	for (struct worker *worker = side->workers; worker < side->workers + side->worker_count; worker++)
		do
			pthread_kill(worker->thread, SIGNAL_OF(SIGNAL_INTERRUPTS));
		while (!word_await(&worker->done, 1, clock_now() + MILLISECOND));
}

void workers_join(struct side *side)
{
	if (!plan_from(side, me)->writers) {
		word_await(&board->now.phase, ending_phase(&board->plan), NEVER);
		end_flow(side);
	}
	for (unsigned i = 0; i < side->worker_count; i++)
		CHECK(pthread_join(side->workers[i].thread, NULL) == 0);
}

static void write_in_handler(void)
{
	struct worker *worker = this_writer;

	if (!worker || atomic_exchange(&flow_from(worker->side, me)->in_handler, true))
		return;
	write_aside(worker->side, LANE_OF_HANDLER);
	flow_from(worker->side, me)->in_handler = false;
}

static void on_signal(int number, siginfo_t *info, void *context)
{
	int error = errno;

	(void)context;
	if (number == SIGNAL_OF(SIGNAL_WRITES))
		write_in_handler();
	if (number == SIGNAL_OF(SIGNAL_QUEUES) && info->si_value.sival_int != ++this_worker->signals_taken)
		fail("queued signal %d came in place %d", info->si_value.sival_int, this_worker->signals_taken);
	errno = error;
}

void workers_handle_signals(void)
{
	for (unsigned way = 0; way <= SIGNAL_QUEUES; way++) {
		struct sigaction action = { .sa_sigaction = on_signal, .sa_flags = SA_SIGINFO };

		action.sa_flags |= way == SIGNAL_INTERRUPTS ? 0 : SA_RESTART;
		MUST(sigaction(SIGNAL_OF(way), &action, NULL));
	}
	CHECK(signal(SIGPIPE, SIG_IGN) != SIG_ERR);
}
