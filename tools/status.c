/* fabsock status */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rstream/base/clock.h"
#include "rstream/base/parse.h"
#include "tools/call.h"
#include "tools/command.h"
#include "tools/status_views.h"

static const char usage[] = "Usage: fabsock status [OPTION...] [PID...]\n"
			    "\n"
			    "Lists the TCP streams of your programs that run under fabsock, or of the given\n"
			    "processes: the path of each, its bytes, rates, queue, memory and age, and why it\n"
			    "is not on a faster path. Root sees every user's programs.\n"
			    "\n"
			    "  -s, --summary       add the streams up by path and reason\n"
			    "  -p, --processes     list the processes, with their version and settings\n"
			    "      --program NAME  only the processes of this name\n"
			    "      --port LIST     only streams with one of these ports, at either end\n"
			    "      --path LIST     only streams on these paths, such as shm or kernel\n"
			    "      --reason LIST   only streams with these reasons, such as no-peer\n"
			    "  -w, --watch         repeat every second\n"
			    "  -j, --json          print a list of objects, on one line\n";

enum { OPTION_PROGRAM = 256, OPTION_PORT, OPTION_PATH, OPTION_REASON };
/* The kernel keeps no more of a program's name. */
enum { KEPT_NAME_LENGTH = 15 };

static const struct option options[] = {
	{ "summary", no_argument, NULL, 's' },
	{ "processes", no_argument, NULL, 'p' },
	{ "program", required_argument, NULL, OPTION_PROGRAM },
	{ "port", required_argument, NULL, OPTION_PORT },
	{ "path", required_argument, NULL, OPTION_PATH },
	{ "reason", required_argument, NULL, OPTION_REASON },
	{ "watch", no_argument, NULL, 'w' },
	{ "json", no_argument, NULL, 'j' },
	{ "help", no_argument, NULL, 'h' },
	{ 0 },
};

/* Lets everything through until something is chosen. */
struct filter {
	bool active, chosen[UINT16_MAX + 1];
};

struct request {
	bool watch, json;
	void (*show)(const struct view *view);
	struct pid_list pids; /* none means all */
	const char *program;
	struct filter ports, paths, reasons;
};

static bool passes(const struct filter *filter, unsigned value)
{
	return !filter->active || (value <= UINT16_MAX && filter->chosen[value]);
}

static bool filters_streams(const struct request *request)
{
	return request->ports.active || request->paths.active || request->reasons.active;
}

static bool wants_stream(const struct request *request, const struct found_stream *stream)
{
	const struct tuple *tuple = &stream->kernel.tuple;

	return (passes(&request->ports, tuple->local_port) || passes(&request->ports, tuple->peer_port)) &&
	       passes(&request->paths, stream->row.transport.path) && passes(&request->reasons, stream->row.reason);
}

static bool wants_process(const struct request *request, const struct process *process)
{
	return !process->context &&
	       (!request->program || !strncmp(request->program, process->program, KEPT_NAME_LENGTH));
}

static double rate(uint64_t now, uint64_t before, uint64_t elapsed)
{
	return now > before ? (double)(now - before) * SECOND / elapsed : 0;
}

static struct shown_stream describe(const struct found_stream *stream, const struct census *now,
				    const struct census *before)
{
	const struct found_stream unborn = { 0 };
	const struct found_stream *old =
		bsearch(stream, before->streams, before->count, sizeof(*old), census_compare_streams) ?: &unborn;
	const struct status_row *row = &stream->row;
	const struct tcp_connection *kernel = &stream->kernel;
	uint64_t elapsed = now->time - before->time;
	struct shown_stream shown = {
		.process = stream->process,
		.reason = row->reason,
		.traffic.fast_bytes = row->fast_sent + row->fast_received,
		.traffic.kernel_bytes = kernel->sent + kernel->received,
		.traffic.queue = kernel->queued + row->queued,
		.traffic.memory = row->memory,
		.traffic.send_rate =
			rate(row->fast_sent + kernel->sent, old->row.fast_sent + old->kernel.sent, elapsed),
		.traffic.receive_rate = rate(row->fast_received + kernel->received,
					     old->row.fast_received + old->kernel.received, elapsed),
		.age = row->busy_since ? rate(now->time, row->busy_since, SECOND) / SECOND : -1,
	};

	endpoint_name(&kernel->tuple.local, kernel->tuple.local_port, shown.local);
	endpoint_name(&kernel->tuple.peer, kernel->tuple.peer_port, shown.peer);
	transport_name(&row->transport, shown.path);
	return shown;
}

static struct view select_view(const struct request *request, const struct census *now, const struct census *before)
{
	struct view view = { .streams = resize(NULL, now->count, sizeof(*view.streams)),
			     .processes = resize(NULL, now->process_count, sizeof(struct process *)),
			     .json = request->json };
	const struct found_stream *stream = now->streams;

	for (const struct process *each = now->processes; each < now->processes + now->process_count; each++) {
		bool wanted = wants_process(request, each);
		size_t earlier = view.count;

		for (; stream < now->streams + now->count && stream->process == each; stream++)
			if (wanted && wants_stream(request, stream))
				view.streams[view.count++] = describe(stream, now, before);
		if (wanted && (view.count > earlier || !filters_streams(request)))
			view.processes[view.process_count++] = each;
	}
	return view;
}

static void explain_emptiness(const struct request *request)
{
	if (request->program || filters_streams(request))
		puts("Nothing matches.");
	else if (request->show == view_processes)
		puts("No process runs under fabsock. Start one with: fabsock run -- COMMAND");
	else
		puts("No TCP stream is open under fabsock. Start both ends with: fabsock run -- COMMAND");
}

/* False when it found nothing, and may only have lacked the permission. */
static bool print_sample(const struct request *request, const struct census *now, const struct census *before)
{
	struct view view = select_view(request, now, before);
	bool found = request->show == view_processes ? view.process_count : view.count;

	if (request->watch && !request->json)
		fputs(isatty(STDOUT_FILENO) ? "\033[H\033[J" : "\n", stdout);
	if (found || request->json)
		request->show(&view);
	else if (!now->incomplete && !now->denied)
		explain_emptiness(request);
	fflush(stdout);
	if (now->denied && !(found && request->json))
		complain("%sthere is no permission to read other users' processes; run this as root to see all",
			 found ? "" : "nothing was found, but ");
	free(view.streams);
	free(view.processes);
	return found || !now->denied;
}

static void choose_ports(struct filter *filter, const char *list)
{
	char item[ITEM_SIZE];
	uint16_t first, last;

	filter->active = true;
	while (parse_item(&list, item)) {
		if (!parse_ports(item, &first, &last))
			fail(EXIT_USAGE, "\"%s\" is not a port, or a range such as 8000-8999", item);
		memset(&filter->chosen[first], true, last - first + 1);
	}
}

static void choose_names(struct filter *filter, const char *list, const char *(*name_of)(unsigned), unsigned count)
{
	char item[ITEM_SIZE], names[2048] = "";

	filter->active = true;
	while (parse_item(&list, item)) {
		unsigned value = 0;

		while (value < count && strcmp(item, name_of(value)) != 0)
			value++;
		filter->chosen[value] = true;
		if (value < count)
			continue;
		for (value = 0; value < count; value++)
			snprintf(names + strlen(names), sizeof(names) - strlen(names), " %s", name_of(value));
		fail(EXIT_USAGE, "\"%s\" is none of:%s", item, names);
	}
}

static void take_option(struct request *request, int option)
{
	switch (option) {
	case 's':
	case 'p':
		if (request->show != view_streams)
			fail(EXIT_USAGE, "choose one of --summary and --processes");
		request->show = option == 's' ? view_summary : view_processes;
		break;
	case OPTION_PROGRAM:
		request->program = optarg;
		break;
	case OPTION_PORT:
		choose_ports(&request->ports, optarg);
		break;
	case OPTION_PATH:
		choose_names(&request->paths, optarg, path_name, PATH_COUNT);
		break;
	case OPTION_REASON:
		choose_names(&request->reasons, optarg, reason_name, REASON_COUNT);
		break;
	default:
		*(option == 'w' ? &request->watch : &request->json) = true;
	}
}

int status_main(int argc, char **argv)
{
	static struct request request = { .show = view_streams };

	for (int option; (option = next_option(argc, argv, ":hjpsw", options, usage)) != -1;)
		take_option(&request, option);
	for (int index = optind; index < argc; index++)
		pid_list_parse(&request.pids, argv[index]);
	struct census before = census_take(&request.pids, true);
	bool failed = before.incomplete;
	/* Rates need two samples, and the processes have the time between them to measure their queues. */
	uint64_t pause = before.count && request.show != view_processes ? SECOND / 4 : 0;

	do {
		struct timespec duration = clock_timespec(pause);

		call_processes(before.processes, before.process_count);
		nanosleep(&duration, NULL);
		struct census now = census_take(&request.pids, false);

		failed |= !print_sample(&request, &now, &before);
		census_free(&before);
		before = now;
		pause = SECOND;
	} while (request.watch && !ferror(stdout) && (before.count || !before.incomplete));
	census_free(&before);
	free(request.pids.pids);
	return failed;
}
