#include "rewrite/go/sites.h"

#include <string.h>
#include <sys/syscall.h>

#include "rewrite/sites.h"
#include "rstream/base/common.h"
#include "scan/x86.h"

/* Their assembly keeps nothing in a vector register or a flag across a call. */
static const char *const PACKAGES[] = {
	"runtime.",
	"syscall.",
	"runtime/internal/syscall.",
	"internal/runtime/syscall.",
	"internal/runtime/syscall/linux.",
	"golang.org/x/sys/unix.",
};

static bool is_in_known_package(const char *name)
{
	const char *vendored = strstr(name, "vendor/");

	if (vendored)
		name = vendored + strlen("vendor/");
	for (size_t i = 0; i < ARRAY_LENGTH(PACKAGES); i++)
		if (!strncmp(name, PACKAGES[i], strlen(PACKAGES[i])))
			return true;
	return false;
}

/* Besides descriptors: what would take a thread's storage from libc, or put a handler past the guard. */
static bool is_wanted(long number)
{
	return number == SYS_arch_prctl || number == SYS_exit || number == SYS_rt_sigaction ||
	       site_is_wanted(&(struct site){ .number = number, .command = SITE_UNKNOWN });
}

static bool can_move(const struct x86_instruction *instruction)
{
	return !instruction->unusual && !instruction->distance_size && instruction->effect != X86_CALL &&
	       instruction->effect != X86_LEAVE && instruction->effect != X86_SYSCALL;
}

/* Whether anything may jump to an address after `place`, up to and including the site. */
static bool is_entered(struct code function, const uint8_t *place, const uint8_t *site)
{
	for (const uint8_t *at = function.start; at < function.end;) {
		struct x86_instruction instruction = x86_decode(at, function.end - at);

		at += instruction.length;

		uintptr_t target = (uintptr_t)at + instruction.distance;

		if (instruction.jumps_anywhere ||
		    (instruction.distance_size && target > (uintptr_t)place && target <= (uintptr_t)site))
			return true;
	}
	return false;
}

/* The instructions that have been passed since the last one that cannot move. */
struct run {
	const uint8_t *starts[JUMP_SIZE]; /* of the latest, which comes first; NULL where there is none */
	long number; /* if the latest has set it */
};

static void extend(struct run *run, const uint8_t *at, const struct x86_instruction *instruction)
{
	bool sets_number = instruction->effect == X86_SET && instruction->target == X86_RAX;

	memmove(run->starts + 1, run->starts, sizeof run->starts - sizeof *run->starts);
	run->starts[0] = at;
	run->number = sets_number ? instruction->value : SITE_UNKNOWN;
	if (!can_move(instruction))
		memset(run->starts, 0, sizeof run->starts);
}

static enum reason plan_site(struct plan *plan, const struct go_function *function, const struct run *run,
			     const uint8_t *site)
{
	if (!is_wanted(run->number) && run->starts[0] && !is_entered(function->code, run->starts[0], site))
		return REASON_NONE;
	for (size_t i = 0; i < JUMP_SIZE && run->starts[i] && is_in_known_package(function->name); i++) {
		const uint8_t *place = run->starts[i];

		if (site - place >= JUMP_SIZE && !is_entered(function->code, place, site))
			return plan_add(plan, (struct patch){ PATCH_GO, site, place, site - place });
	}
	return REASON_UNSAFE_SITE;
}

static enum reason plan_function(struct plan *plan, const struct go_function *function)
{
	struct run run = { .number = SITE_UNKNOWN };
	enum reason reason = REASON_NONE;

	for (const uint8_t *at = function->code.start; !reason && at < function->code.end;) {
		struct x86_instruction instruction = x86_decode(at, function->code.end - at);

		if (instruction.effect == X86_SYSCALL)
			reason = instruction.length == SYSCALL_SIZE ? plan_site(plan, function, &run, at)
								    : REASON_UNSAFE_SITE;
		extend(&run, at, &instruction);
		at += instruction.length;
	}
	return reason;
}

enum reason go_sites_plan(struct plan *plan, const struct go_tables *tables)
{
	const uint8_t *text = tables->text.start;
	size_t size = tables->text.end - text;
	enum reason reason = REASON_NONE;
	struct go_function function;

	for (size_t at = 0; !reason && (at = sites_find_opcode_x86_64(text, size, at)) < size;
	     at = function.code.end - text) {
		if (!go_tables_function(tables, text + at, &function))
			return REASON_GO_VERSION;
		reason = plan_function(plan, &function);
	}
	return reason;
}
