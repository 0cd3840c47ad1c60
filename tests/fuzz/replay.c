/*
 * Runs a fuzz target without libFuzzer, and reports in TAP: on the files that are named, or else on those in
 * $FUZZ_SEEDS/PROGRAM. Each is also cut short and damaged in a few fixed ways.
 */
#include <errno.h>
#include <glob.h>
#include <limits.h>
#include <stdbool.h>

#include "tests/fuzz/fuzz.h"

enum { LARGEST_INPUT = 1 << 20, VARIANTS = 32 };

/* The copy has no room to spare, so that a sanitizer sees a read past its end. */
static void run_copy(const uint8_t *data, size_t size, size_t damaged)
{
	uint8_t *copy = malloc(size ? size : 1);

	fuzz_check(copy);
	memcpy(copy, data, size);
	if (damaged < size)
		copy[damaged] ^= 1 << damaged % 8;
	LLVMFuzzerTestOneInput(copy, size);
	free(copy);
}

static bool replay(const char *path)
{
	static uint8_t data[LARGEST_INPUT];
	FILE *file = fopen(path, "rb");

	if (!file)
		return false;

	size_t size = fread(data, 1, sizeof data, file);

	fclose(file);
	run_copy(data, size, SIZE_MAX);
	for (size_t place = 0; place < size; place += size / VARIANTS + 1) {
		run_copy(data, place, SIZE_MAX);
		run_copy(data, size, place);
	}
	return true;
}

static int replay_all(char **paths, size_t count)
{
	int status = 0;

	printf("1..%zu\n", count);
	for (size_t i = 0; i < count; i++) {
		fflush(stdout);

		bool done = replay(paths[i]);

		printf("%s %zu - %s\n", done ? "ok" : "not ok", i + 1, basename(paths[i]));
		status |= !done;
	}
	return status;
}

int main(int argc, char **argv)
{
	const char *folder = getenv("FUZZ_SEEDS"), *name = program_invocation_short_name;
	char pattern[PATH_MAX];
	glob_t seeds;

	if (argc > 1)
		return replay_all(argv + 1, argc - 1);
	/* libtool may run an uninstalled program under this prefix. */
	if (strncmp(name, "lt-", 3) == 0)
		name += 3;
	snprintf(pattern, sizeof pattern, "%s/%s/*", folder ? folder : "tests/fuzz/seeds", name);
	if (glob(pattern, 0, NULL, &seeds)) {
		printf("Bail out! No seed matches %s\n", pattern);
		return 1;
	}

	int status = replay_all(seeds.gl_pathv, seeds.gl_pathc);

	globfree(&seeds);
	return status;
}
