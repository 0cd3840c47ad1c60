#include "tools/status_views.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "tools/command.h"
#include "tools/text.h"

static const char *separator(size_t index)
{
	return index ? ", " : "";
}

static int name_width(const struct process *process)
{
	char name[PROGRAM_NAME_SIZE];

	return text_width(make_printable(memcpy(name, process->program, sizeof(name))));
}

static int widest_name(const struct view *view)
{
	int width = strlen("PROGRAM");

	for (size_t index = 0; index < view->process_count; index++)
		width = most(width, name_width(view->processes[index]));
	return width;
}

static void print_process(const struct process *process, int width)
{
	char name[PROGRAM_NAME_SIZE];

	printf("%7d %s%*s ", process->pid, make_printable(memcpy(name, process->program, sizeof(name))),
	       width - name_width(process), "");
}

static void print_process_json(const struct process *process)
{
	printf("\"pid\": %d, \"program\": ", process->pid);
	print_json_string(process->program);
}

static void print_traffic_heading(void)
{
	printf("%8s %8s %8s %8s %8s %8s", "FAST", "KERNEL", "SEND/s", "RECV/s", "QUEUE", "MEMORY");
}

static void print_traffic(const struct stream_figures *traffic)
{
	const double amounts[] = { traffic->fast_bytes,	  traffic->kernel_bytes, traffic->send_rate,
				   traffic->receive_rate, traffic->queue,	 traffic->memory };
	char text[AMOUNT_SIZE];

	for (size_t index = 0; index < ARRAY_LENGTH(amounts); index++)
		printf("%s%8s", index ? " " : "", amount(amounts[index], text));
}

static void print_reason(unsigned reason)
{
	if (reason == REASON_NONE)
		puts("  -");
	else
		printf("  %s: %s\n", reason_name(reason), reason_words(reason));
}

static void print_state_json(const struct shown_stream *stream, const struct stream_figures *traffic)
{
	printf("\"path\": \"%s\", \"reason\": \"%s\", \"explanation\": \"%s\", \"fast_bytes\": %" PRIu64
	       ", \"kernel_bytes\": %" PRIu64 ", \"send_rate\": %.0f, \"receive_rate\": %.0f, \"queue\": %" PRIu64
	       ", \"memory\": %" PRIu64,
	       stream->path, reason_name(stream->reason), reason_words(stream->reason), traffic->fast_bytes,
	       traffic->kernel_bytes, traffic->send_rate, traffic->receive_rate, traffic->queue, traffic->memory);
}

static void print_age(double seconds)
{
	if (seconds < 0)
		printf(" %5s", "-");
	else if (seconds < 600)
		printf(" %4.0fs", seconds);
	else if (seconds < 36000)
		printf(" %4.0fm", seconds / 60);
	else
		printf(" %4.0fh", seconds / 3600);
}

static void print_streams_json(const struct view *view)
{
	putchar('[');
	for (size_t index = 0; index < view->count; index++) {
		const struct shown_stream *stream = &view->streams[index];

		printf("%s{", separator(index));
		print_process_json(stream->process);
		printf(", \"local\": \"%s\", \"peer\": \"%s\", ", stream->local, stream->peer);
		print_state_json(stream, &stream->traffic);
		if (stream->age < 0)
			printf(", \"age\": null}");
		else
			printf(", \"age\": %.3f}", stream->age);
	}
	puts("]");
}

static int widest_path(const struct view *view)
{
	int width = strlen("PATH");

	for (size_t index = 0; index < view->count; index++)
		width = most(width, strlen(view->streams[index].path));
	return width;
}

void view_streams(const struct view *view)
{
	int program = widest_name(view), address = 0, path = widest_path(view);
	const struct shown_stream *end = view->streams + view->count;

	if (view->json) {
		print_streams_json(view);
		return;
	}
	for (const struct shown_stream *each = view->streams; each < end; each++)
		address = most(address, most(strlen(each->local), strlen(each->peer)));
	printf("%7s %-*s %-*s %-*s %-*s ", "PID", program, "PROGRAM", address, "LOCAL", address, "PEER", path, "PATH");
	print_traffic_heading();
	printf(" %5s  WHY NOT FASTER\n", "AGE");
	for (const struct shown_stream *each = view->streams; each < end; each++) {
		print_process(each->process, program);
		printf("%-*s %-*s %-*s ", address, each->local, address, each->peer, path, each->path);
		print_traffic(&each->traffic);
		print_age(each->age);
		print_reason(each->reason);
	}
}

static int compare_states(const void *first, const void *second)
{
	const struct shown_stream *a = first, *b = second;

	return strcmp(b->path, a->path) ?: (a->reason > b->reason) - (a->reason < b->reason);
}

/* Adds up the streams that are like the first, and returns how many there are. */
static size_t add_up(const struct shown_stream *streams, size_t limit, struct stream_figures *sum)
{
	size_t count = 0;

	for (; count < limit && !compare_states(streams, &streams[count]); count++) {
		const struct stream_figures *part = &streams[count].traffic;

		sum->fast_bytes += part->fast_bytes;
		sum->kernel_bytes += part->kernel_bytes;
		sum->queue += part->queue;
		sum->memory += part->memory;
		sum->send_rate += part->send_rate;
		sum->receive_rate += part->receive_rate;
	}
	return count;
}

void view_summary(const struct view *view)
{
	int path = widest_path(view);

	qsort(view->streams, view->count, sizeof(*view->streams), compare_states);
	if (view->json) {
		putchar('[');
	} else {
		printf("STREAMS %-*s ", path, "PATH");
		print_traffic_heading();
		puts("  WHY NOT FASTER");
	}
	for (size_t index = 0, count; index < view->count; index += count) {
		const struct shown_stream *first = &view->streams[index];
		struct stream_figures sum = { 0 };

		count = add_up(first, view->count - index, &sum);
		if (view->json) {
			printf("%s{\"streams\": %zu, ", separator(index), count);
			print_state_json(first, &sum);
			putchar('}');
		} else {
			printf("%7zu %-*s ", count, path, first->path);
			print_traffic(&sum);
			print_reason(first->reason);
		}
	}
	if (view->json)
		puts("]");
}

static size_t count_streams(const struct view *view, const struct process *process, bool only_fast)
{
	size_t count = 0;

	for (const struct shown_stream *each = view->streams; each < view->streams + view->count; each++)
		count += each->process == process && !(only_fast && strcmp(each->path, path_name(PATH_KERNEL)) == 0);
	return count;
}

static const char *state_of(const struct process *process)
{
	if (process->facts.refused)
		return "refused";
	return process->off ? "off" : "on";
}

static void print_settings_json(const struct process *process)
{
	char text[SETTINGS_GIVEN_SIZE], *rest = memcpy(text, process->facts.settings, sizeof(text));

	if (!process->has_facts || process->facts.refused) {
		printf("null");
		return;
	}
	putchar('{');
	for (size_t index = 0; rest && *rest; index++) {
		char *value = strsep(&rest, "\n"), *name = strsep(&value, "=");

		printf("%s", separator(index));
		print_json_string(name);
		printf(": ");
		print_json_string(value ?: "");
	}
	putchar('}');
}

static void print_processes_json(const struct view *view)
{
	putchar('[');
	for (size_t index = 0; index < view->process_count; index++) {
		const struct process *process = view->processes[index];

		printf("%s{", separator(index));
		print_process_json(process);
		printf(", \"version\": ");
		print_json_string(process_release(process));
		printf(", \"library\": ");
		print_json_string(process->library);
		printf(", \"state\": \"%s\", \"streams\": %zu, \"fast_streams\": %zu, \"settings\": ",
		       state_of(process), count_streams(view, process, false), count_streams(view, process, true));
		print_settings_json(process);
		putchar('}');
	}
	puts("]");
}

void view_processes(const struct view *view)
{
	int program = widest_name(view);
	char text[SETTINGS_GIVEN_SIZE];

	if (view->json) {
		print_processes_json(view);
		return;
	}
	printf("%7s %-*s %-8s %-7s %7s %7s  SETTINGS\n", "PID", program, "PROGRAM", "VERSION", "STATE", "STREAMS",
	       "FAST");
	for (size_t index = 0; index < view->process_count; index++) {
		const struct process *process = view->processes[index];

		print_process(process, program);
		printf("%-8s %-7s %7zu %7zu  ", process_release(process), state_of(process),
		       count_streams(view, process, false), count_streams(view, process, true));
		puts(process_settings(process, text));
	}
}
