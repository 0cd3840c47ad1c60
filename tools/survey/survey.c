/* fabsock survey */
#include <stdlib.h>

#include "tools/command.h"
#include "tools/survey/views.h"

static const char usage[] = "Usage: fabsock survey [OPTION...]\n"
			    "\n"
			    "Watches this host's TCP services, which need not run under fabsock, and says\n"
			    "which would gain and what stands in the way of the others. It changes nothing.\n"
			    "Run it under the usual load. Root sees every user's programs, and containers.\n"
			    "\n"
			    "  -s, --seconds TIME  watch for so long, from 0.1 to 60; 5 by default\n"
			    "  -j, --json          print a list of objects, on one line\n";

static const struct option options[] = {
	{ "seconds", required_argument, NULL, 's' },
	{ "json", no_argument, NULL, 'j' },
	{ "help", no_argument, NULL, 'h' },
	{ 0 },
};

static double parse_seconds(const char *text)
{
	char *end;
	double seconds = strtod(text, &end);

	if (*end || !(seconds >= 0.1 && seconds <= 60))
		fail(EXIT_USAGE, "--seconds takes a number from 0.1 to 60");
	return seconds;
}

static void warn_of_gaps(const struct watch_result *watch)
{
	if (watch->denied)
		complain("there is no permission to read other users' processes; run this as root to see all");
	if (watch->unlisted)
		complain("the sockets of %zu network namespace%s cannot be listed: that needs sock_diag, and root for "
			 "another's",
			 watch->unlisted, watch->unlisted == 1 ? "" : "s");
	if (watch->deaf)
		complain("the kernel does not report connections that end, so most short ones were missed");
}

int survey_main(int argc, char **argv)
{
	double seconds = 5;
	bool json = false;
	size_t count;

	for (int option; (option = next_option(argc, argv, ":hjs:", options, usage)) != -1;) {
		if (option == 's')
			seconds = parse_seconds(optarg);
		json |= option == 'j';
	}
	if (optind < argc)
		fail(EXIT_USAGE, "it takes only options; see fabsock survey --help");
	struct watch_result watch = watch_host(seconds * SECOND);
	struct survey_row *rows = rows_make(&watch, &count);
	bool may_be_blind = watch.denied || watch.unlisted;

	if (json)
		survey_print_json(rows, count);
	else if (count)
		survey_print_table(rows, count);
	else if (!may_be_blind)
		puts("No TCP service was found.");
	fflush(stdout);
	warn_of_gaps(&watch);
	free(rows);
	return !count && may_be_blind;
}
