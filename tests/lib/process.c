/* Random numbers, the pattern, options, shared memory and child processes. */
#include <dirent.h>
#include <linux/futex.h>
#include <stdarg.h>
#include <sys/stat.h>

#include "tests/lib/lib.h"

void fail(const char *format, ...)
{
	char line[1000];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(line, sizeof(line), format, arguments);
	va_end(arguments);
	fprintf(stderr, "%s\n", line);
	for (;;)
		sys(exit_group, 1);
}

/* SplitMix64, which takes any seed. */
uint64_t random_next(uint64_t *state)
{
	uint64_t value = *state += UINT64_C(0x9e3779b97f4a7c15);

	value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
	value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
	return value ^ value >> 31;
}

uint64_t random_size(uint64_t *state, uint64_t limit)
{
	uint64_t scale = UINT64_C(2) << random_below(state, 64 - __builtin_clzll(limit));

	return 1 + random_below(state, least(scale, limit));
}

unsigned random_weighted(uint64_t *state, const unsigned *weights, size_t stride, unsigned count)
{
	size_t step = stride / sizeof(*weights);
	unsigned total = 0, index = 0;

	for (unsigned i = 0; i < count; i++)
		total += weights[i * step];
	for (unsigned left = random_below(state, most(total, 1)); left >= weights[index * step]; index++)
		left -= weights[index * step];
	return index;
}

static uint8_t pattern[PATTERN_PERIOD + PATTERN_SPAN];

__attribute__((constructor)) static void fill_pattern(void)
{
	uint64_t state = 1;

	for (size_t at = 0; at < PATTERN_PERIOD; at += sizeof(uint64_t)) {
		uint64_t value = random_next(&state);

		memcpy(pattern + at, &value, sizeof(value));
	}
	memcpy(pattern + PATTERN_PERIOD, pattern, PATTERN_SPAN);
}

const uint8_t *pattern_at(uint64_t offset)
{
	return pattern + offset % PATTERN_PERIOD;
}

int pattern_file(void)
{
	int fd = MUST(memfd_create("pattern", MFD_CLOEXEC));

	CHECK(write(fd, pattern, sizeof(pattern)) == sizeof(pattern));
	return fd;
}

void pause_for(uint64_t time)
{
	struct timespec left = clock_timespec(time);

	while (time && nanosleep(&left, &left))
		;
}

const char *checked_preload(const char *list)
{
	const char *colon = strrchr(list, ':');

	if (access(colon ? colon + 1 : list, R_OK))
		fail("%s: %m", list);
	return list;
}

const char *parse_options(int count, char **arguments, const struct number_option *numbers, const char *usage)
{
	const char *preload = NULL;

	for (int i = 1; i < count; i += 2) {
		const struct number_option *option = numbers;
		char *value = arguments[i + 1], *rest;

		if (!value || strncmp(arguments[i], "--", 2) != 0)
			fail("%s", usage);
		if (!strcmp(arguments[i], "--preload")) {
			preload = checked_preload(value);
			continue;
		}
		while (option->name && strcmp(option->name, arguments[i] + 2) != 0)
			option++;
		if (!option->name)
			fail("%s", usage);
		*option->value = strtoull(value, &rest, 10);
		if (*rest || rest == value)
			fail("%s takes a number, not '%s'", arguments[i], value);
	}
	return preload;
}

void *shared_map(int fd, size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);

	CHECK(memory != MAP_FAILED);
	return memory;
}

void *shared_new(size_t size, int *fd)
{
	if (!fd)
		return shared_map(-1, size);
	*fd = MUST(memfd_create("board", 0));
	MUST(ftruncate(*fd, size));
	return shared_map(*fd, size);
}

void word_set(_Atomic uint32_t *word, uint32_t value)
{
	if (atomic_exchange(word, value) != value)
		sys(futex, word, FUTEX_WAKE, INT_MAX);
}

void word_add(_Atomic uint32_t *word)
{
	++*word;
	sys(futex, word, FUTEX_WAKE, INT_MAX);
}

bool word_await(_Atomic uint32_t *word, uint32_t value, uint64_t deadline)
{
	struct timespec until = clock_timespec(deadline);

	for (uint32_t seen; (seen = *word) < value;)
		if (sys(futex, word, FUTEX_WAIT_BITSET, seen, deadline == NEVER ? NULL : &until, 0,
			FUTEX_BITSET_MATCH_ANY) == -ETIMEDOUT)
			return *word >= value;
	return true;
}

void exec_self(const char *preload, char *const arguments[])
{
	MUST(preload ? setenv("LD_PRELOAD", preload, 1) : unsetenv("LD_PRELOAD"));
	execv("/proc/self/exe", arguments);
	fail("cannot run %s again: %m", arguments[0]);
}

static bool preloaded;

__attribute__((constructor)) static void note_preload(void)
{
	preloaded = getenv("LD_PRELOAD");
}

bool is_preloaded(void)
{
	return preloaded;
}

bool transport_is_fabric(void)
{
	const char *transport = getenv("FABSOCK_TRANSPORT");

	return transport && strcmp(transport, "shm") != 0;
}

pid_t fork_tied(void)
{
	pid_t child = MUST(fork());

	if (!child)
		sys(prctl, PR_SET_PDEATHSIG, SIGKILL);
	return child;
}

int reap(pid_t child)
{
	int status;

	while (waitpid(child, &status, 0) < 0)
		CHECK(errno == EINTR);
	return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

bool has_exited(pid_t child)
{
	siginfo_t info = { 0 };

	return child && waitid(P_PID, child, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid;
}

uint64_t inode_of(int fd)
{
	struct stat status;

	MUST(fstat(fd, &status));
	return status.st_ino;
}

unsigned count_entries(const char *folder)
{
	DIR *listing = opendir(folder);
	unsigned count = 0;

	CHECK(listing);
	for (struct dirent *entry; (entry = readdir(listing));)
		count += entry->d_name[0] != '.';
	closedir(listing);
	return count;
}
