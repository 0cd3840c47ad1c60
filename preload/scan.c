#include "preload/scan.h"

#include <string.h>
#include <sys/mman.h>

#include "preload/loads.h"
#include "rstream/base/log.h"
#include "rstream/base/sys.h"
#include "rstream/socket/process.h"
#include "rstream/stream/status_table.h"
#include "rstream/wait/service.h"
#include "scan/object.h"

/* A point in the history of the list of objects. */
struct list_state {
	uint64_t adds; /* glibc counts each object that it loads, and musl each dlopen */
	uint64_t removals, length;
};

static struct {
	struct list_state start;
	_Atomic bool *_Atomic start_is_clean; /* shared with relatives by fork: one has scanned those objects */
	_Atomic uint64_t adds, length; /* when the last complete pass began */
	_Atomic bool begun; /* the first pass is complete */
	_Atomic enum reason found;
	_Atomic bool handed_back;
	scan_rewriter *rewriter;
} scan;

/* One pass over the objects that are new. */
struct pass {
	bool for_us; /* the library itself is loading something */
	bool may_have_run; /* the new objects' code, on any thread */
	enum reason found;
	struct list_state state;
	uint64_t old, index;
	char culprit[STATUS_OBJECT_SIZE];
};

static int read_state(struct dl_phdr_info *object, size_t size, void *argument)
{
	struct list_state *state = argument;

	(void)size;
	state->adds = object->dlpi_adds;
	state->removals = object->dlpi_subs;
	state->length++;
	return 0;
}

static bool is_exempt(const struct dl_phdr_info *object, const struct pass *pass)
{
	/* One of the program's with start files would have had a pass of its own. */
	if (pass->for_us && object_has_start_files(object))
		return true;
	return object_name_is_trusted(object_name(object), pass->index <= scan.start.length);
}

static enum reason examine(const struct dl_phdr_info *object, const struct pass *pass)
{
	/* Without start files, it was not announced as it came. */
	bool may_have_run = pass->may_have_run || (scan.begun && !object_has_start_files(object));
	enum reason reason = REASON_INLINE;

	if (scan.rewriter)
		reason = may_have_run ? REASON_UNSAFE_SITE : scan.rewriter(object, pass->index == 1);
	return reason && object_passes_libc_by(object) ? reason : REASON_NONE;
}

static int visit(struct dl_phdr_info *object, size_t size, void *argument)
{
	struct pass *pass = argument;

	(void)size;
	if (++pass->index <= pass->old || is_exempt(object, pass))
		return 0;
	pass->found = examine(object, pass);
	if (!pass->found)
		return 0;

	size_t length = strlen(object->dlpi_name), kept = least(length, sizeof pass->culprit - 1);

	memcpy(pass->culprit, object->dlpi_name + length - kept, kept);
	return 1;
}

/* The streams of such a program may never be seen, so a report would not have their reason. */
static void explain(const struct pass *pass)
{
	status_table_name_inline_object(pass->culprit, pass->found);
	if (scan.rewriter)
		(report_wanted() || settings.require ? log_alert : log_trace)(
			NULL, "%s is not rewritten: %s", *pass->culprit ? pass->culprit : "the program",
			reason_words(pass->found));
}

static void note_scanned(const struct list_state *state)
{
	scan.length = state->length;
	scan.adds = state->adds;
}

/*
 * New objects go to the end of the list, so only so many of the last need a look. Within this call of dl_iterate_phdr
 * glibc keeps the list as it is, and musl's never shrinks.
 */
static int visit_new(struct dl_phdr_info *first, size_t size, void *argument)
{
	struct pass *pass = argument;
	struct list_state *state = &pass->state;

	(void)size;
	if (!scan.length && scan.start_is_clean && *scan.start_is_clean)
		note_scanned(&scan.start);
	if (scan.length && first->dlpi_adds == scan.adds)
		return 1;
	dl_iterate_phdr(read_state, state);
	pass->old = least(scan.length, state->length - least(state->adds - scan.adds, state->length));
	if (dl_iterate_phdr(visit, pass)) {
		explain(pass);
		scan.found = pass->found;
	} else if (scan.start_is_clean && state->removals == scan.start.removals) {
		*scan.start_is_clean = true;
	}
	note_scanned(state);
	return 1;
}

static void make_pass(struct pass pass)
{
	process_hold_off_forks();
	if (!scan.found)
		dl_iterate_phdr(visit_new, &pass);
	process_allow_forks();
}

static void on_load(enum load_sign sign)
{
	bool for_us = guard.depth;

	/* Under a ban no stream can leave the kernel, and a seccomp filter may forbid the calls of a pass. */
	if (!service_ban() && !(for_us && sign == LOAD_LOOKING_UP))
		PROCESS_GUARDED(make_pass((struct pass){ .for_us = for_us, .may_have_run = sign == LOAD_LOOKING_UP }));
	if (scan.found && !scan.handed_back && process_hand_back(scan.found, STREAMS_FOR_GOOD_AMID_LOADING))
		scan.handed_back = true;
}

/* The handler is set first, so an object that this pass misses is reported. */
static void begin(bool may_have_run)
{
	loads_handler = on_load;
	make_pass((struct pass){ .may_have_run = may_have_run });
	scan.begun = true;
}

static enum reason find_obstacle(void)
{
	if (!scan.begun)
		begin(true);
	return scan.found;
}

void scan_with_rewriter(scan_rewriter *rewriter, bool may_have_run)
{
	scan.rewriter = rewriter;
	PROCESS_GUARDED(begin(may_have_run));
	if (scan.found)
		scan.handed_back = process_hand_back(scan.found, STREAMS_FOR_GOOD);
}

void scan_note_start(void)
{
	dl_iterate_phdr(read_state, &scan.start);
	process_find_obstacle = find_obstacle;
}

void scan_expect_fork(void)
{
	if (!table_end || scan.begun || scan.start_is_clean)
		return;

	long page = sys(mmap, NULL, sizeof(bool), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	if (page > 0)
		scan.start_is_clean = (_Atomic bool *)page;
}
