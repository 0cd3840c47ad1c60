#include "tools/survey/views.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "tools/command.h"
#include "tools/survey/advice.h"
#include "tools/text.h"

enum { CELL_SIZE = 3 * PROGRAM_NAME_SIZE, NAMES_SHOWN = 2 };
enum { SERVICE, SERVER, CLIENTS, PEERS, OPEN, OPENED, CALLS, BYTES, LIFE, KERNEL, COLUMNS };

static const char *const titles[COLUMNS] = { "SERVICE", "SERVER",  "CLIENTS", "PEERS", "OPEN",
					     "NEW/s",	"CALLS/s", "BYTES/s", "LIFE",  "KERNEL" };
static const char *const places[] = { "namespace", "container", "host" };

struct table_line {
	char cells[COLUMNS][CELL_SIZE];
};

static bool is_first_of_its_name(const struct process_set *set, size_t index)
{
	for (size_t earlier = 0; earlier < index; earlier++)
		if (strcmp(set->processes[earlier]->program, set->processes[index]->program) == 0)
			return false;
	return *set->processes[index]->program;
}

static void write_names(char cell[CELL_SIZE], const struct process_set *set)
{
	size_t names = 0;

	for (size_t index = 0; index < set->count; index++)
		if (is_first_of_its_name(set, index) && names++ < NAMES_SHOWN)
			snprintf(cell + strlen(cell), CELL_SIZE - strlen(cell), "%s%s", *cell ? "," : "",
				 set->processes[index]->program);
	if (names > NAMES_SHOWN)
		snprintf(cell + strlen(cell), CELL_SIZE - strlen(cell), ",+%zu", names - NAMES_SHOWN);
	make_printable(cell);
}

/* The line starts zeroed. A cell without a value stays empty. */
static void write_line(struct table_line *line, const struct survey_row *row)
{
	const struct observation *seen = &row->seen;

	snprintf(line->cells[SERVICE], CELL_SIZE, "%s", row->service);
	write_names(line->cells[SERVER], &row->sides[SIDE_SERVER]);
	write_names(line->cells[CLIENTS], &row->sides[SIDE_CLIENT]);
	snprintf(line->cells[PEERS], CELL_SIZE, "%s", row->has_peers ? places[seen->place] : "");
	snprintf(line->cells[OPEN], CELL_SIZE, "%u", seen->open);
	snprintf(line->cells[OPENED], CELL_SIZE, "%.0f", row->opened);
	snprintf(line->cells[CALLS], CELL_SIZE, "%.0f", seen->calls);
	amount(seen->bytes, line->cells[BYTES]);
	if (seen->life == LASTING_LIFE)
		snprintf(line->cells[LIFE], CELL_SIZE, "long");
	else if (seen->life)
		snprintf(line->cells[LIFE], CELL_SIZE, "%" PRIu32, seen->life);
	if (seen->cpu > 0)
		snprintf(line->cells[KERNEL], CELL_SIZE, "%.0f%%", 100 * seen->kernel_cpu / seen->cpu);
}

static void print_cell(const char *text, int column, int width)
{
	int blanks = width - text_width(*text ? text : "-");

	printf("%*s%s%*s  ", column < OPEN ? 0 : blanks, "", *text ? text : "-", column < OPEN ? blanks : 0, "");
}

static void print_steps(const struct survey_row *row)
{
	size_t count;
	struct advice_step *steps = advice_steps(row, &count);

	printf("\nFor %s, add these lines and restart both ends:\n", row->service);
	for (size_t index = 0; index < count; index++)
		printf("  # in %s\n  %s\n", make_printable(steps[index].where), make_printable(steps[index].line));
	free(steps);
}

void survey_print_table(const struct survey_row *rows, size_t count)
{
	struct table_line *lines = memset(resize(NULL, count, sizeof(*lines)), 0, count * sizeof(*lines));
	int widths[COLUMNS];
	char text[ADVICE_SIZE];

	for (size_t index = 0; index < count; index++)
		write_line(&lines[index], &rows[index]);
	for (int column = 0; column < COLUMNS; column++) {
		widths[column] = text_width(titles[column]);
		for (size_t index = 0; index < count; index++)
			widths[column] = most(widths[column], text_width(lines[index].cells[column]));
		print_cell(titles[column], column, widths[column]);
	}
	puts("VERDICT");
	for (size_t index = 0; index < count; index++) {
		for (int column = 0; column < COLUMNS; column++)
			print_cell(lines[index].cells[column], column, widths[column]);
		if (rows[index].judgement.finding != FINDING_GAIN)
			printf("%s: ", advice_name(&rows[index]));
		puts(make_printable(advice_explain(&rows[index], text)));
	}
	for (size_t index = 0; index < count; index++)
		if (rows[index].judgement.finding == FINDING_GAIN)
			print_steps(&rows[index]);
	free(lines);
}

/* NULL gives null. */
static void print_text_member(const char *name, const char *text)
{
	printf(", \"%s\": ", name);
	if (text)
		print_json_string(text);
	else
		printf("null");
}

static void print_number_member(const char *name, bool known, int decimals, double number)
{
	if (known)
		printf(", \"%s\": %.*f", name, decimals, number);
	else
		print_text_member(name, NULL);
}

static void print_processes_json(const char *name, const struct process_set *set)
{
	printf(", \"%s\": [", name);
	for (size_t index = 0; index < set->count; index++) {
		const struct watched_process *process = set->processes[index];

		printf("%s{\"pid\": %d", index ? ", " : "", process->pid);
		print_text_member("program", process->program);
		print_text_member("unit", process->unit);
		print_text_member("obstacle", obstacle_name(process->reach.obstacle));
		putchar('}');
	}
	putchar(']');
}

static void print_steps_json(const struct survey_row *row)
{
	size_t count = 0;
	struct advice_step *steps = row->judgement.finding == FINDING_GAIN ? advice_steps(row, &count) : NULL;

	printf(", \"steps\": [");
	for (size_t index = 0; index < count; index++) {
		printf("%s{\"where\": ", index ? ", " : "");
		print_json_string(steps[index].where);
		print_text_member("line", steps[index].line);
		putchar('}');
	}
	putchar(']');
	free(steps);
}

static void print_row_json(const struct survey_row *row)
{
	const struct observation *seen = &row->seen;
	const struct judgement *judgement = &row->judgement;
	bool is_judged = judgement->finding != FINDING_QUIET && judgement->finding != FINDING_PRELOADED;
	char text[ADVICE_SIZE];

	printf("{\"service\": \"%s\", \"namespace\": %ju", row->service, (uintmax_t)row->namespace);
	print_processes_json("servers", &row->sides[SIDE_SERVER]);
	print_processes_json("clients", &row->sides[SIDE_CLIENT]);
	print_text_member("peers", row->has_peers ? places[seen->place] : NULL);
	printf(", \"open\": %u, \"new_rate\": %.1f, \"call_rate\": %.0f, \"byte_rate\": %.0f", seen->open, row->opened,
	       seen->calls, seen->bytes);
	print_number_member("life", seen->life && seen->life != LASTING_LIFE, 0, seen->life);
	print_number_member("kernel_share", seen->cpu > 0, 2, seen->cpu > 0 ? seen->kernel_cpu / seen->cpu : 0);
	print_text_member("verdict", advice_name(row));
	print_text_member("explanation", advice_explain(row, text));
	print_text_member("path", is_judged ? path_name(judgement->path) : NULL);
	print_number_member("least_gain", judgement->most_gain > 0, 2, judgement->least_gain);
	print_number_member("most_gain", judgement->most_gain > 0, 2, judgement->most_gain);
	print_steps_json(row);
	putchar('}');
}

void survey_print_json(const struct survey_row *rows, size_t count)
{
	putchar('[');
	for (size_t index = 0; index < count; index++) {
		fputs(index ? ", " : "", stdout);
		print_row_json(&rows[index]);
	}
	puts("]");
}
