/* fabsock metrics */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools/census.h"
#include "tools/command.h"
#include "tools/text.h"

static const char usage[] = "Usage: fabsock metrics [--output FILE] [PID...]\n"
			    "\n"
			    "Prints the counters of your programs that run under fabsock, or of the given\n"
			    "processes, in Prometheus's text format. Root sees every user's programs.\n"
			    "\n"
			    "  -o, --output FILE  replace FILE in one step, for node_exporter's textfile\n"
			    "                     collector\n";

static const struct option options[] = {
	{ "output", required_argument, NULL, 'o' },
	{ "help", no_argument, NULL, 'h' },
	{ 0 },
};

/* The samples of one metric for one process. */
struct series {
	FILE *out;
	const char *name;
	const struct census *census;
	const struct process *process;
};

/* `labels` has names and values in turn, and ends with NULL. */
static void print_sample(const struct series *series, uint64_t value, const char *const *labels)
{
	fprintf(series->out, "%s{pid=\"%d\",program=", series->name, series->process->pid);
	print_label_value(series->out, series->process->program);
	for (; *labels; labels += 2) {
		fprintf(series->out, ",%s=", labels[0]);
		print_label_value(series->out, labels[1]);
	}
	fprintf(series->out, "} %" PRIu64 "\n", value);
}

#define LABELS(...) ((const char *const[]){ __VA_ARGS__, NULL })

static void print_by_path(const struct series *series, const uint64_t *values, enum path first)
{
	for (unsigned path = first; path < PATH_COUNT && series->process->has_facts; path++)
		print_sample(series, values[path], LABELS("path", path_name(path)));
}

static void print_bytes(const struct series *series)
{
	print_by_path(series, series->process->facts.totals.bytes,
		      series->process->knows_kernel_bytes ? PATH_KERNEL : PATH_SHM);
}

static void print_upgrades(const struct series *series)
{
	print_by_path(series, series->process->facts.totals.upgrades, PATH_SHM);
}

/* A reason appears with its first hand-back. One is always there, so that the metric is too. */
static void print_handbacks(const struct series *series)
{
	const uint64_t *counts = series->process->facts.totals.handbacks;

	for (unsigned reason = 0; reason < REASON_COUNT && series->process->has_facts; reason++)
		if (counts[reason] || reason == REASON_CLOSED)
			print_sample(series, counts[reason], LABELS("reason", reason_name(reason)));
}

static void print_wrong_proofs(const struct series *series)
{
	if (series->process->has_facts)
		print_sample(series, series->process->facts.totals.wrong_proofs, LABELS(NULL));
}

static void print_streams(const struct series *series)
{
	uint64_t counts[PATH_COUNT + 1][REASON_COUNT + 1] = { 0 };
	const struct census *census = series->census;

	for (const struct found_stream *each = census->streams; each < census->streams + census->count; each++)
		if (each->process == series->process)
			counts[least(each->row.transport.path, PATH_COUNT)][least(each->row.reason, REASON_COUNT)]++;
	for (unsigned path = 0; path <= PATH_COUNT; path++)
		for (unsigned reason = 0; reason <= REASON_COUNT; reason++)
			if (counts[path][reason])
				print_sample(series, counts[path][reason],
					     LABELS("path", path_name(path), "reason", reason_name(reason)));
}

static void print_switch(const struct series *series)
{
	print_sample(series, series->process->off, LABELS(NULL));
}

static void print_info(const struct series *series)
{
	print_sample(series, 1, LABELS("version", process_release(series->process)));
}

static const struct {
	const char *name, *type, *help;
	void (*print)(const struct series *series);
} metrics[] = {
	{ "fabsock_bytes_total", "counter", "Bytes that the program has sent and received on each path.", print_bytes },
	{ "fabsock_upgrades_total", "counter", "Times that a stream has moved to a link.", print_upgrades },
	{ "fabsock_handbacks_total", "counter", "Times that a stream has left its link, and why.", print_handbacks },
	{ "fabsock_wrong_proofs_total", "counter", "Wrong or unfinished proofs at a meeting.", print_wrong_proofs },
	{ "fabsock_streams", "gauge", "Open streams, and why they are not on a faster path.", print_streams },
	{ "fabsock_switched_off", "gauge", "1 while the process is switched off.", print_switch },
	{ "fabsock_process_info", "gauge", "1 for each process that runs under fabsock.", print_info },
};

static void print_metrics(FILE *out, const struct census *census)
{
	for (size_t index = 0; index < ARRAY_LENGTH(metrics); index++) {
		const char *name = metrics[index].name;

		fprintf(out, "# HELP %s %s\n# TYPE %s %s\n", name, metrics[index].help, name, metrics[index].type);
		for (const struct process *each = census->processes; each < census->processes + census->process_count;
		     each++)
			if (!each->context)
				metrics[index].print(&(struct series){ out, name, census, each });
	}
}

/* The collector must never see half a file, and reads only those whose names end in ".prom". */
static void replace_file(const char *path, const struct census *census)
{
	char draft[PATH_MAX];
	struct stat file;
	mode_t mask = umask(0);

	if (!lstat(path, &file) && !S_ISREG(file.st_mode))
		fail(EXIT_FAILURE, "%s is not a regular file, and is left alone", path);
	snprintf(draft, sizeof(draft), "%s.XXXXXX", path);
	int fd = mkstemp(draft);
	FILE *out = fd < 0 ? NULL : fdopen(fd, "w");

	if (!out)
		fail(EXIT_FAILURE, "cannot write beside %s: %s", path, strerror(errno));
	print_metrics(out, census);
	if (!fchmod(fd, 0666 & ~mask) && !ferror(out) && !fclose(out) && !rename(draft, path))
		return;
	int error = errno;

	unlink(draft);
	fail(EXIT_FAILURE, "cannot write %s: %s", path, strerror(error));
}

/* Returns whether nothing at all could be seen. */
static bool warn_of_gaps(const struct census *census)
{
	for (const struct process *each = census->processes; each < census->processes + census->process_count; each++)
		if (!each->context && !each->knows_kernel_bytes)
			complain("the memory of process %d may not be read, so counters are missing; run this as root",
				 each->pid);
	if (census->process_count || !census->denied)
		return false;
	complain("none of your processes runs under fabsock, and only root can read those of others");
	return true;
}

int metrics_main(int argc, char **argv)
{
	struct pid_list named = { 0 };
	const char *output = NULL;

	while (next_option(argc, argv, ":ho:", options, usage) != -1)
		output = optarg;
	for (int index = optind; index < argc; index++)
		pid_list_parse(&named, argv[index]);
	struct census census = census_take(&named, true);
	bool failed = warn_of_gaps(&census) || census.incomplete;

	if (output)
		replace_file(output, &census);
	else
		print_metrics(stdout, &census);
	census_free(&census);
	free(named.pids);
	return failed;
}
