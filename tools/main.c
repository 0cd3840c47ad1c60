#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config.h"
#include "rstream/base/settings.h"
#include "tools/command.h"
#include "tools/keygen.h"

static const struct {
	const char *name, *purpose;
	int (*main)(int argc, char **argv);
} parts[] = {
	{ "survey", "say which of this host's services would gain, and change nothing", survey_main },
	{ "run", "run a program with its busy TCP streams accelerated", run_main },
	{ "status", "list the streams of running programs, with their paths", status_main },
	{ "metrics", "print their counters for Prometheus", metrics_main },
	{ "off", "hand the streams of running programs back to kernel TCP", switch_main },
	{ "on", "undo that", switch_main },
	{ "doctor", "check this host or a process, and say how to mend what is wrong", doctor_main },
	{ "bench", "measure kernel TCP and each transport", bench_main },
	{ "keygen", "make the key that hosts share", keygen_main },
};

static char title[32] = "fabsock";

__attribute__((format(printf, 1, 0))) static void complain_list(const char *format, va_list values)
{
	char text[2 * PATH_MAX];

	vsnprintf(text, sizeof(text), format, values);
	fprintf(stderr, "%s: %s\n", title, text);
}

void complain(const char *format, ...)
{
	va_list values;

	va_start(values, format);
	complain_list(format, values);
	va_end(values);
}

void fail(int status, const char *format, ...)
{
	va_list values;

	va_start(values, format);
	complain_list(format, values);
	va_end(values);
	exit(status);
}

static void print_version(void)
{
	if (*build_commit)
		printf("fabsock " PACKAGE_VERSION " (%s)\n", build_commit);
	else
		puts("fabsock " PACKAGE_VERSION);
}

int next_option(int argc, char **argv, const char *letters, const struct option *options, const char *usage)
{
	int option = getopt_long(argc, argv, letters, options, NULL);
	const char *word = argv[optind - 1];

	if (option == 'h') {
		fputs(usage, stdout);
		exit(EXIT_SUCCESS);
	}
	if (option == ':')
		fail(EXIT_USAGE, "%s needs a value; see %s --help", word, title);
	if (option == '?' && optopt && strncmp(word, "--", 2) != 0)
		fail(EXIT_USAGE, "-%c is not an option; see %s --help", optopt, title);
	if (option == '?')
		fail(EXIT_USAGE, "%s is not an option; see %s --help", word, title);
	return option;
}

void load_settings(void)
{
	char error[SETTINGS_ERROR_SIZE];

	if (!settings_load(error, sizeof(error)))
		fail(EXIT_USAGE, "%s", error);
	if (settings.warning[0])
		complain("warning: %s", settings.warning);
}

void *resize(void *items, size_t count, size_t size)
{
	items = reallocarray(items, count ?: 1, size);
	if (!items)
		fail(EXIT_FAILURE, "out of memory");
	return items;
}

const char *amount(double bytes, char text[AMOUNT_SIZE])
{
	static const char *const units[] = { "B", "kB", "MB", "GB", "TB", "PB", "EB" };
	size_t unit = 0;

	for (; bytes >= 999.5 && unit + 1 < ARRAY_LENGTH(units); unit++)
		bytes /= 1000;
	snprintf(text, AMOUNT_SIZE, "%.*f %s", unit ? (bytes < 9.995) + (bytes < 99.95) : 0, bytes, units[unit]);
	return text;
}

static void print_usage(FILE *out)
{
	fputs("Usage: fabsock COMMAND [OPTION...]\n"
	      "\n"
	      "Makes unmodified TCP programs faster, over shared memory or a fabric.\n"
	      "\n",
	      out);
	for (size_t index = 0; index < ARRAY_LENGTH(parts); index++)
		fprintf(out, "  %-9s%s\n", parts[index].name, parts[index].purpose);
	fputs("\n"
	      "Run both ends of a connection under fabsock, for example:\n"
	      "  fabsock run -- redis-server\n"
	      "  fabsock run --report -- redis-benchmark -t get\n"
	      "\n"
	      "See fabsock COMMAND --help, fabsock --version, fabsock(1) and fabsock(7).\n",
	      out);
}

static int dispatch(int argc, char **argv)
{
	char *help[] = { argv[1], "--help", NULL };

	if (strcmp(argv[0], "help") == 0 && argc > 1) {
		argc = 2;
		argv = help;
	}
	if (strcmp(argv[0], "--help") == 0 || strcmp(argv[0], "-h") == 0 || strcmp(argv[0], "help") == 0) {
		print_usage(stdout);
		return EXIT_SUCCESS;
	}
	if (strcmp(argv[0], "--version") == 0 || (argc == 2 && strcmp(argv[1], "--version") == 0)) {
		print_version();
		return EXIT_SUCCESS;
	}
	for (size_t index = 0; index < ARRAY_LENGTH(parts); index++) {
		if (strcmp(argv[0], parts[index].name) != 0)
			continue;
		snprintf(title, sizeof(title), "fabsock %s", parts[index].name);
		return parts[index].main(argc, argv);
	}
	fail(EXIT_USAGE,
	     "%s is not a command; the commands are run, status, survey, metrics, off, on, doctor, bench and keygen",
	     argv[0]);
}

int main(int argc, char **argv)
{
	if (argc < 2) {
		print_usage(stderr);
		return EXIT_USAGE;
	}
	int status = dispatch(argc - 1, argv + 1);

	if (fflush(stdout) || ferror(stdout))
		fail(EXIT_FAILURE, "cannot write the output: %s", strerror(errno));
	return status;
}
