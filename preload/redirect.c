/* This runs before libc and the sanitizers are ready, and must call neither. */
#include "preload/redirect.h"

#include "preload/hook.h"
#include "rstream/base/symbols.h"
#include "rstream/socket/libc.h"

extern struct hook __start_hooks[] __attribute__((visibility("hidden")));
extern struct hook __stop_hooks[] __attribute__((visibility("hidden")));

/* NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name to declare. */
#define for_each_hook(hook) for (struct hook *hook = __start_hooks; hook < __stop_hooks; hook++)

#ifdef __GLIBC__
#define LOADED_OBJECTS (_r_debug.r_map)
#else
extern struct r_debug *_dl_debug_addr;
extern Elf64_Dyn _DYNAMIC[] __attribute__((visibility("hidden")));
#define LOADED_OBJECTS (_dl_debug_addr->r_map)
#endif

bool redirect_was_skipped;

/* musl has another soname in each distribution, and is its own loader. */
static bool is_main_libc(const struct symbols *symbols)
{
	return symbols_same_name(symbols->soname, "libc.so.6") || symbols_find(symbols, "_dl_debug_addr");
}

/* Before glibc 2.34, the others define some of our names as well. */
static bool is_libc(const struct symbols *symbols)
{
	return is_main_libc(symbols) || symbols_same_name(symbols->soname, "libpthread.so.0") ||
	       symbols_same_name(symbols->soname, "librt.so.1") || symbols_same_name(symbols->soname, "libdl.so.2");
}

static bool is_fabsock(const struct symbols *symbols)
{
	return symbols_find(symbols, "fabsock_engine_1");
}

static void *address_of(const struct symbols *symbols, const Elf64_Sym *symbol)
{
	return (void *)(symbols->base + symbol->st_value);
}

static void *find_original(const char *name)
{
	for_each_hook(hook)
	{
		if (hook->name[0] == name[0] && symbols_same_name(hook->name, name))
			return redirect_was_skipped && !redirect_original(hook) ? LIBC_LACKS_IT : hook->original;
	}
	return NULL;
}

static bool redirect_versions(const struct symbols *symbols, const struct symbols_editor *editor, struct hook *hook)
{
	for (Elf64_Sym *symbol = NULL; (symbol = symbols_next(symbols, hook->name, symbol));)
		if (ELF64_ST_TYPE(symbol->st_info) != STT_FUNC ||
		    !symbols_set_value(editor, symbol, (Elf64_Addr)hook->function - symbols->base))
			return false;
	return true;
}

static bool redirect_library(const struct symbols *symbols)
{
	struct symbols_editor editor = { 0 };
	bool complete = true;

	if (!redirect_was_skipped && !symbols_open(&editor, symbols))
		return false;
	for_each_hook(hook)
	{
		const Elf64_Sym *symbol = symbols_find(symbols, hook->name);

		if (symbol && !hook->original && ELF64_ST_TYPE(symbol->st_info) == STT_FUNC)
			hook->original = address_of(symbols, symbol);
		complete &= redirect_was_skipped || redirect_versions(symbols, &editor, hook);
	}
	if (!redirect_was_skipped)
		symbols_close(&editor);
	return complete;
}

static bool redirect_libc(const struct link_map *self)
{
	struct symbols symbols;
	bool complete = true;

	libc_find_original = find_original;
	for (const struct link_map *object = self->l_next; object; object = object->l_next) {
		symbols_read(&symbols, object);
		if (is_libc(&symbols))
			complete &= redirect_library(&symbols);
	}
	return complete;
}

static const struct link_map *find_self(void)
{
	const struct link_map *object = LOADED_OBJECTS;

	while (object && object->l_ld != _DYNAMIC)
		object = object->l_next;
	return object;
}

static const struct link_map *find_libc_after(const struct link_map *self)
{
	struct symbols symbols;

	for (const struct link_map *object = self->l_next; object; object = object->l_next) {
		symbols_read(&symbols, object);
		if (is_main_libc(&symbols))
			return object;
	}
	return NULL;
}

void *redirect_original(const struct hook *hook)
{
	struct symbols symbols;

	if (hook->original)
		return hook->original;
	for (const struct link_map *object = LOADED_OBJECTS; object; object = object->l_next) {
		symbols_read(&symbols, object);

		const Elf64_Sym *symbol = is_libc(&symbols) ? symbols_find(&symbols, hook->name) : NULL;

		if (symbol)
			return address_of(&symbols, symbol);
	}
	return NULL;
}

/* Where two installations are preloaded, the first serves the process and the second gets no calls. */
static bool is_second_copy(const struct link_map *self)
{
	struct symbols symbols;

	for (const struct link_map *object = self->l_prev; object; object = object->l_prev) {
		symbols_read(&symbols, object);
		if (is_fabsock(&symbols))
			return true;
	}
	return false;
}

/*
 * A program with its own copy of _r_debug gets it filled in only after we are relocated. By now an interposer may hold
 * libc's own functions, so it must not go first, and cannot be called in their stead.
 */
static bool redirect_late(void)
{
	const struct link_map *self = find_self(), *libc = self ? find_libc_after(self) : NULL;
	struct symbols symbols;

	if (!libc || is_second_copy(self))
		return self;
	for (const struct link_map *object = self->l_next; object != libc; object = object->l_next) {
		symbols_read(&symbols, object);
		for_each_hook(hook) if (!is_libc(&symbols) && symbols_find(&symbols, hook->name)) return false;
	}
	return redirect_libc(self);
}

#ifdef __GLIBC__

/* Lets an object's definitions go first, where they lead back to us. One that needs a resolver is passed over. */
static void yield_to(const struct symbols *symbols)
{
	for_each_hook(hook)
	{
		const Elf64_Sym *symbol = hook->original ? symbols_find(symbols, hook->name) : NULL;

		if (symbol && ELF64_ST_TYPE(symbol->st_info) == STT_FUNC)
			hook->entry = is_libc(symbols) ? hook->function : address_of(symbols, symbol);
	}
}

/* Backwards, so that the first definition after ours has the last word. */
static void yield_to_interposers(const struct link_map *self, const struct link_map *libc)
{
	struct symbols symbols;

	for (const struct link_map *object = libc->l_prev; object != self; object = object->l_prev) {
		symbols_read(&symbols, object);
		if (!is_fabsock(&symbols))
			yield_to(&symbols);
	}
}

static bool may_look_up_or_connect(const struct link_map *self)
{
	static const char *const names[] = { "dlopen", "dlmopen", "dlsym",   "dlvsym",	 "dl_iterate_phdr", "socket",
					     "accept", "accept4", "recvmsg", "recvmmsg", "syscall",	    NULL };
	struct symbols symbols;

	for (const struct link_map *object = self->l_prev; object; object = object->l_prev) {
		symbols_read(&symbols, object);
		if (symbols_mention(&symbols, names))
			return true;
	}
	/* Only libc and the loader follow us. */
	for (const struct link_map *object = self->l_next; object; object = object->l_next) {
		symbols_read(&symbols, object);
		if (!is_libc(&symbols) && object->l_addr != _r_debug.r_ldbase)
			return true;
	}
	return false;
}

static bool succeeded(void)
{
	return true;
}

static bool failed(void)
{
	return false;
}

/* The resolver of an indirect function is the only code of a library that the loader runs this early. */
__attribute__((used)) static typeof(redirect_finish) *redirect_early(void)
{
	const struct link_map *self = find_self(), *libc = self ? find_libc_after(self) : NULL;

	if (!redirect_is_wanted)
		return succeeded;
	if (!self)
		return redirect_late;
	/* Loaded after libc, we interpose on nothing. */
	if (!libc || is_second_copy(self))
		return succeeded;
	redirect_was_skipped = !may_look_up_or_connect(self);

	bool complete = redirect_libc(self);

	yield_to_interposers(self, libc);
	return complete ? succeeded : failed;
}

bool redirect_finish(void) __attribute__((ifunc("redirect_early")));

#else

/* musl has no indirect functions. */
bool redirect_finish(void)
{
	return redirect_late();
}

#endif
