/* Runs the chosen scenarios, each in a new process with a deadline, and prints a line for each. */

#include "tests/scenarios/scenario.h"

static const char usage[] = "usage: scenarios [--preload LIBRARY] [PART...]\n"
			    "Runs the scenarios whose name or file contains a PART, or all.";

char program[PATH_MAX];
static struct scenario *scenarios, **last = &scenarios;

void scenario_add(struct scenario *scenario)
{
	*last = scenario;
	last = &scenario->next;
}

/* The first bad status among the scenario and its orphans, which come to us; -1 at the deadline. */
static int await_family(void)
{
	uint64_t deadline = clock_now() + PATIENCE * MILLISECOND;
	sigset_t children;
	int status;

	sigemptyset(&children);
	sigaddset(&children, SIGCHLD);
	for (pid_t child; (child = waitpid(-1, &status, WNOHANG)) >= 0;) {
		struct timespec left = clock_timespec(clock_left(deadline));

		if (child && status)
			return status;
		if (!child && sigtimedwait(&children, NULL, &left) < 0 && errno == EAGAIN)
			return -1;
	}
	return 0;
}

/* A scenario's daemons leave its process group, so they are found as our children. */
static void stop_family(pid_t group)
{
	do {
		FILE *list = fopen("/proc/thread-self/children", "r");

		kill(-group, SIGKILL);
		for (pid_t child; list && fscanf(list, "%d", &child) == 1;)
			kill(child, SIGKILL);
		if (list)
			fclose(list);
	} while (wait(NULL) > 0);
}

static bool passes(const struct scenario *scenario, const char *preload)
{
	sigset_t children, old;

	sigemptyset(&children);
	sigaddset(&children, SIGCHLD);
	sigprocmask(SIG_BLOCK, &children, &old);
	pid_t child = fork_tied();

	setpgid(child, 0);
	if (!child) {
		sigprocmask(SIG_SETMASK, &old, NULL);
		closefrom(3);
		exec_self(preload, (char *[]){ "scenarios", "--one", (char *)scenario->name, NULL });
	}
	int status = await_family();
	bool skipped = status == W_EXITCODE(SKIPPED, 0);

	stop_family(child);
	sigprocmask(SIG_SETMASK, &old, NULL);
	if (!status || skipped)
		printf("%s %s\n", skipped ? "skip" : "ok  ", scenario->name);
	else if (status < 0)
		printf("FAIL %s: it hangs\n", scenario->name);
	else
		printf("FAIL %s: status %#x\n", scenario->name, status);
	fflush(stdout);
	return !status || skipped;
}

static bool is_chosen(const struct scenario *scenario, char **parts)
{
	for (char **part = parts; *part; part++)
		if (strstr(scenario->name, *part) || strstr(basename(scenario->file), *part))
			return true;
	return !*parts;
}

static int run_chosen(const char *preload, char **parts)
{
	unsigned count = 0, failed = 0;

	if (*parts && **parts == '-')
		fail("%s", usage);
	MUST(prctl(PR_SET_CHILD_SUBREAPER, 1));
	for (const struct scenario *scenario = scenarios; scenario; scenario = scenario->next) {
		if (is_chosen(scenario, parts)) {
			count++;
			failed += !passes(scenario, preload);
		}
	}
	printf("%u scenarios, %u failed\n", count, failed);
	return failed || !count;
}

int main(int count, char **arguments)
{
	const char *mode = count > 2 ? arguments[1] : "";

	MUST(readlink("/proc/self/exe", program, sizeof(program) - 1));
	if (!strcmp(mode, "carry-on")) {
		carry_on(atoi(arguments[2]));
		return 0;
	}
	if (!strcmp(mode, "--preload"))
		return run_chosen(checked_preload(arguments[2]), arguments + 3);
	if (strcmp(mode, "--one") != 0)
		return run_chosen(NULL, arguments + 1);
	for (const struct scenario *scenario = scenarios; scenario; scenario = scenario->next) {
		if (!strcmp(scenario->name, arguments[2])) {
			scenario->run();
			return 0;
		}
	}
	fail("no scenario is called %s", arguments[2]);
}
