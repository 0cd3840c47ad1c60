/* Forks at awkward moments, and what the child inherits. */

#include "tests/scenarios/scenario.h"

static stream_function *on_prepare, *on_parent, *on_child;
static int handlers_fd;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void run_handler(stream_function *handler)
{
	if (handler)
		handler(handlers_fd);
}

static void prepare(void)
{
	run_handler(on_prepare);
}

static void parent(void)
{
	run_handler(on_parent);
}

static void child(void)
{
	run_handler(on_child);
}

static void register_handlers(void)
{
	if (!SANITIZED)
		pthread_atfork(prepare, parent, child);
}

/* Ahead of every library's constructor, the preload's included, where libc allows that. */
__attribute__((section(EARLIEST_SECTION), used)) static void (*early)(void) = register_handlers;

static void nothing(int fd)
{
	(void)fd;
}

static void fork_with_handler(stream_function **handler)
{
	skip_if_sanitized();
	handlers_fd = open_loaded();
	*handler = carry_on;
	CHECK(reap(in_child(nothing, -1)) == 0);
	round_trip(handlers_fd);
	finish(handlers_fd);
}

SCENARIO(early_prepare_handler_uses_a_stream)
{
	fork_with_handler(&on_prepare);
}

SCENARIO(early_parent_handler_uses_a_stream)
{
	fork_with_handler(&on_parent);
}

SCENARIO(early_child_handler_uses_a_stream)
{
	fork_with_handler(&on_child);
}

static void pass_mutex(int fd)
{
	(void)fd;
	pthread_mutex_lock(&mutex);
	pthread_mutex_unlock(&mutex);
}

static void close_under_mutex(int fd)
{
	pthread_mutex_lock(&mutex);
	pause_for(300 * MILLISECOND);
	MUST(close(fd));
	pthread_mutex_unlock(&mutex);
}

SCENARIO(early_handler_waits_for_a_thread_that_closes)
{
	skip_if_sanitized();
	pthread_t closer = in_sleeping_thread(close_under_mutex, MUST(socket(AF_INET, SOCK_STREAM, 0)));

	on_prepare = pass_mutex;
	CHECK(reap(in_child(nothing, -1)) == 0);
	join(closer);
}

static void await_cue(int fd)
{
	CHECK(read(fd, &(char){ 0 }, 1) >= 0);
}

static void give_cue(int fd)
{
	CHECK(write(fd, "", 1) == 1);
}

/* The heir goes on once the parent has given the cue, or is gone. */
static void leave_set_to_heir(void (*leave)(int fd, int set))
{
	int fd = open_stream(NULL), set = MUST(epoll_create1(0)), cue[2];

	MUST(watch(set, EPOLL_CTL_ADD, fd, EPOLLIN));
	load(fd);
	MUST(pipe(cue));
	pid_t heir = MUST(fork());

	if (!heir) {
		close(cue[1]);
		await_cue(cue[0]);
		CHECK(ready(set, PATIENCE / 2) == EPOLLIN);
		carry_on(fd);
		MUST(shutdown(fd, SHUT_WR));
		_exit(0);
	}
	leave(fd, set);
	give_cue(cue[1]);
	CHECK(reap(heir) == 0);
}

static void close_socket(int fd, int set)
{
	(void)set;
	close(fd);
}

static void close_set(int fd, int set)
{
	(void)fd;
	close(set);
}

static void just_exit(int fd, int set)
{
	(void)fd, (void)set;
	exit(0);
}

SCENARIO(heir_waits_in_a_set_after_the_parent_closes_the_socket)
{
	leave_set_to_heir(close_socket);
}

SCENARIO(heir_waits_in_a_set_that_the_parent_has_closed)
{
	leave_set_to_heir(close_set);
}

SCENARIO(heir_waits_in_a_set_after_the_parent_exits)
{
	leave_set_to_heir(just_exit);
}

SCENARIO(heir_waits_for_a_socket_that_the_parent_added_later)
{
	int fd = open_loaded(), set = MUST(epoll_create1(0)), cue[2];

	MUST(pipe(cue));
	pid_t heir = MUST(fork());

	if (!heir) {
		await_cue(cue[0]);
		CHECK(ready(set, 3000) == EPOLLIN);
		carry_on(fd);
		_exit(0);
	}
	MUST(watch(set, EPOLL_CTL_ADD, fd, EPOLLIN));
	give_cue(cue[1]);
	CHECK(reap(heir) == 0);
	finish(fd);
}

static void be_killed(int fd, int set)
{
	(void)fd, (void)set;
	raise(SIGKILL);
}

static void leave_set_by_dying(int unused)
{
	(void)unused;
	leave_set_to_heir(be_killed);
}

SCENARIO(heir_waits_in_a_set_after_the_parent_is_killed)
{
	if (transport_is_fabric())
		skip("on a fabric, a killed process resets its streams");
	CHECK(reap(in_child(leave_set_by_dying, -1)) != 0);
}

/* The write waits for an owner that has the stream on a link. Without one, it is the pause that sleeps. */
static void send_one(int fd)
{
	send_pattern(fd, 1);
	pause_for(500 * MILLISECOND);
}

static void fork_during_first_use(int fd, int cue)
{
	pid_t owner = getppid();

	kill(owner, SIGSTOP);
	pause_for(100 * MILLISECOND);
	pthread_t writer = in_sleeping_thread(send_one, fd);

	CHECK(reap(in_child(nothing, -1)) == 0);
	kill(owner, SIGCONT);
	join(writer);
	give_cue(cue);
	await_cue(cue);
	round_trip(fd);
}

SCENARIO(fork_during_a_first_use_loses_no_user)
{
	skip_if_sanitized();
	int fd = open_stream(NULL), cue[2];

	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, cue));
	pid_t heir = MUST(fork());

	if (!heir) {
		fork_during_first_use(fd, cue[1]);
		_exit(0);
	}
	await_cue(cue[0]);
	expect_pattern(fd, 1);
	for (uint64_t deadline = clock_now() + SECOND; clock_left(deadline);)
		round_trip(fd);
	give_cue(cue[0]);
	CHECK(reap(heir) == 0);
	finish(fd);
}

SCENARIO(heir_in_a_new_pid_namespace)
{
	skip_if_sanitized();
	int fd = open_loaded();
	pid_t heir = syscall(SYS_clone, CLONE_NEWPID | SIGCHLD, NULL, NULL, NULL, NULL);

	if (heir < 0)
		skip("no PID namespace can be made");
	if (!heir) {
		carry_on(fd);
		_exit(0);
	}
	CHECK(reap(heir) == 0);
	finish(fd);
}

static int close_and_end(void *fd)
{
	return close(*(int *)fd);
}

static void outlive_a_namesake(int unused)
{
	static _Alignas(16) char stack[1 << 16];
	int fd = open_loaded(), flags = CLONE_VM | CLONE_VFORK | CLONE_NEWPID | SIGCHLD;

	(void)unused;
	CHECK(getpid() == 1 && reap(MUST(clone(close_and_end, stack + sizeof(stack), flags, &fd))) == 0);
	carry_on(fd);
	expect_fast(fd);
	finish(fd);
}

SCENARIO(vfork_child_has_the_same_id_as_its_parent)
{
	skip_if_sanitized();
	if (unshare(CLONE_NEWPID))
		skip("no PID namespace can be made");
	CHECK(reap(in_child(outlive_a_namesake, -1)) == 0);
}

static _Atomic bool upgraded;

static void *fork_until_upgraded(void *unused)
{
	while (!upgraded)
		CHECK(reap(in_child(nothing, -1)) == 0);
	return unused;
}

/* On a fabric, the first upgrade loads libfabric. */
SCENARIO(forks_while_the_first_stream_upgrades)
{
	skip_if_sanitized();
	int fd = open_cold(NULL);
	pthread_t forker;

	CHECK(pthread_create(&forker, NULL, fork_until_upgraded, NULL) == 0);
	expect_fast(fd);
	upgraded = true;
	join(forker);
	finish(fd);
}
