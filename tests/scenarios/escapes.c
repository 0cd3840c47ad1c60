/* Ways in which a stream leaves the sight of libc's socket calls: stdio, raw system calls, AIO, descriptor passing. */
#include <aio.h>
#include <dlfcn.h>
#include <linux/aio_abi.h>
#include <linux/io_uring.h>
#include <spawn.h>
#include <sys/uio.h>

#include "tests/scenarios/scenario.h"

static uint8_t bytes[LOAD];

static void expect_load_in_file(FILE *file)
{
	CHECK(fread(bytes, 1, LOAD, file) == LOAD && memcmp(bytes, pattern_at(0), LOAD) == 0);
}

static void expect_text(int fd, const char *text)
{
	ssize_t length = strlen(text);

	CHECK(recv(fd, bytes, length, MSG_WAITALL) == length && memcmp(bytes, text, length) == 0);
}

SCENARIO(stream_becomes_standard_input_in_every_way)
{
	setvbuf(stdin, NULL, _IOFBF, 4096);
	for (int way = 0; way < 4; way++) {
		int fd = open_loaded();

		close(STDIN_FILENO);
		CHECK((way == 0	  ? dup(fd)
		       : way == 1 ? dup2(fd, 0)
		       : way == 2 ? dup3(fd, 0, 0)
				  : fcntl(fd, F_DUPFD, 0)) == 0);
		expect_load_in_file(stdin);
		finish(fd);
	}
}

SCENARIO(stream_is_born_as_standard_input)
{
	uint16_t port;
	int listener = listen_on(FAMILY_IPV4, &port);

	if (!(peer = MUST(fork())))
		_exit(echo(answer(listener)));
	close(STDIN_FILENO);
	CHECK(dial(FAMILY_IPV4, port) == STDIN_FILENO);
	for (int i = 0; i < 2000; i++)
		round_trip(STDIN_FILENO);
	load(STDIN_FILENO);
	expect_load_in_file(stdin);
	finish(STDIN_FILENO);
}

static void print_and_exit(int fd)
{
	MUST(write(fd, "raw ", 4));
	MUST(dup2(fd, STDOUT_FILENO));
	printf("flushed by exit");
	exit(0);
}

SCENARIO(exit_flushes_stdio_after_earlier_writes)
{
	int fd = open_stream(print_and_exit);

	expect_text(fd, "raw flushed by exit");
	finish(fd);
}

SCENARIO(dprintf_keeps_its_place_among_writes)
{
	int fd = open_stream(NULL);

	CHECK(write(fd, "a", 1) == 1 && (dprintf)(fd, "%d", 1) == 1 && write(fd, "b", 1) == 1);
	CHECK(__dprintf_chk(fd, 1, "%d", 2) == 1 && write(fd, "c", 1) == 1);
	expect_text(fd, "a1b2c");
	finish(fd);
}

SCENARIO(number_closed_by_fclose_is_reused)
{
	int fd = open_loaded(), keep = MUST(dup(fd)), ends[2];
	FILE *file = fdopen(fd, "r");

	expect_load_in_file(file);
	CHECK(fclose(file) == 0);
	MUST(pipe(ends));
	CHECK(ends[0] == fd || ends[1] == fd);
	MUST(write(ends[1], pattern_at(0), 100));
	expect_pattern(ends[0], 100);
	round_trip(keep);
	finish(keep);
}

SCENARIO(syscall_moves_bytes_and_waits)
{
	int fd = open_loaded(), set = MUST(syscall(SYS_epoll_create1, 0)), queued;
	struct epoll_event event = { EPOLLIN, { 0 } };
	struct iovec piece = { bytes + 100, 100 };

	CHECK(syscall(SYS_ioctl, fd, FIONREAD, &queued) == 0 && queued == LOAD);
	CHECK(syscall(SYS_ppoll, &(struct pollfd){ fd, POLLIN, 0 }, 1, NULL, NULL, 8) == 1);
	MUST(syscall(SYS_epoll_ctl, set, EPOLL_CTL_ADD, fd, &event));
	CHECK(syscall(SYS_epoll_pwait, set, &event, 1, -1, NULL, 8) == 1);
	CHECK(syscall(SYS_read, fd, bytes, 100) == 100 && syscall(SYS_readv, fd, &piece, 1) == 100);
	CHECK(syscall(SYS_recvfrom, fd, bytes + 200, LOAD - 200, MSG_WAITALL, NULL, NULL) == LOAD - 200);
	CHECK(memcmp(bytes, pattern_at(0), LOAD) == 0);
	CHECK(write(fd, bytes, 100) == 100 && syscall(SYS_writev, fd, &piece, 1) == 100);
	CHECK(syscall(SYS_sendto, fd, bytes + 200, 100, 0, NULL, 0) == 100 && write(fd, bytes + 300, 100) == 100);
	MUST(syscall(SYS_shutdown, fd, SHUT_WR));
	expect_pattern(fd, 400);
	expect_end(fd);
}

SCENARIO(syscall_copies_flags_and_closes)
{
	int fd = open_loaded(), copy = MUST(syscall(SYS_dup, fd));

	MUST(syscall(SYS_close, fd));
	FAILS(write(fd, "", 1), EBADF);
	MUST(syscall(SYS_dup3, copy, 30, 0));
	MUST(syscall(SYS_close_range, copy, copy, 0));
	carry_on(30);
	MUST(syscall(SYS_fcntl, 30, F_SETFL, O_NONBLOCK));
	FAILS(read(30, bytes, 1), EAGAIN);
	MUST(syscall(SYS_close, 30));
	CHECK(reap(peer) == 0);
}

/* A program must expect ENOSYS here, and then does without. */
SCENARIO(io_uring_reads_the_stream_or_is_refused)
{
	struct io_uring_params layout = { 0 };
	int fd = open_loaded(), ring = syscall(SYS_io_uring_setup, 1, &layout);

	if (ring < 0) {
		CHECK(errno == ENOSYS || errno == EPERM);
		carry_on(fd);
		return finish(fd);
	}
	char *queues = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
	struct io_uring_sqe *entry = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);

	CHECK(queues != MAP_FAILED && entry != MAP_FAILED);
	*entry = (struct io_uring_sqe){ IORING_OP_RECV, .fd = fd, .addr = (uintptr_t)bytes, .len = LOAD,
					.msg_flags = MSG_WAITALL };
	++*(_Atomic uint32_t *)(queues + layout.sq_off.tail);
	CHECK(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0) == 1);
	CHECK(((struct io_uring_cqe *)(queues + layout.cq_off.cqes))->res == LOAD);
	CHECK(memcmp(bytes, pattern_at(0), LOAD) == 0);
	finish(fd);
}

SCENARIO(kernel_aio_reads_the_stream)
{
	int fd = open_loaded();
	struct iocb request = { .aio_fildes = fd, .aio_buf = (uintptr_t)bytes, .aio_nbytes = LOAD };
	aio_context_t context = 0;
	struct io_event event;

	if (syscall(SYS_io_setup, 1, &context))
		skip("the kernel has no AIO");
	CHECK(syscall(SYS_io_submit, context, 1, &(struct iocb *){ &request }) == 1);
	CHECK(syscall(SYS_io_getevents, context, 1, 1, &event, NULL) == 1 && event.res == LOAD);
	CHECK(memcmp(bytes, pattern_at(0), LOAD) == 0);
	finish(fd);
}

SCENARIO(posix_aio_reads_and_writes_the_stream)
{
	skip_if_sanitized();
	for (int way = 0; way < 3; way++) {
		int fd = open_loaded();
		struct aiocb request = {
			.aio_fildes = fd, .aio_buf = bytes, .aio_nbytes = LOAD, .aio_lio_opcode = LIO_READ
		};
		struct aiocb *list[] = { &request };

		MUST(way == 0	? aio_read(&request)
		     : way == 1 ? lio_listio(LIO_WAIT, list, 1, NULL)
				: aio_write(&request));
		EVENTUALLY(aio_error(&request) != EINPROGRESS);
		CHECK(aio_return(&request) == LOAD && memcmp(bytes, pattern_at(0), LOAD) == 0);
		for (int i = 0; way == 2 && i < 2; i++)
			expect_pattern(fd, LOAD);
		finish(fd);
	}
}

static void receive_and_carry_on(int channel)
{
	carry_on(receive_descriptor(channel));
}

SCENARIO(stream_is_passed_to_a_running_process)
{
	pid_t receiver;
	int channel = start_receiver(receive_and_carry_on, &receiver), fd = open_loaded();

	send_descriptor(channel, fd);
	CHECK(reap(receiver) == 0);
	round_trip(fd);
	finish(fd);
}

static void receive_and_wait(int channel)
{
	CHECK(ready(receive_descriptor(channel), PATIENCE) == EPOLLIN);
}

SCENARIO(epoll_set_is_passed_to_a_running_process)
{
	pid_t receiver;
	int channel = start_receiver(receive_and_wait, &receiver), fd = open_loaded(), set = MUST(epoll_create1(0));

	MUST(watch(set, EPOLL_CTL_ADD, fd, EPOLLIN));
	send_descriptor(channel, set);
	CHECK(reap(receiver) == 0);
	carry_on(fd);
	finish(fd);
}

SCENARIO(stream_is_copied_by_pidfd_getfd)
{
	int fd = open_loaded(), copy = syscall(SYS_pidfd_getfd, syscall(SYS_pidfd_open, getpid(), 0), fd, 0);

	if (copy < 0)
		skip("the kernel refuses pidfd_getfd");
	carry_on(copy);
	finish(fd);
}

static void spawn_heir_by(const char *function)
{
	typeof(posix_spawn) *spawn = dlsym(dlopen("libc.so.6", RTLD_LAZY), function);
	char number[16];
	siginfo_t end;
	int pidfd;

	if (!spawn)
		skip("it needs glibc 2.39");
	int fd = open_loaded();

	snprintf(number, sizeof(number), "%d", fd);
	MUST(fcntl(fd, F_SETFD, 0));
	CHECK(spawn(&pidfd, program, NULL, NULL, (char *[]){ "scenarios", "carry-on", number, NULL },
		    (char *[]){ NULL }) == 0);
	MUST(waitid(P_ALL, 0, &end, WEXITED));
	CHECK(end.si_pid != peer && end.si_code == CLD_EXITED && end.si_status == 0);
	finish(fd);
}

SCENARIO(pidfd_spawn_leaves_the_stream_to_a_child)
{
	spawn_heir_by("pidfd_spawn");
}

SCENARIO(pidfd_spawnp_leaves_the_stream_to_a_child)
{
	spawn_heir_by("pidfd_spawnp");
}
