/* fabsock metrics */
#include <inttypes.h>
#include <stdlib.h>

#include "tools/command.h"
#include "tools/draft.h"
#include "tools/metrics_groups.h"
#include "tools/text.h"

static const char usage[] = "Usage: fabsock metrics [--output FILE] [--state FILE | --processes | PID...]\n"
			    "\n"
			    "Prints the counters of your programs that run under fabsock, by program and\n"
			    "port, in Prometheus's text format. Root sees every user's programs.\n"
			    "\n"
			    "  -o, --output FILE  replace FILE in one step, for node_exporter's textfile\n"
			    "                     collector\n"
			    "  -s, --state FILE   keep the totals there, so that they do not fall when a\n"
			    "                     program ends; with --output, FILE.state by default\n"
			    "  -p, --processes    print each process's own counters, as for given processes\n";

static const struct option options[] = {
	{ "output", required_argument, NULL, 'o' },
	{ "state", required_argument, NULL, 's' },
	{ "processes", no_argument, NULL, 'p' },
	{ "help", no_argument, NULL, 'h' },
	{ 0 },
};

/* The samples of one metric for one group. */
struct series {
	FILE *out;
	const char *name;
	const struct metric_group *group;
};

/* `labels` has names and values in turn, and ends with NULL. */
static void print_sample(const struct series *series, uint64_t value, const char *const *labels)
{
	uint64_t key = series->group->subject.key;

	fprintf(series->out, "%s{", series->name);
	if (series->group->pid)
		fprintf(series->out, "pid=\"%d\",", series->group->pid);
	fprintf(series->out, "program=%s", series->group->subject.program);
	if (key == KEY_OTHER)
		fputs(",role=\"unknown\",port=\"other\"", series->out);
	else if (key)
		fprintf(series->out, ",role=\"%s\",port=\"%u\"", key & TOTALS_SERVED ? "server" : "client",
			(uint16_t)key);
	for (; *labels; labels += 2) {
		fprintf(series->out, ",%s=", labels[0]);
		print_label_value(series->out, labels[1]);
	}
	fprintf(series->out, "} %" PRIu64 "\n", value);
}

#define LABELS(...) ((const char *const[]){ __VA_ARGS__, NULL })

static void print_by_path(const struct series *series, const uint64_t *values, enum path first)
{
	for (unsigned path = first; path < PATH_COUNT; path++)
		print_sample(series, values[path], LABELS("path", path_name(path)));
}

static void print_bytes(const struct series *series)
{
	print_by_path(series, series->group->totals.bytes,
		      series->group->has & HAS_KERNEL_BYTES ? PATH_KERNEL : PATH_SHM);
}

static void print_upgrades(const struct series *series)
{
	print_by_path(series, series->group->totals.upgrades, PATH_SHM);
}

/* Prometheus sees no rise in a series that begins above 0. These are the usual reasons, and those to alert on. */
static bool handbacks_start_at_zero(enum reason reason)
{
	return reason == REASON_CLOSED || reason == REASON_IDLE || reason == REASON_LINK_FAILED ||
	       reason == REASON_PEER_BROKEN || reason == REASON_MEMORY || reason == REASON_MEMLOCK ||
	       reason == REASON_DESCRIPTORS;
}

static void print_handbacks(const struct series *series)
{
	const uint64_t *counts = series->group->totals.handbacks;

	for (unsigned reason = 0; reason < REASON_COUNT; reason++)
		if (counts[reason] || (series->group->pid ? reason == REASON_CLOSED : handbacks_start_at_zero(reason)))
			print_sample(series, counts[reason], LABELS("reason", reason_name(reason)));
}

static void print_wrong_proofs(const struct series *series)
{
	print_sample(series, series->group->totals.wrong_proofs, LABELS(NULL));
}

static bool streams_start_at_zero(enum path path, enum reason reason)
{
	if (path == PATH_KERNEL)
		return reason == REASON_NOT_BUSY || reason == REASON_IDLE;
	return path == PATH_SHM && reason == REASON_NONE;
}

static void print_streams(const struct series *series)
{
	const struct metric_group *group = series->group;

	for (unsigned path = 0; path <= PATH_COUNT; path++)
		for (unsigned reason = 0; reason <= REASON_COUNT; reason++)
			if (group->streams[path][reason] || (!group->pid && streams_start_at_zero(path, reason)))
				print_sample(series, group->streams[path][reason],
					     LABELS("path", path_name(path), "reason", reason_name(reason)));
}

static void print_switch(const struct series *series)
{
	print_sample(series, series->group->off, LABELS(NULL));
}

static void print_refused(const struct series *series)
{
	print_sample(series, series->group->refused, LABELS(NULL));
}

static void print_info(const struct series *series)
{
	print_sample(series, series->group->processes, LABELS("version", series->group->release));
}

static const struct {
	const char *name, *type, *help;
	unsigned needs;
	void (*print)(const struct series *series);
} metrics[] = {
	{ "fabsock_bytes_total", "counter", "Bytes that the program has sent and received on each path.", HAS_TRAFFIC,
	  print_bytes },
	{ "fabsock_upgrades_total", "counter", "Times that a stream has moved to a link.", HAS_TRAFFIC,
	  print_upgrades },
	{ "fabsock_handbacks_total", "counter", "Times that a stream has left its link, and why.", HAS_TRAFFIC,
	  print_handbacks },
	{ "fabsock_wrong_proofs_total", "counter", "Wrong or unfinished proofs at a meeting.", HAS_PROOFS,
	  print_wrong_proofs },
	{ "fabsock_streams", "gauge", "Open streams, and why they are not on a faster path.", HAS_STREAMS,
	  print_streams },
	{ "fabsock_switched_off", "gauge", "Processes that are switched off.", HAS_STATE, print_switch },
	{ "fabsock_settings_refused", "gauge", "Processes that started with a bad setting.", HAS_STATE, print_refused },
	{ "fabsock_process_info", "gauge", "Processes that run under fabsock.", HAS_RELEASE, print_info },
};

static void print_metrics(FILE *out, const struct metric_groups *groups)
{
	for (size_t index = 0; index < ARRAY_LENGTH(metrics); index++) {
		const char *name = metrics[index].name;

		fprintf(out, "# HELP %s %s\n# TYPE %s %s\n", name, metrics[index].help, name, metrics[index].type);
		for (size_t group = 0; group < groups->count; group++)
			if (groups->items[group].has & metrics[index].needs)
				metrics[index].print(&(struct series){ out, name, &groups->items[group] });
	}
}

/* Returns whether nothing at all could be seen. A process without a namespace has merely ended. */
static bool warn_of_gaps(const struct census *census)
{
	for (const struct process *each = census->processes; each < census->processes + census->process_count; each++)
		if (!each->context && !each->knows_kernel_bytes && tcp_namespace_of(each->pid))
			complain("the memory of process %d may not be read, so counters are missing; run this as root",
				 each->pid);
	if (census->process_count || !census->denied)
		return false;
	complain("none of your processes runs under fabsock, and only root can read those of others");
	return true;
}

struct metrics_request {
	struct pid_list named;
	const char *output, *state;
	bool by_process;
	char default_state[PATH_MAX];
};

static void read_request(struct metrics_request *request, int argc, char **argv)
{
	for (int option; (option = next_option(argc, argv, ":ho:ps:", options, usage)) != -1;) {
		request->by_process |= option == 'p';
		if (option != 'p')
			*(option == 'o' ? &request->output : &request->state) = optarg;
	}
	for (int index = optind; index < argc; index++)
		pid_list_parse(&request->named, argv[index]);
	request->by_process |= request->named.count != 0;
	if (request->by_process && request->state)
		fail(EXIT_USAGE, "--state is for the totals by program, not for single processes");
	if (request->by_process || request->state || !request->output)
		return;
	draft_check_target(request->output);
	snprintf(request->default_state, sizeof(request->default_state), "%s.state", request->output);
	request->state = request->default_state;
}

int metrics_main(int argc, char **argv)
{
	struct metrics_request request = { 0 };
	struct draft draft = { .out = stdout };

	read_request(&request, argc, argv);
	struct metrics_history history = metrics_history_open(request.state);
	struct census census = census_take(&request.named, true);
	struct metric_groups groups =
		request.by_process ? groups_by_process(&census) : groups_by_service(&census, &history);
	bool failed = warn_of_gaps(&census) || census.incomplete;

	/* Nothing is shown that the next run does not know of, and no run overtakes another. */
	metrics_history_save(&history);
	if (request.output)
		draft_begin(&draft, request.output);
	print_metrics(draft.out, &groups);
	if (request.output)
		draft_finish(&draft, 0666);
	free(groups.items);
	metrics_history_close(&history);
	census_free(&census);
	free(request.named.pids);
	return failed;
}
