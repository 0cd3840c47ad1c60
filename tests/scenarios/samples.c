#include "tests/scenarios/samples.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <spawn.h>

enum { MOST_SAMPLES = 64, TASTE = 1000, HEIRS_FD = 9 };

static pid_t samples[MOST_SAMPLES];

void start_samples(void (*sample)(int number), int count)
{
	CHECK(count <= MOST_SAMPLES);
	MUST(prctl(PR_SET_CHILD_SUBREAPER, 1));
	for (int i = 0; i < count; i++)
		samples[i] = in_child(sample, i);
}

void await_samples(void)
{
	int status, failed = 0;

	for (pid_t child; (child = wait(&status)) > 0; failed |= status)
		for (int i = 0; status && i < MOST_SAMPLES; i++)
			if (samples[i] == child)
				fail("sample %d: status %#x", i, status);
	CHECK(!failed);
}

void side_by_side(void (*sample)(int number), int count)
{
	start_samples(sample, count);
	await_samples();
}

bool is_on_fabric(void)
{
	return is_preloaded() && transport_is_fabric();
}

uint64_t fill(int fd)
{
	uint64_t total = 0;

	for (ssize_t sent; (sent = send(fd, pattern_at(total), 4096, MSG_DONTWAIT)) > 0;)
		total += sent;
	CHECK(errno == EAGAIN);
	return total;
}

_Atomic uint32_t *promised;

void read_what_is_promised(int fd)
{
	CHECK(word_await(promised, 1, NEVER));
	expect_range(fd, 0, *promised);
	echo(fd);
}

int open_to_late_reader(void)
{
	promised = shared_new(sizeof *promised, NULL);
	return open_stream(read_what_is_promised);
}

void expect_timeout(int fd, enum wait_way way, short events)
{
	struct waiter waiter = waiter_open(way, fd, events);
	uint8_t byte;
	ssize_t result;

	do {
		CHECK(waiter_wait(&waiter, PATIENCE));
		result = events == POLLOUT ? write_by(BY_SEND, fd, 0, 4096) : read(fd, &byte, 1);
	} while (events == POLLOUT && result > 0);
	FAILS(result, ETIMEDOUT);
	CHECK(poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, 1000) == 1);
	expect_end(fd);
	FAILS(send(fd, "", 1, MSG_NOSIGNAL), EPIPE);
}

void deny(unsigned number, unsigned flags)
{
	struct sock_filter code[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ, number, 0, 1),
		BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
	};

	CHECK(sys(prctl, PR_SET_NO_NEW_PRIVS, 1) == 0);
	CHECK(sys(seccomp, SECCOMP_SET_MODE_FILTER, flags, (&(struct sock_fprog){ ARRAY_LENGTH(code), code })) == 0);
}

/* A program without the library, which copies the stream to a pipe. It is content with a reset at the end. */
static char *const copier[] = { "sh", "-c", "cat <&9 >&8 2>/dev/null; :", NULL };
static char *const bare_environment[] = { "PATH=/usr/bin:/bin", NULL };

static int prepare_copier(int fd)
{
	int ends[2];

	MUST(pipe2(ends, O_CLOEXEC));
	CHECK(most(fd, most(ends[0], ends[1])) < HEIRS_FD - 1);
	MUST(dup2(fd, HEIRS_FD));
	MUST(dup2(ends[1], HEIRS_FD - 1));
	close(ends[1]);
	return ends[0];
}

static int leave_to_copier(int source)
{
	close(HEIRS_FD);
	close(HEIRS_FD - 1);
	return source;
}

static int by_spawn(int fd)
{
	int source = prepare_copier(fd);

	CHECK(posix_spawn(&(pid_t){ 0 }, "/bin/sh", NULL, NULL, copier, bare_environment) == 0);
	return leave_to_copier(source);
}

static int by_system(int fd)
{
	int source = prepare_copier(fd);

	CHECK(system("unset LD_PRELOAD; { cat <&9 >&8 2>/dev/null; :; } &") == 0); /* NOLINT(cert-env33-c) */
	return leave_to_copier(source);
}

static void exec_copier(void)
{
	execve("/bin/sh", copier, bare_environment);
	_exit(1);
}

static void vfork_copier(void)
{
	if (!vfork()) /* NOLINT(clang-analyzer-security.insecureAPI.vfork) */
		exec_copier(); /* NOLINT(clang-analyzer-unix.Vfork) */
}

static int by_vfork(int fd)
{
	int source = prepare_copier(fd);

	vfork_copier();
	return leave_to_copier(source);
}

/* The owner becomes the copier, and its child returns when it has. */
static int by_exec(int fd)
{
	int source = prepare_copier(fd), ends[2];

	MUST(pipe2(ends, O_CLOEXEC));
	if (MUST(fork()))
		exec_copier();
	close(ends[1]);
	expect_end(ends[0]);
	return leave_to_copier(source);
}

static int by_passing(int fd)
{
	int channel[2];

	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
	send_descriptor(channel[0], fd);
	return receive_descriptor(channel[1]);
}

static int by_fdopen(int fd)
{
	static FILE *file;

	CHECK((file = fdopen(fd, "r")));
	return fd;
}

static int by_becoming_standard_input(int fd)
{
	return MUST(dup2(fd, STDIN_FILENO));
}

static int by_rare_option(int fd)
{
	set_option(fd, SOL_SOCKET, SO_RCVLOWAT, 2);
	return fd;
}

static int by_nested_epoll(int fd)
{
	int inner = MUST(epoll_create1(0)), outer = MUST(epoll_create1(0));

	MUST(watch(inner, EPOLL_CTL_ADD, fd, EPOLLIN));
	MUST(watch(outer, EPOLL_CTL_ADD, inner, EPOLLIN));
	/* The bytes of a peer that is only silent reach the kernel when it goes on. */
	if (kernel_state(fd) != TCP_ESTABLISHED)
		CHECK(ready(outer, PATIENCE) == EPOLLIN && ready(inner, 0) & EPOLLIN);
	return fd;
}

static int by_heir(int fd)
{
	pid_t heir = MUST(fork());

	if (heir)
		_exit(reap(heir));
	return fd;
}

static int by_daemon(int fd)
{
	MUST(daemon(true, true));
	return fd;
}

static int by_seccomp(int fd)
{
	struct sock_filter allow = BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW);

	MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ 1, &allow }));
	return fd;
}

/* Refused or not, the call has the library stop its thread. */
static int by_setuid(int fd)
{
	CHECK(setuid(NOBODY) == 0 || errno == EPERM || errno == EINVAL);
	return fd;
}

/* EINVAL would mean that the process still has a second thread. */
static int by_unshare(int fd)
{
	CHECK(unshare(CLONE_NEWUSER) == 0 || errno != EINVAL || SANITIZED);
	return fd;
}

static int by_taking_hidden_numbers(int fd)
{
	struct rlimit limit;

	MUST(getrlimit(RLIMIT_NOFILE, &limit));
	int top = least(limit.rlim_cur, 32768);

	for (int number = top - top / 8; number < top; number++)
		MUST(close(MUST(dup2(STDERR_FILENO, number))));
	return fd;
}

const struct way_out ways_out[WAYS_OUT] = {
	{ "spawn", .take = by_spawn },
	{ "system", .take = by_system },
	{ "vfork", .take = by_vfork },
	{ "exec", .take = by_exec, .final = true },
	{ "SCM_RIGHTS", .take = by_passing },
	{ "fdopen", .take = by_fdopen },
	{ "dup2 onto 0", .take = by_becoming_standard_input },
	{ "a rare option", .take = by_rare_option },
	{ "nested epoll", .take = by_nested_epoll },
	{ "an heir", .take = by_heir },
	{ "daemon", .take = by_daemon, .final = true },
	{ "seccomp", .take = by_seccomp, .final = true },
	{ "setuid", .take = by_setuid },
	{ "unshare", .take = by_unshare },
	{ "dup2 onto hidden numbers", .take = by_taking_hidden_numbers, .final = true },
};

void converse(int fd)
{
	send_range(fd, 0, LOAD);
	expect_range(fd, 0, LOAD);
	send_range(fd, LOAD, 2 * (uint64_t)LOAD);
	MUST(close(fd));
}

int leave_in_silence(int fd, const struct way_out *way)
{
	expect_range(fd, 0, TASTE);
	send_range(fd, 0, TASTE);

	uint64_t deadline = clock_now() + A_FEW_SECONDS;
	int source = way->take(fd);
	ssize_t sent = write_by(BY_SEND, fd, TASTE, LOAD - TASTE);

	/* A reset is reported once, and a copier may have read it first. */
	if (sent != LOAD - TASTE && (sent >= 0 || (errno != ECONNRESET && errno != EPIPE)))
		fail("a write after %s returns %zd: %m", way->name, sent);
	if (!clock_left(deadline))
		fail("%s waits for a silent peer", way->name);
	return sent < 0 ? -1 : source;
}

void expect_whole_conversation(int source)
{
	expect_range(source, TASTE, 2 * (uint64_t)LOAD);
	expect_end(source);
}
