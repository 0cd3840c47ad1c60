/* Streams that meet fork, exec and exit. */
#include <pty.h>
#include <spawn.h>

#include "tests/scenarios/scenario.h"

/* NOLINTBEGIN(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork): real programs do all this */

#define INHERITED 9
#define CARRY_ON program, "carry-on", "9", NULL

static char *const carry_on_arguments[] = { CARRY_ON }, *const no_environment[] = { NULL };

static int open_inheritable(void)
{
	int fd = open_loaded();

	MUST(dup2(fd, INHERITED));
	close(fd);
	return INHERITED;
}

static void finish_after(pid_t child, int fd)
{
	CHECK(reap(child) == 0);
	round_trip(fd);
	finish(fd);
}

SCENARIO(daemon_goes_on_with_the_stream)
{
	int fd = open_loaded();

	MUST(daemon(1, 1));
	carry_on(fd);
	MUST(shutdown(fd, SHUT_WR));
	expect_end(fd);
}

SCENARIO(grandchild_uses_the_stream)
{
	int fd = open_loaded();
	pid_t child = MUST(fork());

	if (!child)
		_exit(reap(in_child(carry_on, fd)));
	finish_after(child, fd);
}

SCENARIO(child_of_a_fork_without_handlers_uses_the_stream)
{
	skip_if_sanitized();
	for (int way = 0; way < 2; way++) {
		int fd = open_loaded();
		pid_t child = MUST(way ? _Fork() : syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0));

		if (!child) {
			carry_on(fd);
			_exit(0);
		}
		finish_after(child, fd);
	}
}

static int carry_on_in_clone(void *fd)
{
	carry_on(*(int *)fd);
	return 0;
}

SCENARIO(child_of_clone_uses_the_stream)
{
	static _Alignas(16) char stack[1 << 18];

	skip_if_sanitized();
	int fd = open_loaded();

	finish_after(MUST(clone(carry_on_in_clone, stack + sizeof(stack), SIGCHLD, &fd)), fd);
}

SCENARIO(child_of_forkpty_uses_the_stream)
{
	int fd = open_loaded(), terminal;
	pid_t child = forkpty(&terminal, NULL, NULL, NULL);

	if (child < 0)
		skip("there are no terminals");
	if (!child) {
		carry_on(fd);
		_exit(0);
	}
	finish_after(child, fd);
}

static void wait_for_a_signal(int fd)
{
	(void)fd;
	pause();
}

SCENARIO(child_that_holds_the_stream_leaves_it_fast_and_open)
{
	int fd = open_stream(NULL);
	pid_t holder = in_child(wait_for_a_signal, fd);

	expect_fast(fd);
	close(fd);
	pause_for(20 * MILLISECOND);
	CHECK(waitpid(peer, NULL, WNOHANG) == 0);
	kill(holder, SIGKILL);
	CHECK(reap(holder) == 128 + SIGKILL && reap(peer) == 0);
}

SCENARIO(child_finds_the_bytes_of_a_parent_that_closed)
{
	int fd = open_loaded(), cue[2];
	char byte;

	MUST(pipe(cue));
	pid_t child = MUST(fork());

	if (!child) {
		MUST(read(cue[0], &byte, 1));
		carry_on(fd);
		_exit(0);
	}
	close(fd);
	MUST(write(cue[1], "", 1));
	CHECK(reap(child) == 0 && reap(peer) == 0);
}

static void send_load(int fd)
{
	send_pattern(fd, LOAD);
}

SCENARIO(child_writes_while_a_parents_thread_sleeps_in_read)
{
	int fd = open_stream(NULL);
	pthread_t reader = in_sleeping_thread(expect_load, fd);
	pid_t child = in_child(send_load, fd);

	join(reader);
	finish_after(child, fd);
}

static _Atomic bool enough;

static void *keep_talking(void *fd)
{
	while (!enough)
		round_trip(*(int *)fd);
	return NULL;
}

SCENARIO(forks_while_another_thread_is_in_calls)
{
	int fd = open_stream(NULL);
	pthread_t thread;

	CHECK(pthread_create(&thread, NULL, keep_talking, &fd) == 0);
	for (int i = 0; i < 30; i++)
		CHECK(reap(in_child(close_plainly, fd)) == 0);
	enough = true;
	join(thread);
	expect_fast(fd);
	finish(fd);
}

SCENARIO(vfork_child_changes_only_its_own_descriptors)
{
	int fd = open_loaded();
	pid_t child = vfork();

	if (!child) {
		dup2(STDERR_FILENO, fd);
		close_range(3, ~0U, 0);
		execve("/bin/true", (char *[]){ "true", NULL }, no_environment);
		_exit(1);
	}
	CHECK(reap(child) == 0);
	carry_on(fd);
	expect_fast(fd);
	finish(fd);
}

SCENARIO(vfork_child_passes_the_stream_to_a_program)
{
	int fd = open_loaded();
	pid_t child = vfork();

	if (!child) {
		dup2(fd, INHERITED);
		close_range(3, INHERITED - 1, 0);
		execve(program, carry_on_arguments, no_environment);
		_exit(1);
	}
	finish_after(child, fd);
}

/* NOLINTEND(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork) */

enum { EXEC_WAYS = 10 };

static void exec_by(int way)
{
	switch (way) {
	case 0:
		execl(program, CARRY_ON);
		break;
	case 1:
		execlp(program, CARRY_ON);
		break;
	case 2:
		execle(program, CARRY_ON, no_environment);
		break;
	case 3:
		execv(program, carry_on_arguments);
		break;
	case 4:
		execvp(program, carry_on_arguments);
		break;
	case 5:
		execvpe(program, carry_on_arguments, no_environment);
		break;
	case 6:
		execve(program, carry_on_arguments, no_environment);
		break;
	case 7:
		fexecve(open(program, O_RDONLY), carry_on_arguments, no_environment);
		break;
	case 8:
		execveat(AT_FDCWD, program, carry_on_arguments, no_environment, 0);
		break;
	default:
		syscall(SYS_execve, program, carry_on_arguments, no_environment);
	}
	fail("exec number %d: %m", way);
}

static void open_and_exec(int way)
{
	open_inheritable();
	exec_by(way);
}

SCENARIO(every_exec_in_place)
{
	for (int way = 0; way < EXEC_WAYS; way++)
		CHECK(reap(in_child(open_and_exec, way)) == 0);
}

SCENARIO(exec_in_a_forked_child)
{
	int fd = open_inheritable();

	finish_after(in_child(exec_by, 6), fd);
}

SCENARIO(failed_exec_changes_nothing)
{
	for (int inheritable = 0; inheritable < 2; inheritable++) {
		int fd = inheritable ? open_inheritable() : open_loaded();

		FAILS(execv("/nonexistent", carry_on_arguments), ENOENT);
		carry_on(fd);
		finish(fd);
	}
}

SCENARIO(posix_spawnp_inherits)
{
	int fd = open_inheritable();
	pid_t child;

	CHECK(posix_spawnp(&child, program, NULL, NULL, carry_on_arguments, environ) == 0);
	finish_after(child, fd);
}

SCENARIO(posix_spawn_copies_a_close_on_exec_stream)
{
	posix_spawn_file_actions_t actions;
	int fd = open_loaded();
	pid_t child;

	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_adddup2(&actions, fd, INHERITED);
	CHECK(posix_spawn(&child, program, &actions, NULL, carry_on_arguments, no_environment) == 0);
	finish_after(child, fd);
}

SCENARIO(system_and_popen_inherit)
{
	MUST(setenv("PROGRAM", program, 1));
	for (int way = 0; way < 2; way++) {
		const char *command = "\"$PROGRAM\" carry-on 9";
		int fd = open_inheritable();

		CHECK((way ? system(command) : pclose(popen(command, "r"))) == 0);
		round_trip(fd);
		finish(fd);
	}
}

SCENARIO(helpers_leave_a_close_on_exec_stream_fast)
{
	int fd = open_stream(NULL);

	CHECK(system("true") == 0 && pclose(popen("true", "r")) == 0);
	expect_fast(fd);
	finish(fd);
}

static int parting_way;

static void send_and_part(int fd)
{
	send_pattern(fd, LOAD);
	switch (parting_way) {
	case 0:
		exit(0);
	case 1:
		_Exit(0);
	case 2:
		quick_exit(0);
	case 3:
		syscall(SYS_exit_group, 0);
		break;
	default:
		execl("/bin/true", "true", NULL);
	}
	fail("still here");
}

SCENARIO(bytes_outlive_every_way_to_leave)
{
	for (parting_way = 0; parting_way < 5; parting_way++) {
		int fd = open_stream(send_and_part);

		CHECK(reap(peer) == 0);
		expect_pattern(fd, LOAD);
		expect_end(fd);
		close(fd);
	}
}

#ifdef __GLIBC__

static int early_stream = -1;

static void say_last_words(int status, void *argument)
{
	(void)status;
	(void)argument;
	carry_on(early_stream);
	finish(early_stream);
}

/* This runs before every library's constructor, and so its exit handler runs after every destructor. */
static void begin_early(int count, char **arguments, char **environment)
{
	(void)environment;
	if (count != 3 || strcmp(arguments[1], "--one") != 0 || !strstr(arguments[2], "before_constructors"))
		return;
	skip_if_sanitized();
	early_stream = open_cold(NULL);
	CHECK(write(early_stream, "!", 1) == 1 && poll(&(struct pollfd){ early_stream, POLLIN, 0 }, 1, -1) == 1);
	CHECK(read(early_stream, &(char){ 0 }, 1) == 1);
	on_exit(say_last_words, NULL);
}

__attribute__((section(".preinit_array"), used)) static void (*const early)(int, char **, char **) = begin_early;

SCENARIO(calls_before_constructors_and_after_destructors)
{
	round_trip(early_stream);
	finish(early_stream);
	early_stream = open_loaded();
}

#endif

SCENARIO(settings_outlive_the_environment)
{
	for (char **entry = environ; *entry; entry++)
		memset(*entry, 'x', strlen(*entry));
	clearenv();
	finish(open_stream(NULL));
}
