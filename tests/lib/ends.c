#include "tests/lib/ends.h"

void exec_end(const char *preload, char *role, int board_fd, unsigned end)
{
	char number[16];

	snprintf(number, sizeof(number), "%d", board_fd);
	exec_self(preload, (char *[]){ program_invocation_short_name, role, number, end ? "1" : "0", NULL });
}

const char *ends_await(const pid_t ends[2], _Atomic uint32_t *word, uint32_t value, uint64_t deadline)
{
	while (!word_await(word, value, clock_now() + 100 * MILLISECOND)) {
		if (has_exited(ends[0]) || has_exited(ends[1]))
			return "an end died";
		if (!clock_left(deadline))
			return "a call hangs";
	}
	return NULL;
}

void ends_start(pid_t ends[2], const char *preload, int board_fd, struct listeners *listeners)
{
	for (unsigned family = 0; family < FAMILY_COUNT; family++) {
		listeners->fds[family] = listen_on(family, &listeners->ports[family]);
		fcntl(listeners->fds[family], F_SETFD, 0);
	}
	for (unsigned end = 0; end < 2; end++) {
		ends[end] = fork_tied();
		setpgid(ends[end], 0);
		if (!ends[end])
			exec_end(preload, "act", board_fd, end);
	}
	for (unsigned family = 0; family < FAMILY_COUNT; family++)
		close(listeners->fds[family]);
}

void ends_stop(pid_t ends[2])
{
	for (unsigned end = 0; end < 2 && ends[end]; end++) {
		kill(-ends[end], SIGKILL);
		reap(ends[end]);
		ends[end] = 0;
	}
}

int connect_to_other(const struct listeners *listeners, unsigned me, enum family family)
{
	if (listeners->fds[family] < 0)
		family = FAMILY_IPV4;
	return me ? dial(family, listeners->ports[family]) : answer(listeners->fds[family]);
}

bool run_jobs(unsigned count, void (*job)(void))
{
	bool content = true;

	for (unsigned i = 0; i < count; i++) {
		if (!fork_tied()) {
			job();
			exit(0);
		}
	}
	for (int status; wait(&status) > 0;)
		content &= !status;
	return content;
}

uint64_t deadline_after(uint64_t seconds)
{
	return seconds ? clock_now() + seconds * SECOND : NEVER;
}
