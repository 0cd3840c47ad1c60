/*
 * fabsock bench. A transport is chosen when a process starts, so each measurement has a worker at each end: this
 * program again, under the preload. The client first asks for a transport on a connection of its own; the server's
 * worker then accepts the next connection to the same port.
 */
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rstream/base/clock.h"
#include "rstream/base/parse.h"
#include "rstream/base/settings.h"
#include "tools/command.h"
#include "tools/summary.h"

#define DEFAULT_PORT "7478"
#define GREETING "fabsock-bench-2 "

enum { LONGEST_SECONDS = 60, PATIENCE_SECONDS = 30, WORKER_SECONDS = 4 * LONGEST_SECONDS + 2 * PATIENCE_SECONDS };
enum { REQUEST_SIZE = 64, ACCEPTED = 'y', REFUSED = 'n' };

static const char usage[] = "Usage: fabsock bench [OPTION...]                     both ends on this host\n"
			    "       fabsock bench [OPTION...] --listen [ADDRESS]  wait for another host\n"
			    "       fabsock bench [OPTION...] HOST                measure to a listening host\n"
			    "\n"
			    "Measures kernel TCP and each usable transport: the round trip of 64 bytes, the\n"
			    "rate of 64-byte writes, the throughput of 128 KiB writes, and requests on 32\n"
			    "streams. It ends with a table that compares them, with their CPU time.\n"
			    "\n"
			    "  -t, --transport LIST  what to measure or to offer (default FABSOCK_TRANSPORT)\n"
			    "  -s, --seconds TIME    time for each figure, from 0.01 to 60 (default 1)\n"
			    "  -p, --port PORT       the listener's TCP port (default " DEFAULT_PORT ")\n"
			    "  -l, --listen          serve until interrupted, on ADDRESS or on all addresses\n"
			    "\n"
			    "Two hosts need the same key; see fabsock keygen.\n";

static const struct option options[] = {
	{ "transport", required_argument, NULL, 't' },
	{ "seconds", required_argument, NULL, 's' },
	{ "port", required_argument, NULL, 'p' },
	{ "listen", no_argument, NULL, 'l' },
	{ "worker", required_argument, NULL, 'W' },
	{ "help", no_argument, NULL, 'h' },
	{ 0 },
};

struct bench_plan {
	const char *host, *port, *seconds;
	uint64_t duration;
	bool listen;
	const char *worker; /* a worker's descriptor: the listener, or the pipe for its result */
};

static void set_patience(int fd)
{
	const struct timeval patience = { .tv_sec = PATIENCE_SECONDS };

	setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
	setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
}

static int without_delay(int fd)
{
	setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
	return fd;
}

static bool listen_at(int fd, const struct addrinfo *address)
{
	setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int));
	setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){ 0 }, sizeof(int));
	return !bind(fd, address->ai_addr, address->ai_addrlen) && !listen(fd, 16);
}

/* Returns a listening or connected socket, or -1 with errno. */
static int open_socket(const char *host, const char *port, bool listening)
{
	struct addrinfo hints = { .ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV }, *found;
	int error = getaddrinfo(host, port, &hints, &found), fd = -1;

	if (error)
		fail(EXIT_FAILURE, "cannot find %s: %s", host, gai_strerror(error));
	for (const struct addrinfo *address = found; address && fd < 0; address = address->ai_next) {
		fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
		if (fd >= 0 &&
		    (listening ? listen_at(fd, address) : !connect(fd, address->ai_addr, address->ai_addrlen)))
			break;
		error = errno;
		close(fd);
		fd = -1;
	}
	freeaddrinfo(found);
	errno = error;
	return fd;
}

static pid_t fork_dependent(void)
{
	fflush(stdout);
	pid_t child = fork();

	if (child < 0)
		fail(EXIT_FAILURE, "cannot start a process: %s", strerror(errno));
	if (child == 0)
		prctl(PR_SET_PDEATHSIG, SIGKILL);
	return child;
}

static pid_t start_worker(const struct bench_plan *plan, const char *transport, int fd)
{
	pid_t child = fork_dependent();
	char number[16];

	if (child)
		return child;
	snprintf(number, sizeof(number), "%d", fd);
	fcntl(fd, F_SETFD, 0);
	setenv("FABSOCK_TRANSPORT", transport, 1);
	unsetenv("FABSOCK_REQUIRE");
	if (strcmp(transport, "kernel") != 0)
		use_preload();
	execl("/proc/self/exe", "fabsock", "bench", "--worker", number, "--seconds", plan->seconds, "--port",
	      plan->port, plan->listen ? "--listen" : plan->host, NULL);
	fail(EXIT_FAILURE, "cannot run /proc/self/exe: %s", strerror(errno));
}

static void show_progress(const char *step)
{
	const char *transport = getenv("FABSOCK_TRANSPORT");

	if (isatty(STDERR_FILENO))
		fprintf(stderr, *step ? "\r\033[K%s: %s..." : "\r\033[K", transport, step);
	else if (strcmp(step, "latency") == 0)
		fprintf(stderr, "measuring %s...\n", transport);
}

static int work(const struct bench_plan *plan)
{
	int given = atoi(plan->worker);

	alarm(PATIENCE_SECONDS);
	int fd = plan->listen ? accept(given, NULL, NULL) : open_socket(plan->host, plan->port, false);

	if (fd < 0)
		return EXIT_FAILURE;
	alarm(WORKER_SECONDS);
	if (plan->listen) {
		measure_serve(without_delay(fd), given);
		return EXIT_SUCCESS;
	}
	struct measurement result = measure(without_delay(fd), plan->duration, settings.transport_count, show_progress);

	show_progress("");
	return write(given, &result, sizeof(result)) != sizeof(result);
}

static bool is_offered(const char *transport)
{
	char name[TRANSPORT_NAME_SIZE];

	for (unsigned index = 0; index < settings.transport_count; index++)
		if (strcmp(transport, transport_name(&settings.transports[index], name)) == 0)
			return true;
	return strcmp(transport, "kernel") == 0;
}

static void answer_request(const struct bench_plan *plan, int listener, int fd)
{
	char request[REQUEST_SIZE + 1] = "";
	const char *transport = request + strlen(GREETING);

	set_patience(fd);
	if (recv(fd, request, REQUEST_SIZE, MSG_WAITALL) != REQUEST_SIZE ||
	    strncmp(request, GREETING, strlen(GREETING)) != 0)
		return;
	char answer = is_offered(transport) ? ACCEPTED : REFUSED;

	if (send(fd, &answer, 1, MSG_NOSIGNAL) == 1 && answer == ACCEPTED)
		waitpid(start_worker(plan, transport, listener), NULL, 0);
}

__attribute__((noreturn)) static void serve(struct bench_plan plan, int listener)
{
	plan.listen = true;
	for (;;) {
		int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);

		if (fd < 0 && errno != ECONNABORTED)
			fail(EXIT_FAILURE, "cannot accept a connection: %s", strerror(errno));
		if (fd < 0)
			continue;
		answer_request(&plan, listener, fd);
		close(fd);
	}
}

/* Also tells this end's address, if `local` is not NULL. */
static bool ask_for(const struct bench_plan *plan, const char *transport, struct sockaddr_storage *local)
{
	char request[REQUEST_SIZE] = "", answer = 0;
	int fd = open_socket(plan->host, plan->port, false);

	if (fd < 0)
		fail(EXIT_FAILURE, "cannot reach %s port %s: %s; run \"fabsock bench --listen\" there", plan->host,
		     plan->port, strerror(errno));
	if (local)
		getsockname(fd, (struct sockaddr *)local, &(socklen_t){ sizeof(*local) });
	set_patience(fd);
	snprintf(request, sizeof(request), GREETING "%s", transport);
	send(fd, request, sizeof(request), MSG_NOSIGNAL);
	recv(fd, &answer, 1, 0);
	close(fd);
	if (answer != ACCEPTED && answer != REFUSED)
		fail(EXIT_FAILURE, "%s port %s does not answer as this version's \"fabsock bench --listen\"",
		     plan->host, plan->port);
	return answer == ACCEPTED;
}

static struct measurement run_worker(const struct bench_plan *plan, const char *transport)
{
	struct measurement result;
	int ends[2];

	if (pipe2(ends, O_CLOEXEC))
		fail(EXIT_FAILURE, "cannot make a pipe: %s", strerror(errno));
	pid_t worker = start_worker(plan, transport, ends[1]);

	close(ends[1]);
	if (read(ends[0], &result, sizeof(result)) != sizeof(result))
		result = (struct measurement){ 0 };
	close(ends[0]);
	waitpid(worker, NULL, 0);
	return result;
}

/* Measures and prints one row, and returns false if the measurement broke off. */
static bool compare(const struct bench_plan *plan, struct summary_row *row, const struct measurement *kernel)
{
	const struct measurement *result = &row->result;

	row->offered = ask_for(plan, row->path, NULL);
	if (!row->offered) {
		printf("%-10s not offered: add it to --transport at the listener\n", row->path);
		return true;
	}
	row->result = run_worker(plan, row->path);
	bool comparable = result != kernel && result->complete;

	printf("%-10s", row->path);
	if (!result->complete)
		printf(" failed: the connection broke");
	else if (result->megabytes > 0)
		printf(" %9.2f %9.2f %9.2f %12.0f %9.0f", result->median, result->p99, result->p999, result->messages,
		       result->megabytes);
	if (comparable && !result->fast)
		printf(result->megabytes > 0 ? "  partly on kernel TCP: %s" : " not usable: %s",
		       reason_words(result->reason));
	else if (comparable && kernel->complete)
		printf("  %5.1fx %5.1fx %5.1fx", kernel->median / result->median, result->messages / kernel->messages,
		       result->megabytes / kernel->megabytes);
	putchar('\n');
	return result->complete;
}

static int compare_all(const struct bench_plan *plan)
{
	struct summary_row rows[1 + MAX_TRANSPORTS] = { { .path = "kernel" } };
	struct sockaddr_storage local = { 0 };
	char name[TRANSPORT_NAME_SIZE];

	/* Fails, before the heading is out, if nobody listens. */
	ask_for(plan, "", &local);
	printf("%-10s %29s %12s %9s  %s\n", "", "round trip, microseconds", "64-byte", "bulk", "gain over the kernel");
	printf("%-10s %9s %9s %9s %12s %9s  %6s %6s %6s\n", "path", "p50", "p99", "p99.9", "messages/s", "MB/s", "p50",
	       "rate", "bulk");
	bool complete = compare(plan, rows, &rows->result);

	for (unsigned index = 0; index < settings.transport_count; index++) {
		struct summary_row *row = &rows[1 + index];

		snprintf(row->path, sizeof(row->path), "%s", transport_name(&settings.transports[index], name));
		complete &= compare(plan, row, &rows->result);
	}
	summary_print(rows, 1 + settings.transport_count, &local);
	return !complete;
}

static int open_listener(const char *host, const char *port)
{
	int listener = open_socket(host ?: "::", port, true);

	if (listener < 0 && !host)
		listener = open_socket("0.0.0.0", port, true);
	if (listener < 0)
		fail(EXIT_FAILURE, "cannot listen on port %s: %s", port, strerror(errno));
	return listener;
}

static int compare_on_this_host(struct bench_plan plan)
{
	struct sockaddr_in address = { 0 };
	int listener = open_listener(plan.host = "127.0.0.1", "0");
	char port[8];

	getsockname(listener, (struct sockaddr *)&address, &(socklen_t){ sizeof(address) });
	snprintf(port, sizeof(port), "%u", ntohs(address.sin_port));
	plan.port = port;
	pid_t server = fork_dependent();

	if (server == 0)
		serve(plan, listener);
	close(listener);
	int status = compare_all(&plan);

	kill(server, SIGKILL);
	waitpid(server, NULL, 0);
	return status;
}

static struct bench_plan read_plan(int argc, char **argv)
{
	struct bench_plan plan = { .port = DEFAULT_PORT, .seconds = "1" };
	uint64_t port;
	char *rest;

	for (int option; (option = next_option(argc, argv, ":hlp:s:t:", options, usage)) != -1;) {
		if (option == 't')
			setenv("FABSOCK_TRANSPORT", optarg, 1);
		else if (option == 'l')
			plan.listen = true;
		else if (option == 'p')
			plan.port = optarg;
		else if (option == 's')
			plan.seconds = optarg;
		else
			plan.worker = optarg;
	}
	if (argc - optind > 1)
		fail(EXIT_USAGE, "name one host at most; see fabsock bench --help");
	plan.host = argv[optind];
	if (!parse_number(plan.port, UINT16_MAX, &port) || !port)
		fail(EXIT_USAGE, "--port: \"%s\" is not valid; use a number from 1 to 65535", plan.port);
	double seconds = strtod(plan.seconds, &rest);

	if (*rest || !(seconds >= 0.01 && seconds <= LONGEST_SECONDS))
		fail(EXIT_USAGE, "--seconds: \"%s\" is not valid; use a number from 0.01 to 60", plan.seconds);
	plan.duration = seconds * SECOND;
	return plan;
}

int bench_main(int argc, char **argv)
{
	struct bench_plan plan = read_plan(argc, argv);

	load_settings();
	signal(SIGCHLD, SIG_DFL);
	if (plan.worker)
		return work(&plan);
	if (!plan.listen)
		return plan.host ? compare_all(&plan) : compare_on_this_host(plan);
	int listener = open_listener(plan.host, plan.port);

	fprintf(stderr, "Listening on port %s. On the other host, run: fabsock bench --port %s THIS-HOST\n", plan.port,
		plan.port);
	serve(plan, listener);
}
