/* What is left in a process's memory. */
#include "tests/scenarios/scenario.h"

/* A copy leaves only its last bytes in registers, so those are searched for. */
enum { SECRET_SIZE = 128, TAIL = 32, CHUNK = 1 << 16 };

/* Computed anew each time, so that the search for it leaves no copy. */
static uint8_t secret_byte(size_t at)
{
	static volatile uint8_t step = 37;

	return 0x80 | (uint8_t)(at * at * step + at);
}

static bool holds_secret(const volatile uint8_t *bytes, size_t length)
{
	for (size_t start = 0; start + TAIL <= length; start++) {
		size_t same = 0;

		while (same < TAIL && bytes[start + same] == secret_byte(SECRET_SIZE - TAIL + same))
			same++;
		if (same == TAIL)
			return true;
	}
	return false;
}

/* Through /proc, since another thread may unmap the range. */
static bool range_holds_secret(int memory, uintptr_t start, uintptr_t end)
{
	static uint8_t chunk[CHUNK + TAIL];
	bool found = false;

	for (; start < end && !found; start += CHUNK) {
		ssize_t length = pread(memory, chunk, least(sizeof chunk, end - start), start);

		found = length > 0 && holds_secret(chunk, length);
		explicit_bzero(chunk, sizeof chunk);
	}
	return found;
}

enum scope { DUMPED_MEMORY, ALL_MEMORY };

static bool memory_holds_secret(enum scope scope)
{
	FILE *maps = fopen("/proc/self/smaps", "r");
	int memory = MUST(open("/proc/self/mem", O_RDONLY));
	uintptr_t start = 0, end = 0;
	bool found = false;

	CHECK(maps);
	for (char line[512]; !found && fgets(line, sizeof line, maps);) {
		uintptr_t first, last;

		if (sscanf(line, "%lx-%lx ", &first, &last) == 2) {
			start = first;
			end = last;
		} else if (!strncmp(line, "VmFlags:", 8) && strstr(line, " wr") &&
			   (scope == ALL_MEMORY || !strstr(line, " dd"))) {
			found = range_holds_secret(memory, start, end);
		}
	}
	fclose(maps);
	close(memory);
	return found;
}

/* The kernel saves the vector registers on a handler's stack, as it does in a core dump. */
static void save_registers(void)
{
	static char stack[1 << 16];

	MUST(sigaltstack(&(stack_t){ .ss_sp = stack, .ss_size = sizeof stack }, NULL));
	MUST(raise(SIGUSR1));
}

/* Sends the secret over a link, reads its echo, and wipes both. */
static int pass_secret(void)
{
	static volatile uint8_t secret[SECRET_SIZE];

	skip_if_sanitized();
	handle(SIGUSR1, empty_handler, SA_ONSTACK);
	int fd = open_stream(NULL);
	uint64_t before = kernel_received(fd);

	for (size_t i = 0; i < SECRET_SIZE; i++)
		secret[i] = secret_byte(i);
	CHECK(write(fd, (void *)secret, SECRET_SIZE) == SECRET_SIZE);
	CHECK(recv(fd, (void *)secret, SECRET_SIZE, MSG_WAITALL) == SECRET_SIZE);
	save_registers();
	CHECK(!is_preloaded() || kernel_received(fd) == before);
	CHECK(holds_secret(secret, SECRET_SIZE) && memory_holds_secret(DUMPED_MEMORY));
	for (size_t i = 0; i < SECRET_SIZE; i++)
		secret[i] = 0;
	return fd;
}

SCENARIO(wiped_bytes_are_in_no_core_dump)
{
	int fd = pass_secret();

	CHECK(!memory_holds_secret(DUMPED_MEMORY));
	finish(fd);
}

static void expect_no_secret(int fd)
{
	(void)fd;
	CHECK(!memory_holds_secret(ALL_MEMORY));
}

SCENARIO(wiped_bytes_are_in_no_child)
{
	int fd = pass_secret();

	CHECK(reap(in_child(expect_no_secret, fd)) == 0);
	finish(fd);
}
