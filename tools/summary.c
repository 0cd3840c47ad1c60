#include "tools/summary.h"

#include <stdio.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "config.h"
#include "rstream/base/reason.h"
#include "tools/device.h"

enum { COLUMNS = 5, WIDTH = 18 };

static const struct column {
	const char *title;
	int decimals;
	size_t field;
} columns[COLUMNS] = {
	{ "round trip, us", 1, offsetof(struct measurement, median) },
	{ "requests/s", 0, offsetof(struct measurement, requests) },
	{ "CPU us/request", 2, offsetof(struct measurement, request_cpu) },
	{ "bulk, MB/s", 0, offsetof(struct measurement, megabytes) },
	{ "CPU s/GB", 2, offsetof(struct measurement, bulk_cpu) },
};

static double figure(const struct summary_row *row, const struct column *column)
{
	return *(const double *)((const char *)&row->result + column->field);
}

/* Why a row has no figures, or NULL. */
static const char *excuse(const struct summary_row *row, bool is_kernel)
{
	if (!row->offered)
		return "not offered";
	if (!row->result.complete)
		return "failed";
	if (is_kernel || row->result.fast)
		return NULL;
	return row->result.megabytes > 0 ? "partly on kernel" : reason_name(row->result.reason);
}

static void print_row(const struct summary_row *row, const struct summary_row *kernel)
{
	const char *why = excuse(row, row == kernel);

	printf("| %-10s |", row->path);
	for (const struct column *column = columns; column < columns + COLUMNS; column++) {
		double value = figure(row, column), base = kernel->result.complete ? figure(kernel, column) : 0;
		char cell[64];

		if (why)
			snprintf(cell, sizeof(cell), "%s", column == columns ? why : "");
		else if (row == kernel || base <= 0)
			snprintf(cell, sizeof(cell), "%.*f", column->decimals, value);
		else
			snprintf(cell, sizeof(cell), "%.*f (%.2fx)", column->decimals, value, value / base);
		printf(" %*s |", WIDTH, cell);
	}
	putchar('\n');
}

void summary_print(const struct summary_row *rows, unsigned count, const struct sockaddr_storage *local)
{
	struct utsname system = { 0 };

	uname(&system);
	printf("\nfabsock " PACKAGE_VERSION " on Linux %s, %s, %ld CPUs\n", system.release, system.machine,
	       sysconf(_SC_NPROCESSORS_ONLN));
	device_print(local);
	printf("Requests are 64 bytes, on %d streams. CPU time is that of both ends. Brackets give the ratio to the "
	       "kernel.\n",
	       MEASURE_STREAMS);
	printf("\n| %-10s |", "path");
	for (int index = 0; index < COLUMNS; index++)
		printf(" %*s |", WIDTH, columns[index].title);
	printf("\n|------------|");
	for (int index = 0; index < COLUMNS; index++)
		printf("%.*s:|", WIDTH + 1, "--------------------------------");
	putchar('\n');
	for (unsigned index = 0; index < count; index++)
		print_row(&rows[index], rows);
}
