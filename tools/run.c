/* fabsock run */
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rewrite/launcher/request.h"
#include "rstream/base/settings.h"
#include "tools/command.h"
#include "tools/program.h"
#include "tools/tally.h"

enum { EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127 };

static const char usage[] = "Usage: fabsock run [OPTION...] [--] COMMAND [ARGUMENT...]\n"
			    "\n"
			    "Runs COMMAND with its busy TCP streams accelerated. The peer must run under\n"
			    "fabsock too; streams to other peers stay on kernel TCP.\n"
			    "\n"
			    "  -r, --report           at exit, say which paths the streams took, and why\n"
			    "  --require              fail a busy stream that cannot be accelerated\n"
			    "  --rewrite              reach Go, Bun and others that pass libc by (x86-64)\n"
			    "  -t, --transport LIST   try these in order: shm, hardware, sockets, rxd,\n"
			    "                         ofi:PROVIDER (default shm,hardware,sockets,rxd)\n"
			    "  --upgrade-after CALLS  calls before a stream is busy (default 128)\n"
			    "  --upgrade-wait MS      let a busy stream wait for its upgrade (default 0)\n"
			    "  --spin MICROSECONDS    longest spin before a sleep (default 50)\n"
			    "  --idle SECONDS         give up an idle stream's link after this (default 30)\n"
			    "  --memory SIZE          limit on each process's rings (default 4G)\n"
			    "  --networks LIST        accelerate only these peers: 10.0.0.0/8,!10.0.0.7\n"
			    "  --ports LIST           accelerate only these ports: 6379,8000-8999,!8080\n"
			    "  --side-ports RANGE     ports for side channels between hosts: 27000-27099\n"
			    "  --encrypt on|off       off at both ends leaves trunks plain (default on)\n"
			    "  --key-file FILE        the key that hosts share (see fabsock keygen)\n"
			    "  --log                  trace decisions on stderr\n"
			    "  --log-file FILE        trace decisions at the end of FILE\n"
			    "\n"
			    "Each option but --report sets the variable of its name, such as\n"
			    "FABSOCK_UPGRADE_AFTER; see fabsock(7). The exit status is COMMAND's.\n";

/* An option's value is its place in this table, counted from FIRST_SETTING, unless it has a letter. */
enum { FIRST_SETTING = 256 };

static const struct option options[] = {
	{ "transport", required_argument, NULL, FIRST_SETTING },
	{ "upgrade-after", required_argument, NULL, FIRST_SETTING + 1 },
	{ "upgrade-wait", required_argument, NULL, FIRST_SETTING + 2 },
	{ "spin", required_argument, NULL, FIRST_SETTING + 3 },
	{ "idle", required_argument, NULL, FIRST_SETTING + 4 },
	{ "memory", required_argument, NULL, FIRST_SETTING + 5 },
	{ "networks", required_argument, NULL, FIRST_SETTING + 6 },
	{ "ports", required_argument, NULL, FIRST_SETTING + 7 },
	{ "side-ports", required_argument, NULL, FIRST_SETTING + 8 },
	{ "key-file", required_argument, NULL, FIRST_SETTING + 9 },
	{ "log-file", required_argument, NULL, FIRST_SETTING + 10 },
	{ "log", no_argument, NULL, FIRST_SETTING + 11 },
	{ "require", no_argument, NULL, FIRST_SETTING + 12 },
	{ "encrypt", required_argument, NULL, FIRST_SETTING + 13 },
	{ "rewrite", no_argument, NULL, FIRST_SETTING + 14 },
	{ "report", no_argument, NULL, 'r' },
	{ "help", no_argument, NULL, 'h' },
	{ 0 },
};

static void export_setting(const struct option *option)
{
	char name[32];

	snprintf(name, sizeof(name), "FABSOCK_%s", option->name);
	for (char *letter = name; *letter; letter++)
		*letter = *letter == '-' ? '_' : toupper(*letter);
	setenv(name, option->has_arg ? optarg : "1", 1);
}

/* The library repeats this in the command, and gives any warning there. */
static void check_settings(const char *program)
{
	char error[SETTINGS_ERROR_SIZE];

	if (!settings_load_for(program, error, sizeof(error)))
		fail(EXIT_USAGE, "%s", error);
}

/* A path from the settings file stays out of the environment, where it would overrule other programs' sections. */
static void settle_path(const char *name, const char *path)
{
	const char *value = getenv(name);

	if (value && *value)
		setenv(name, path, 1);
}

/* The command's children may start in another directory. */
static void settle_paths(void)
{
	settle_path("FABSOCK_CONFIG", settings.config);
	settle_path("FABSOCK_KEY_FILE", settings.key_file);
	settle_path("FABSOCK_MEET", settings.meet);
	settle_path("FABSOCK_LOG_FILE", settings.log_file);
	if (!settings.log || !settings.log_file[0])
		return;

	struct stat file;

	/* Opening a FIFO would wait for its reader, and closing it would give that an end of file. */
	if (!stat(settings.log_file, &file) && S_ISFIFO(file.st_mode) && !access(settings.log_file, W_OK))
		return;

	int fd = open(settings.log_file, O_WRONLY | O_APPEND | O_CREAT | O_NOCTTY | O_CLOEXEC | O_NONBLOCK, 0600);

	if (fd < 0)
		fail(EXIT_USAGE, "FABSOCK_LOG_FILE: cannot write %s: %s", settings.log_file, strerror(errno));
	close(fd);
}

static void check_program(const char *name)
{
	const char *obstacle = program_obstacle(name, settings.rewrite);

	if (obstacle && settings.require)
		fail(EXIT_CANNOT_RUN, "%s %s; --require forbids running it on kernel TCP", name, obstacle);
	if (obstacle)
		complain("warning: %s %s; its streams stay on kernel TCP", name, obstacle);
}

/* Returns unless the command is a static Go program. */
static void try_launcher(char **command)
{
	static char request[LAUNCH_REQUEST_SIZE];
	char path[PATH_MAX];

	if (!program_find(command[0], path) ||
	    !launch_request(request, path, settings.require ? LAUNCH_NEVER : LAUNCH_WITH_WARNING))
		return;
	putenv(request);
	execv(launch_program(), command);
	fail(EXIT_CANNOT_RUN, "cannot run %s: %s", launch_program(), strerror(errno));
}

__attribute__((noreturn)) static void execute(char **command)
{
	if (settings.rewrite && launch_program())
		try_launcher(command);
	execvp(command[0], command);
	fail(errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN, "cannot run %s: %s", command[0], strerror(errno));
}

/* The terminal signals the whole process group, so the command has those already; a hang-up goes to the leader. */
static bool needs_forwarding(const struct signalfd_siginfo *signal, pid_t child)
{
	if (signal->ssi_code == SI_KERNEL)
		return signal->ssi_signo == SIGALRM || (signal->ssi_signo == SIGHUP && getsid(0) == getpid());
	return signal->ssi_code <= SI_USER && (pid_t)signal->ssi_pid != child;
}

static int supervise(pid_t child, int signals, const struct collector *collector)
{
	struct pollfd waits[] = { { .fd = signals, .events = POLLIN }, { .fd = collector->socket, .events = POLLIN } };
	struct signalfd_siginfo signal;
	int status = 0;

	while (waitpid(child, &status, WNOHANG) == 0) {
		poll(waits, ARRAY_LENGTH(waits), -1);
		collector_serve(collector);
		while (read(signals, &signal, sizeof(signal)) == sizeof(signal))
			if (needs_forwarding(&signal, child))
				kill(child, signal.ssi_signo);
	}
	return status;
}

/* Ends as the command did, so that a shell sees the same thing. */
static int end_like(int status)
{
	sigset_t fatal;

	if (WIFEXITED(status))
		return WEXITSTATUS(status);
	setrlimit(RLIMIT_CORE, &(struct rlimit){ 0 });
	signal(WTERMSIG(status), SIG_DFL);
	sigemptyset(&fatal);
	sigaddset(&fatal, WTERMSIG(status));
	sigprocmask(SIG_UNBLOCK, &fatal, NULL);
	raise(WTERMSIG(status));
	return 128 + WTERMSIG(status);
}

static int run_with_report(char **command)
{
	struct collector collector;
	sigset_t caught, old_mask;
	pid_t parent = getpid();

	collector_open(&collector);
	sigfillset(&caught);
	/* Job control has to stop this process too. */
	sigdelset(&caught, SIGTSTP);
	sigdelset(&caught, SIGTTIN);
	sigdelset(&caught, SIGTTOU);
	sigprocmask(SIG_BLOCK, &caught, &old_mask);
	sighandler_t old_handler = signal(SIGCHLD, SIG_DFL);
	int signals = signalfd(-1, &caught, SFD_CLOEXEC | SFD_NONBLOCK);
	pid_t child = signals < 0 ? -1 : fork();

	if (child < 0)
		fail(EXIT_FAILURE, "cannot start %s: %s", command[0], strerror(errno));
	if (child == 0) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		if (getppid() != parent)
			raise(SIGKILL);
		signal(SIGCHLD, old_handler);
		sigprocmask(SIG_SETMASK, &old_mask, NULL);
		execute(command);
	}
	/* The other end of a pipe should notice when the command closes it. */
	for (int fd = STDIN_FILENO; fd <= STDOUT_FILENO; fd++)
		if (fcntl(fd, F_GETFD) == 0)
			close(fd);
	int status = supervise(child, signals, &collector);

	collector_print(&collector);
	return end_like(status);
}

int run_main(int argc, char **argv)
{
	bool report = false;

	for (int option; (option = next_option(argc, argv, "+:hrt:", options, usage)) != -1;) {
		if (option == 'r')
			report = true;
		else
			export_setting(&options[option == 't' ? 0 : option - FIRST_SETTING]);
	}
	check_settings(argv[optind] ?: "");
	if (optind == argc)
		fail(EXIT_USAGE, "name a command to run, as in: fabsock run -- redis-server");
	settle_paths();
	use_preload();
	check_program(argv[optind]);
	if (report)
		return run_with_report(argv + optind);
	execute(argv + optind);
}
