/* Calls that go round the dynamic linker's usual order. */
#include <dlfcn.h>
#include <ucontext.h>

#include "tests/scenarios/plugin.h"
#include "tests/scenarios/scenario.h"

#if defined(__x86_64__)
#define FIRST_VERSION "GLIBC_2.2.5"
#else
#define FIRST_VERSION "GLIBC_2.17"
#endif

static const char *module_path(const char *name)
{
	static char path[2 * PATH_MAX];

	snprintf(path, sizeof(path), "%.*s/.libs/%s.so", (int)(strrchr(program, '/') - program), program, name);
	return path;
}

static const struct plugin *plugin_of(void *handle)
{
	if (!handle)
		fail("%s", dlerror());
	return dlsym(handle, "plugin");
}

/* A sanitizer's dlopen refuses the flag. */
static const struct plugin *load_deep(const char *name)
{
	return plugin_of(dlopen(module_path(name), RTLD_LAZY | RTLD_DEEPBIND));
}

/* The host and the plugin take turns in both directions. Returns how many of the bytes the kernel counted. */
static uint64_t take_turns(int fd, const struct plugin *plugin)
{
	uint64_t before = kernel_bytes(fd);
	uint8_t byte;

	for (int i = 0; i < 100; i++)
		CHECK((i % 2 ? write : plugin->write)(fd, pattern_at(i), 1) == 1);
	for (int i = 0; i < 100; i++)
		CHECK((i % 3 ? read : plugin->read)(fd, &byte, 1) == 1 && byte == *pattern_at(i));
	return kernel_bytes(fd) - before;
}

static void share_at_speed(int fd, const struct plugin *plugin)
{
	CHECK(take_turns(fd, plugin) == 0 || !is_preloaded());
	finish(fd);
}

SCENARIO(deep_plugin_is_loaded_before_the_stream)
{
	skip_if_sanitized();
	const struct plugin *plugin = load_deep("plugin_now");

	share_at_speed(open_stream(NULL), plugin);
}

SCENARIO(deep_plugin_binds_lazily_on_a_busy_stream)
{
	skip_if_sanitized();
	int fd = open_stream(NULL);

	share_at_speed(fd, load_deep("plugin_lazy"));
}

#ifdef __GLIBC__

SCENARIO(deep_plugin_loads_another_from_its_own_folder)
{
	skip_if_sanitized();
	int fd = open_stream(NULL);
	void *handle;

	load_deep("plugin_lazy")->load("$ORIGIN/plugin_now.so", false, &handle);
	share_at_speed(fd, plugin_of(handle));
}

#endif

SCENARIO(deep_plugin_writes_in_its_constructor)
{
	skip_if_sanitized();
	int fd = open_loaded();
	char text[16];

	snprintf(text, sizeof(text), "%d", fd);
	MUST(setenv(GREETED_FD, text, 1));
	load_deep("plugin_now");
	expect_pattern(fd, LOAD);
	CHECK(read(fd, text, 1) == 1 && text[0] == '!');
	expect_fast(fd);
	finish(fd);
}

SCENARIO(deep_plugin_closes_and_a_file_takes_the_number)
{
	skip_if_sanitized();
	int fd = open_stream(expect_end);
	char text[4];

	MUST(load_deep("plugin_lazy")->close(fd));
	CHECK(reap(peer) == 0);
	for (int opened = -1; opened != fd;)
		CHECK((opened = MUST(open("/tmp", O_TMPFILE | O_RDWR, 0600))) <= fd);
	CHECK(write(fd, "file", 4) == 4 && pread(fd, text, 4, 0) == 4 && memcmp(text, "file", 4) == 0);
}

SCENARIO(functions_from_libcs_handle)
{
	void *libc = dlopen("libc.so.6", RTLD_LAZY);

	share_at_speed(open_stream(NULL),
		       &(struct plugin){ .read = dlsym(libc, "read"), .write = dlvsym(libc, "write", FIRST_VERSION) });
}

SCENARIO(functions_from_the_handle_of_a_library_that_needs_libc)
{
	void *library = dlopen("libm.so.6", RTLD_LAZY);

	share_at_speed(open_stream(NULL),
		       &(struct plugin){ .read = dlsym(library, "read"), .write = dlsym(library, "write") });
}

#ifdef __GLIBC__

SCENARIO(plugin_in_a_new_namespace_gets_kernel_tcp)
{
	skip_if_sanitized();
	int fd = open_loaded();
	void *handle;

	load_deep("plugin_lazy")->load("$ORIGIN/plugin_now.so", true, &handle);
	carry_on(fd);
	for (int i = 0; i < 10; i++)
		CHECK(take_turns(fd, plugin_of(handle)) > 0);
	CHECK(!is_preloaded() || reason_of(fd) == REASON_DIRECT);
	finish(fd);
}

#endif

SCENARIO(dlmopen_in_the_first_namespace_costs_nothing)
{
	skip_if_sanitized();
	int fd = open_stream(NULL);

	share_at_speed(fd, plugin_of(dlmopen(LM_ID_BASE, module_path("plugin_now"), RTLD_NOW | RTLD_DEEPBIND)));
}

typedef void read_callback(int fd);

/* Starts the scenario again with the interposer beside the preload. Returns where its callback is kept. */
static read_callback **with_interposer(const char *scenario, bool ahead)
{
	read_callback **callback = dlsym(RTLD_DEFAULT, "before_read");
	const char *ours = getenv("LD_PRELOAD"), *other = module_path("interposer");
	char *list;

	skip_if_sanitized();
	if (callback)
		return callback;
	if (!is_preloaded())
		skip("it is about the order of two preloads");
	MUST(asprintf(&list, "%s:%s", ahead ? other : ours, ahead ? ours : other));
	exec_self(list, (char *[]){ "scenarios", "--one", (char *)scenario, NULL });
}

#ifdef __GLIBC__

static ucontext_t coroutines[2];
static int running, far_end;
static unsigned reads_seen;

static void switch_until_readable(int fd)
{
	reads_seen++;
	while (poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, 0) == 0) {
		running = !running;
		MUST(swapcontext(&coroutines[!running], &coroutines[running]));
	}
}

static void echo_far_end(void)
{
	echo(far_end);
}

/* Both ends are in one thread, so a read that the interposer does not see never returns. */
static void play_in_coroutines(read_callback **callback)
{
	static char stack[1 << 20];
	uint16_t port;
	int listener = listen_on(FAMILY_IPV4, &port), fd = dial(FAMILY_IPV4, port);

	far_end = answer(listener);
	MUST(getcontext(&coroutines[1]));
	coroutines[1].uc_stack = (stack_t){ .ss_sp = stack, .ss_size = sizeof(stack) };
	makecontext(&coroutines[1], echo_far_end, 0);
	*callback = switch_until_readable;
	expect_fast(fd);
	reads_seen = 0;
	round_trip(fd);
	CHECK(reads_seen >= 2);
	*callback = NULL;
}

SCENARIO(coroutine_library_ahead_of_the_preload)
{
	play_in_coroutines(with_interposer(__func__, true));
}

SCENARIO(coroutine_library_behind_the_preload)
{
	play_in_coroutines(with_interposer(__func__, false));
}

#else

SCENARIO(interposer_behind_the_preload_gets_kernel_tcp)
{
	with_interposer(__func__, false);
	int fd = open_cold(NULL);

	for (int i = 0; i < 10; i++)
		CHECK(take_turns(fd, &(struct plugin){ .read = read, .write = write }) > 0);
	finish(fd);
}

#endif
