/* A stream that has been in other hands leaves the kernel again once they have let go, and never before. */
#include <spawn.h>

#include "tests/scenarios/scenario.h"

/* NOLINTBEGIN(cert-env33-c): the shell is the point */

/* The numbers that the shell commands use. */
enum { CUE = 8, LENT = 9 };

#define WRITE_LATE "read cue <&8; printf late >&9"

static void need_library_in_programs(void)
{
	if (getenv("STATIC_SHELL"))
		skip("the programs that it starts cannot load the library");
}

static int cue_writer;

static void move_to(int fd, int number)
{
	MUST(dup2(fd, number));
	close(fd);
}

static void make_cue(void)
{
	int ends[2];

	MUST(pipe2(ends, O_CLOEXEC));
	cue_writer = MUST(fcntl(ends[1], F_DUPFD_CLOEXEC, 20));
	close(ends[1]);
	move_to(ends[0], CUE);
}

static void give_cue(void)
{
	CHECK(write(cue_writer, "\n", 1) == 1);
}

static void await_cue(void)
{
	CHECK(read(CUE, &(char){ 0 }, 1) == 1);
}

static void open_lent(void)
{
	move_to(open_stream(NULL), LENT);
	make_cue();
}

static pid_t spawn_shell(const char *command, char *const environment[])
{
	pid_t child;

	CHECK(posix_spawnp(&child, "sh", NULL, NULL, (char *[]){ "sh", "-c", (char *)command, NULL }, environment) ==
	      0);
	return child;
}

/* Busy for longer than the first two back-offs, with every byte counted by the kernel. */
static void expect_slow(int fd, enum reason reason)
{
	uint64_t deadline = clock_now() + 400 * MILLISECOND;

	for (int trips = 0; is_preloaded() && (trips < 1000 || clock_left(deadline)); trips++) {
		uint64_t before = kernel_received(fd);

		round_trip(fd);
		CHECK(kernel_received(fd) > before);
	}
	CHECK(!is_preloaded() || reason_of(fd) == reason);
}

static void expect_late_write(int fd, enum reason reason)
{
	char text[4];

	expect_slow(fd, reason);
	give_cue();
	CHECK(recv(fd, text, sizeof text, MSG_WAITALL) == sizeof text && memcmp(text, "late", sizeof text) == 0);
	round_trip(fd);
}

static void finish_fast(int fd)
{
	expect_fast(fd);
	finish(fd);
}

SCENARIO(stream_is_fast_after_system_and_popen)
{
	skip_if_sanitized();
	need_library_in_programs();
	open_lent();
	CHECK(system("/bin/true; env true | cat; exec true") == 0);
	expect_fast(LENT);
	CHECK(pclose(popen("/bin/true", "r")) == 0);
	finish_fast(LENT);
}

SCENARIO(stream_is_fast_after_a_child_that_read_it)
{
	pid_t child;

	open_lent();
	load(LENT);
	CHECK(posix_spawn(&child, program, NULL, NULL, (char *[]){ program, "carry-on", "9", NULL }, environ) == 0);
	CHECK(reap(child) == 0);
	finish_fast(LENT);
}

SCENARIO(stream_is_fast_after_a_failed_spawn)
{
	skip_if_sanitized();
	open_lent();
	CHECK(posix_spawn(&(pid_t){ 0 }, "/nowhere", NULL, NULL, (char *[]){ "nowhere", NULL }, environ) == ENOENT);
	finish_fast(LENT);
}

SCENARIO(stream_is_fast_beside_a_child_that_closed_it)
{
	skip_if_sanitized();
	need_library_in_programs();
	open_lent();
	pid_t child = spawn_shell("exec 9>&-; read cue <&8", environ);

	expect_fast(LENT);
	give_cue();
	CHECK(reap(child) == 0);
	finish(LENT);
}

SCENARIO(one_of_two_children_keeps_the_stream_and_writes_later)
{
	skip_if_sanitized();
	open_lent();
	pid_t keeper = spawn_shell("exec 7>&9 9>&-; read cue <&8; printf late >&7", environ);

	CHECK(reap(spawn_shell("exit", environ)) == 0);
	expect_late_write(LENT, REASON_EXEC);
	CHECK(reap(keeper) == 0);
	finish(LENT);
}

/* A program finds what it has inherited in another way when its table of descriptors is large. */
SCENARIO(child_keeps_a_copy_at_a_high_number)
{
	skip_if_sanitized();
	for (int number = 255; number <= 257; number++) {
		open_lent();
		MUST(dup2(LENT, number));

		pid_t child = spawn_shell("exec 9>&-; read cue <&8", environ);

		close(number);
		expect_slow(LENT, REASON_EXEC);
		give_cue();
		CHECK(reap(child) == 0);
		finish(LENT);
	}
}

static void expect_daemon_to_write_later(const char *command, char *const environment[])
{
	skip_if_sanitized();
	open_lent();
	CHECK(reap(spawn_shell(command, environment)) == 0);
	expect_late_write(LENT, REASON_EXEC);
	finish(LENT);
}

SCENARIO(child_leaves_the_stream_to_a_daemon)
{
	expect_daemon_to_write_later("(" WRITE_LATE ") &", environ);
}

SCENARIO(child_leaves_the_stream_to_a_daemon_without_the_library)
{
	expect_daemon_to_write_later("env -i /bin/sh -c '(" WRITE_LATE ") &'", environ);
}

SCENARIO(child_without_the_library_leaves_a_daemon_and_becomes_one_with_it)
{
	char library[4096];

	snprintf(library, sizeof library, "LIBRARY=%s", getenv("LD_PRELOAD") ?: "");
	expect_daemon_to_write_later("(" WRITE_LATE ") & LD_PRELOAD=$LIBRARY exec sh -c exit",
				     (char *[]){ library, NULL });
}

static void outlast_lender(int fd)
{
	await_sleep(getppid());
	expect_late_write(fd, REASON_EXEC);
}

SCENARIO(lender_forks_while_its_child_keeps_the_stream)
{
	skip_if_sanitized();
	open_lent();
	pid_t keeper = spawn_shell(WRITE_LATE, environ), user = in_child(outlast_lender, LENT);

	close(LENT);
	CHECK(reap(user) == 0 && reap(keeper) == 0 && reap(peer) == 0);
}

static void receive_and_go_fast(int channel)
{
	int fd = receive_descriptor(channel);

	carry_on(fd);
	expect_fast(fd);
}

static void receive_and_stay_slow(int channel)
{
	int fd = receive_descriptor(channel);

	carry_on(fd);
	expect_slow(fd, REASON_PASSED);
}

static void receive_beside_a_writer(int channel)
{
	expect_late_write(receive_descriptor(channel), REASON_PASSED);
}

static void pass_and_close(stream_function *function)
{
	pid_t receiver;
	int channel = start_receiver(function, &receiver), fd = open_loaded();

	send_descriptor(channel, fd);
	close(fd);
	CHECK(reap(receiver) == 0 && reap(peer) == 0);
}

SCENARIO(stream_is_fast_once_its_sender_has_closed_it)
{
	pass_and_close(receive_and_go_fast);
}

SCENARIO(stream_comes_back_to_a_number_that_epoll_watches)
{
	int ends[2], set = MUST(epoll_create1(0)), fd = open_stream(NULL);

	MUST(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){ .events = EPOLLIN }));
	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	send_descriptor(ends[0], fd);
	move_to(receive_descriptor(ends[1]), fd);
	expect_slow(fd, REASON_PASSED);
	CHECK(write(fd, "x", 1) == 1 && epoll_wait(set, &(struct epoll_event){ 0 }, 1, 10000) == 1);
	CHECK(read(fd, &(char){ 0 }, 1) == 1);
	finish(fd);
}

static void peek_and_stay_slow(int channel)
{
	char control[CMSG_SPACE(sizeof(int))];
	struct iovec byte = { &(char){ 0 }, 1 };
	struct msghdr message = {
		.msg_iov = &byte, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control
	};

	MUST(recvmsg(channel, &message, MSG_PEEK));
	receive_and_stay_slow(channel);
}

SCENARIO(receiver_gets_two_copies_by_a_peek)
{
	pass_and_close(peek_and_stay_slow);
}

/* Inline system calls stand for a program without the library. */
static void relay_unseen(int channel)
{
	pid_t receiver;
	int onward = start_receiver(receive_and_stay_slow, &receiver);
	char control[CMSG_SPACE(sizeof(int))];
	struct iovec byte = { &(char){ 0 }, 1 };
	struct msghdr message = {
		.msg_iov = &byte, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control
	};

	CHECK(sys(recvmsg, channel, &message, 0) == 1 && sys(sendmsg, onward, &message, 0) == 1);
	CHECK(reap(receiver) == 0);
}

SCENARIO(relay_without_the_library_keeps_a_copy)
{
	pass_and_close(relay_unseen);
}

static void write_late(int fd)
{
	await_cue();
	CHECK(write(fd, "late", 4) == 4);
}

static void receive_and_write_late(int channel)
{
	write_late(receive_descriptor(channel));
}

static void keep_a_copy(int fd)
{
	int copy = MUST(dup(fd));

	close(fd);
	write_late(copy);
	close(copy);
}

static void leave_to_a_child(int fd)
{
	pid_t child = in_child(write_late, fd);

	close(fd);
	CHECK(reap(child) == 0);
}

static void pass_and_then(stream_function *keep)
{
	pid_t receiver;

	make_cue();
	int channel = start_receiver(receive_beside_a_writer, &receiver), fd = open_stream(NULL);

	send_descriptor(channel, fd);
	keep(fd);
	CHECK(reap(receiver) == 0 && reap(peer) == 0);
}

SCENARIO(sender_keeps_a_copy_and_writes_later)
{
	pass_and_then(keep_a_copy);
}

SCENARIO(sender_leaves_a_copy_to_its_child)
{
	pass_and_then(leave_to_a_child);
}

SCENARIO(sender_passes_the_stream_twice)
{
	pid_t writer, receiver;

	make_cue();
	int first = start_receiver(receive_beside_a_writer, &receiver);
	int second = start_receiver(receive_and_write_late, &writer), fd = open_stream(NULL);

	send_descriptor(first, fd);
	send_descriptor(second, fd);
	close(fd);
	CHECK(reap(receiver) == 0 && reap(writer) == 0 && reap(peer) == 0);
}

SCENARIO(child_passes_the_stream_on_and_ends)
{
	pid_t writer;
	char command[256];

	skip_if_sanitized();
	need_library_in_programs();
	make_cue();
	int channel = start_receiver(receive_and_write_late, &writer);

	move_to(open_stream(NULL), LENT);
	snprintf(command, sizeof command,
		 "exec python3 -c 'import socket; socket.send_fds(socket.socket(fileno=%d), [b\"x\"], [9])'", channel);
	CHECK(system(command) == 0);
	expect_late_write(LENT, REASON_EXEC);
	CHECK(reap(writer) == 0);
	finish(LENT);
}

/* NOLINTEND(cert-env33-c) */
