/* An input is an environment, a line for each variable. It gives settings within their limits, or a one-line error. */
#include <unistd.h>

#include "rstream/base/settings.h"
#include "tests/fuzz/fuzz.h"

enum { MOST_VARIABLES = 16 };

static void check_settings(void)
{
	char name[TRANSPORT_NAME_SIZE];

	fuzz_check(settings.transport_count <= MAX_TRANSPORTS);
	for (unsigned i = 0; i < settings.transport_count; i++) {
		fuzz_check(settings.transports[i].path > PATH_KERNEL && settings.transports[i].path < PATH_COUNT);
		fuzz_check(strnlen(settings.transports[i].provider, PROVIDER_NAME_SIZE) < PROVIDER_NAME_SIZE);
		fuzz_check(*transport_name(&settings.transports[i], name));
	}
	fuzz_check(settings.side_port_first <= settings.side_port_last);
	fuzz_check(!settings.side_port_first == !settings.side_port_last);
	fuzz_check(strnlen(settings.key_file, SETTING_PATH_SIZE) < SETTING_PATH_SIZE);
	fuzz_check(!settings.key_file[0] || settings.key_file[0] == '/');

	enum reason excluded = settings_exclude(&(struct tuple){ .local_port = 80, .peer_port = 40000 });

	fuzz_check(excluded == REASON_NONE || excluded == REASON_PORT || excluded == REASON_NETWORK);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	char *text = strndup((const char *)data, size), *rest = text, **saved = environ;
	char *variables[MOST_VARIABLES + 1] = { 0 }, error[256] = "";

	/* A valid FABSOCK_REPORT would reach for another process's tally. */
	for (int count = 0; rest && count < MOST_VARIABLES;) {
		char *line = strsep(&rest, "\n");

		if (!strstr(line, "FABSOCK_REPORT"))
			variables[count++] = strdup(line);
	}
	environ = variables;

	bool valid = settings_load(error, sizeof error);

	environ = saved;
	if (valid)
		check_settings();
	else
		fuzz_check(error[0] && strnlen(error, sizeof error) < sizeof error && !strchr(error, '\n'));
	for (char **variable = variables; *variable; variable++)
		free(*variable);
	free(text);
	return 0;
}
