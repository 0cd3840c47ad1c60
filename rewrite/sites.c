#include "rewrite/sites.h"

#include <string.h>
#include <sys/syscall.h>

#include "rstream/base/common.h"
#include "scan/object.h"
#include "scan/x86.h"

enum { TRAP = 0xcc, SHORT_REACH = 127, LEAD = 256 };
/* Data that is patched would be damaged. So many bytes of usual instructions must come before a site. */
enum { USUAL_RUN = 32, USUAL_RUN_WITHOUT_NUMBER = 128 };

bool site_is_wanted(const struct site *site)
{
	switch (site->number) {
	case SYS_socket:
	case SYS_listen:
	case SYS_accept:
	case SYS_accept4:
	case SYS_connect:
	case SYS_getsockopt:
	case SYS_getsockname:
	case SYS_getpeername:
	case SYS_ioctl:
	case SYS_epoll_create:
	case SYS_epoll_create1:
	case SYS_exit_group:
		return true;
	default:
		return site_touches_streams(site);
	}
}

static const uint8_t *step(struct code code, const uint8_t *at)
{
	return at + x86_decode(at, code.end - at).length;
}

/*
 * An address at which an instruction surely begins, some way before the site. One of any 15 bytes in a row begins an
 * instruction, so it is where the decodings from all of them have met. Code starts with an instruction.
 */
static const uint8_t *find_boundary(struct code code, const uint8_t *site)
{
	if (site - code.start <= SHORT_REACH + LEAD)
		return code.start;

	const uint8_t *first = site - SHORT_REACH - LEAD, *met = first;

	for (const uint8_t *start = first + 1; start < first + LONGEST_INSTRUCTION; start++) {
		for (const uint8_t *at = start; at != met;) {
			const uint8_t **behind = at < met ? &at : &met;

			if (*behind >= site)
				return NULL;
			*behind = step(code, *behind);
		}
	}
	return met;
}

static bool is_instruction(struct code code, const uint8_t *boundary, const uint8_t *site, ptrdiff_t usual_run)
{
	const uint8_t *at = boundary, *usual_from = boundary;

	while (at < site) {
		struct x86_instruction instruction = x86_decode(at, code.end - at);

		at += instruction.length;
		if (instruction.unusual)
			usual_from = at;
	}
	return at == site && (site - usual_from >= usual_run || usual_from == code.start);
}

/* An unwinder goes by the address of a call. */
static bool can_move(const struct x86_instruction *instruction)
{
	return instruction->length > JUMP_SIZE && !instruction->unusual && instruction->effect != X86_CALL &&
	       instruction->effect != X86_SYSCALL &&
	       (!instruction->distance_size || instruction->distance_size == sizeof(int32_t));
}

static bool is_within_reach(const uint8_t *site, const uint8_t *jump)
{
	ptrdiff_t distance = jump - (site + SYSCALL_SIZE);

	return distance == (int8_t)distance;
}

/*
 * Padding is best, as no other code slows down; its first trap may be meant to run. A handler of faults may go by an
 * instruction's address. So one that can fault moves only as a last resort, and only if the site leads straight to it.
 */
static struct patch find_place(const struct plan *plan, struct code code, const uint8_t *boundary, const uint8_t *site)
{
	struct patch harmless = { 0 }, last_resort = { 0 };
	bool follows_site = false;
	size_t traps = 0;

	for (const uint8_t *at = boundary; at < code.end && at - site <= SHORT_REACH + JUMP_SIZE;) {
		struct x86_instruction instruction = x86_decode(at, code.end - at);
		struct patch *choice = instruction.may_fault ? &last_resort : &harmless;

		traps = *at == TRAP ? traps + 1 : 0;
		follows_site = (follows_site || at == site) && instruction.effect != X86_LEAVE;
		if (!choice->place && can_move(&instruction) && (follows_site || !instruction.may_fault) &&
		    is_within_reach(site, at + 1) && !plan_overlaps(plan, at, instruction.length))
			*choice = (struct patch){ PATCH_IN_INSTRUCTION, site, at, instruction.length };
		at += instruction.length;
		if (traps > JUMP_SIZE && is_within_reach(site, at - JUMP_SIZE) &&
		    !plan_overlaps(plan, at - JUMP_SIZE, JUMP_SIZE))
			return (struct patch){ PATCH_IN_PADDING, site, at - JUMP_SIZE, JUMP_SIZE };
		/* What follows may be data. */
		if (instruction.unusual && at > site)
			break;
	}
	return harmless.place ? harmless : last_resort;
}

/* Go's runtime crashes so when some calls fail. Its stacks are too small for us, and here it has hidden its tables. */
static bool is_in_go_runtime(struct code code, const uint8_t *site)
{
	static const char crash[] = "\xc7\x04\x25\xf1\0\0\0\xf1\0\0"; /* movl $0xf1, 0xf1 */

	return memmem(site, least(code.end - site, 32), crash, sizeof crash);
}

static enum reason plan_site(struct plan *plan, struct code code, const uint8_t *site, bool has_number)
{
	const uint8_t *boundary = find_boundary(code, site);

	if (!boundary || !is_instruction(code, boundary, site, has_number ? USUAL_RUN : USUAL_RUN_WITHOUT_NUMBER))
		return REASON_UNSAFE_SITE;

	struct patch patch = find_place(plan, code, boundary, site);

	return patch.place ? plan_add(plan, patch) : REASON_UNSAFE_SITE;
}

enum reason sites_plan(struct plan *plan, struct code code)
{
	enum reason reason = REASON_NONE;

	for (struct site site = { 0 }; !reason && sites_next_x86_64(code.start, code.end - code.start, &site);) {
		const uint8_t *at = code.start + site.end - SYSCALL_SIZE;

		if (is_in_go_runtime(code, at))
			reason = REASON_GO_VERSION;
		else if (site_is_wanted(&site))
			reason = plan_site(plan, code, at, site.number != SITE_UNKNOWN);
	}
	return reason;
}
