#include "rewrite/rewriter.h"

#include <cpuid.h>

#include "rewrite/go/entry.h"
#include "rewrite/go/own_file.h"
#include "rewrite/go/sites.h"
#include "rewrite/go/threads.h"
#include "rewrite/sites.h"
#include "scan/object.h"

const struct rewriter_host *rewriter_host;

static void start(const struct rewriter_host *host)
{
	rewriter_host = host;
}

/* The part of a segment that is Go's is left out. */
static enum reason plan_segment(struct plan *plan, struct code code, struct code go)
{
	if (go.start < code.start || go.end > code.end)
		return sites_plan(plan, code);
	return sites_plan(plan, (struct code){ code.start, go.start })
		       ?: sites_plan(plan, (struct code){ go.end, code.end });
}

static enum reason plan_segments(struct plan *plan, const struct dl_phdr_info *object, struct code go)
{
	enum reason reason = REASON_NONE;

	for (const Elf64_Phdr *segment = object->dlpi_phdr; !reason && segment < image_end(object); segment++) {
		const uint8_t *bytes = (const uint8_t *)(object->dlpi_addr + segment->p_vaddr);
		size_t size;

		if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_X))
			continue;
		if (!object_code_size(object, segment, &size))
			return REASON_UNSAFE_SITE;
		reason = plan_segment(plan, (struct code){ bytes, bytes + size }, go);
	}
	return reason;
}

/* Go keeps its goroutine in the word below the thread pointer, which is the program's only if it has such storage. */
static enum reason plan_go(struct plan *plan, const struct dl_phdr_info *object, bool has_storage, struct code *text)
{
	struct go_tables tables;

	switch (go_tables_find(&tables, object)) {
	case GO_ABSENT:
		return REASON_NONE;
	case GO_UNKNOWN:
		return REASON_GO_VERSION;
	default:
		*text = tables.text;
		return has_storage ? go_sites_plan(plan, &tables) : REASON_UNSAFE_SITE;
	}
}

static bool saves_vector_registers(void)
{
	unsigned eax, ebx, ecx, edx;

	return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_OSXSAVE;
}

static enum reason rewrite_object(const struct dl_phdr_info *object, bool has_storage)
{
	struct plan plan = { 0 };
	struct code go = { 0 };
	enum reason reason = plan_go(&plan, object, has_storage, &go) ?: plan_segments(&plan, object, go);

	if (!reason && plan.count && !saves_vector_registers())
		reason = REASON_NO_REWRITER;
	if (!reason && go.start && !(go_entry_prepare() && go_threads_prepare()))
		reason = REASON_NO_THREAD;
	reason = reason ?: plan_apply(&plan, object);
	plan_free(&plan);
	return reason;
}

static enum reason rewrite(const struct dl_phdr_info *object, bool is_program)
{
	return rewrite_object(object, is_program && object_segment(object, PT_TLS));
}

static enum reason rewrite_launched(const struct dl_phdr_info *program, int fd, const char *path)
{
	own_file_set(fd, path);
	return rewrite_object(program, true);
}

EXPORT const struct rewriter fabsock_rewriter_1 = { start, rewrite, rewrite_launched };
