/* fabsock status */
#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rstream/base/clock.h"
#include "rstream/base/log.h"
#include "rstream/base/parse.h"
#include "tools/command.h"
#include "tools/survey.h"

static const char usage[] = "Usage: fabsock status [--watch] [--json] [PID...]\n"
			    "\n"
			    "Lists the TCP streams of your programs that run under fabsock, or of the given\n"
			    "processes: the path of each, its bytes and rates, and why it is not on a\n"
			    "faster path. Root sees every user's programs.\n"
			    "\n"
			    "  -w, --watch  repeat every second\n"
			    "  -j, --json   print a list of objects, on one line\n";

static const struct option options[] = {
	{ "watch", no_argument, NULL, 'w' },
	{ "json", no_argument, NULL, 'j' },
	{ "help", no_argument, NULL, 'h' },
	{ 0 },
};

struct request {
	bool watch, json;
	pid_t *pids; /* none means all */
	size_t pid_count;
};

struct sample {
	struct survey survey;
	uint64_t time;
	bool incomplete;
};

/* A stream as it is printed. */
struct row {
	const struct surveyed_stream *stream;
	char local[ENDPOINT_NAME_SIZE], peer[ENDPOINT_NAME_SIZE], path[TRANSPORT_NAME_SIZE];
	uint64_t fast_bytes, kernel_bytes;
	double send_rate, receive_rate;
};

static const char *explain(int error)
{
	switch (error) {
	case -ESRCH:
		return "does not exist";
	case -EACCES:
		return "belongs to another user, or has changed its privileges";
	case -ENOEXEC:
		return "does not run under fabsock";
	case -EPROTO:
		return "runs another version of fabsock; use that version's command";
	default:
		return "is in a network namespace whose connections cannot be listed from here";
	}
}

static void survey_all(struct survey *survey, bool loud)
{
	DIR *folder = opendir("/proc");
	uint64_t pid;

	if (!folder || access("/proc/self/fd", F_OK))
		fail(EXIT_FAILURE, "/proc is not mounted");
	for (struct dirent *entry; (entry = readdir(folder));) {
		int error = parse_number(entry->d_name, INT_MAX, &pid) ? survey_add(survey, pid) : 0;

		if (loud && error == -ENETUNREACH)
			complain("process %s %s", entry->d_name, explain(error));
	}
	closedir(folder);
}

static int compare_streams(const void *first, const void *second)
{
	const struct surveyed_stream *a = first, *b = second;

	return a->pid != b->pid ? a->pid - b->pid : compare_inodes(a, b);
}

static struct sample take_sample(const struct request *request, bool loud)
{
	struct sample sample = { .time = clock_now() };

	if (!request->pid_count)
		survey_all(&sample.survey, loud);
	for (size_t index = 0; index < request->pid_count; index++) {
		int error = survey_add(&sample.survey, request->pids[index]);

		if (error && loud)
			complain("process %d %s", request->pids[index], explain(error));
		sample.incomplete |= error != 0;
	}
	if (sample.survey.count)
		qsort(sample.survey.streams, sample.survey.count, sizeof(*sample.survey.streams), compare_streams);
	return sample;
}

static double rate(uint64_t now, uint64_t before, uint64_t elapsed)
{
	return now > before ? (double)(now - before) * SECOND / elapsed : 0;
}

static struct row describe(const struct surveyed_stream *stream, const struct sample *now, const struct sample *before)
{
	const struct surveyed_stream unborn = { 0 }, *old = NULL;
	const struct tuple *tuple = &stream->kernel.tuple;
	uint64_t elapsed = now->time - before->time;

	if (before->survey.count)
		old = bsearch(stream, before->survey.streams, before->survey.count, sizeof(*old), compare_streams);
	old = old ?: &unborn;
	struct row row = {
		.stream = stream,
		.fast_bytes = stream->fast_sent + stream->fast_received,
		.kernel_bytes = stream->kernel.sent + stream->kernel.received,
		.send_rate = rate(stream->fast_sent + stream->kernel.sent, old->fast_sent + old->kernel.sent, elapsed),
		.receive_rate = rate(stream->fast_received + stream->kernel.received,
				     old->fast_received + old->kernel.received, elapsed),
	};

	endpoint_name(&tuple->local, tuple->local_port, row.local);
	endpoint_name(&tuple->peer, tuple->peer_port, row.peer);
	transport_name(&stream->transport, row.path);
	return row;
}

static void print_json(const struct row *rows, size_t count)
{
	putchar('[');
	for (const struct row *row = rows; row < rows + count; row++)
		printf("%s{\"pid\": %d, \"program\": \"%s\", \"local\": \"%s\", \"peer\": \"%s\", \"path\": \"%s\", "
		       "\"reason\": \"%s\", \"explanation\": \"%s\", \"fast_bytes\": %" PRIu64
		       ", \"kernel_bytes\": %" PRIu64 ", \"send_rate\": %.0f, \"receive_rate\": %.0f}",
		       row == rows ? "" : ", ", row->stream->pid, row->stream->program, row->local, row->peer,
		       row->path, reason_name(row->stream->reason), reason_words(row->stream->reason), row->fast_bytes,
		       row->kernel_bytes, row->send_rate, row->receive_rate);
	puts("]");
}

static void print_table(const struct row *rows, size_t count)
{
	int program = strlen("PROGRAM"), address = 0, path = strlen("PATH");
	char fast[AMOUNT_SIZE], kernel[AMOUNT_SIZE], sent[AMOUNT_SIZE], received[AMOUNT_SIZE];

	if (!count) {
		puts("No TCP stream is open under fabsock. Start both ends with: fabsock run -- COMMAND");
		return;
	}
	for (const struct row *row = rows; row < rows + count; row++) {
		program = most(program, strlen(row->stream->program));
		address = most(address, most(strlen(row->local), strlen(row->peer)));
		path = most(path, strlen(row->path));
	}
	printf("%7s %-*s %-*s %-*s %-*s %8s %8s %8s %8s  %s\n", "PID", program, "PROGRAM", address, "LOCAL", address,
	       "PEER", path, "PATH", "FAST", "KERNEL", "SEND/s", "RECV/s", "WHY NOT FASTER");
	for (const struct row *row = rows; row < rows + count; row++)
		printf("%7d %-*s %-*s %-*s %-*s %8s %8s %8s %8s  %s\n", row->stream->pid, program, row->stream->program,
		       address, row->local, address, row->peer, path, row->path, amount(row->fast_bytes, fast),
		       amount(row->kernel_bytes, kernel), amount(row->send_rate, sent),
		       amount(row->receive_rate, received),
		       row->stream->reason == REASON_NONE ? "-" : reason_words(row->stream->reason));
}

static void print_sample(const struct request *request, const struct sample *now, const struct sample *before)
{
	struct row *rows = resize(NULL, now->survey.count, sizeof(*rows));

	for (size_t index = 0; index < now->survey.count; index++)
		rows[index] = describe(&now->survey.streams[index], now, before);
	if (request->watch && !request->json)
		fputs(isatty(STDOUT_FILENO) ? "\033[H\033[J" : "\n", stdout);
	if (request->json)
		print_json(rows, now->survey.count);
	else if (now->survey.count || !now->incomplete)
		print_table(rows, now->survey.count);
	free(rows);
}

static void add_pids(struct request *request, const char *list)
{
	char item[ITEM_SIZE];
	uint64_t pid;

	while (parse_item(&list, item)) {
		size_t index = 0;

		if (!parse_number(item, INT_MAX, &pid))
			fail(EXIT_USAGE, "\"%s\" is not a process id; try: fabsock status $(pidof %s)", item, item);
		request->pids = resize(request->pids, request->pid_count + 1, sizeof(pid_t));
		request->pids[request->pid_count] = pid;
		while (request->pids[index] != (pid_t)pid)
			index++;
		request->pid_count += index == request->pid_count;
	}
}

int status_main(int argc, char **argv)
{
	struct request request = { 0 };

	for (int option; (option = next_option(argc, argv, ":hjw", options, usage)) != -1;)
		*(option == 'w' ? &request.watch : &request.json) = true;
	for (int index = optind; index < argc; index++)
		add_pids(&request, argv[index]);
	struct sample before = take_sample(&request, true);
	bool incomplete = before.incomplete;
	/* Rates need two samples. */
	uint64_t pause = before.survey.count ? SECOND / 4 : 0;

	do {
		struct timespec duration = clock_timespec(pause);

		nanosleep(&duration, NULL);
		struct sample now = take_sample(&request, false);

		print_sample(&request, &now, &before);
		survey_free(&before.survey);
		before = now;
		pause = SECOND;
	} while (request.watch && !fflush(stdout) && (before.survey.count || !before.incomplete));
	survey_free(&before.survey);
	free(request.pids);
	return incomplete;
}
