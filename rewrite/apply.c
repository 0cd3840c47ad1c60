/* Carries a plan out: makes the stubs, and then writes the jumps to them. */
#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "rewrite/stubs.h"

enum { PAGE = 4096, SHORT_JUMP = 0xeb, MOST_RECORDS = 256 };

/* Objects that may be unloaded, each known by one of its sites. The dynamic linker's lock covers them. */
static struct record {
	const uint8_t *site;
	struct stubs stubs;
} records[MOST_RECORDS];

/* Other code where a site's jump had been shows that its object has gone. */
static void free_stubs_of_unloaded(const struct dl_phdr_info *object)
{
	for (struct record *record = records; record < records + MOST_RECORDS; record++) {
		if (record->site && image_holds(object, record->site, 1, PF_X) && *record->site != SHORT_JUMP) {
			stubs_free(&record->stubs);
			record->site = NULL;
		}
	}
}

static void keep_record(const struct patch *patch, const struct stubs *stubs)
{
	struct record *record = records;

	while (record < records + MOST_RECORDS && record->site)
		record++;
	if (record < records + MOST_RECORDS && patch->kind != PATCH_GO)
		*record = (struct record){ patch->site, *stubs };
}

/* Code stays executable throughout. So a policy that forbids it to become so again refuses before any change. */
static bool protect_code(const struct dl_phdr_info *object, int extra)
{
	bool done = true;

	for (const Elf64_Phdr *segment = object->dlpi_phdr; segment < image_end(object); segment++) {
		uintptr_t start = object->dlpi_addr + segment->p_vaddr;

		if (segment->p_type == PT_LOAD && segment->p_flags & PF_X && !(segment->p_flags & PF_W))
			done &= !mprotect((void *)(start / PAGE * PAGE), start % PAGE + segment->p_filesz,
					  PROT_READ | PROT_EXEC | extra);
	}
	return done;
}

static void write_jumps(const struct stubs *stubs, const struct plan *plan, size_t index)
{
	const struct patch *patch = &plan->patches[index];
	uint8_t jumps[1 + JUMP_SIZE];
	size_t size = stubs_jumps(stubs, plan, index, jumps);
	const uint8_t short_jump[] = { SHORT_JUMP, patch->place + size - JUMP_SIZE - (patch->site + SYSCALL_SIZE) };

	memcpy((uint8_t *)patch->place, jumps, size);
	if (patch->kind != PATCH_GO)
		memcpy((uint8_t *)patch->site, short_jump, sizeof short_jump);
}

enum reason plan_apply(const struct plan *plan, const struct dl_phdr_info *object)
{
	if (!plan->count)
		return REASON_NONE;
	free_stubs_of_unloaded(object);

	struct stubs stubs;
	enum reason reason = stubs_make(&stubs, plan);

	if (!reason) {
		if (!protect_code(object, PROT_WRITE))
			reason = errno == ENOMEM ? REASON_MEMORY : REASON_SEALED_CODE;
		for (size_t i = 0; !reason && i < plan->count; i++)
			write_jumps(&stubs, plan, i);
		protect_code(object, 0);
	}
	if (reason)
		stubs_free(&stubs);
	else
		keep_record(plan->patches, &stubs);
	return reason;
}
