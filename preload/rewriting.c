#include "preload/preload.h"

#include "preload/rewriting.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>
#include <sys/auxv.h>

#include "preload/scan.h"
#include "rewrite/launcher/request.h"
#include "rewrite/rewriter.h"
#include "rstream/base/linker.h"
#include "rstream/base/modules.h"
#include "rstream/base/sys.h"

/* The copy of a larger environment might not fit on the caller's stack. */
enum { MOST_VARIABLES = 2048 };

static bool may_launch;

/* The instruction is no cancellation point, unlike libc's functions that the hooks call. */
static long call_uncancelled(const struct site_call *call)
{
	int state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);

	long result = preload_syscall(call->number, call->arguments);

	pthread_setcancelstate(state, NULL);
	return result;
}

static bool serve(struct site_call *call)
{
	int saved = errno;
	long result = unlikely(load_relaxed(&guard_cancellation_used)) && !guard.cancels_at_once
			      ? call_uncancelled(call)
			      : preload_syscall(call->number, call->arguments);

	if (result != NOT_OURS)
		call->number = result == -1 ? -errno : result;
	errno = saved;
	return result != NOT_OURS;
}

static enum reason refuse(const struct dl_phdr_info *object, bool is_program)
{
	(void)object, (void)is_program;
	return REASON_NO_REWRITER;
}

static const struct rewriter *load(void)
{
	static const struct rewriter_host host = { serve, preload_sigaction, table_in_vfork_child };
	const struct rewriter *rewriter = linker_find(modules_open("rewrite", "rewrite/.libs"), REWRITER_SYMBOL);

	if (rewriter)
		rewriter->start(&host);
	may_launch = rewriter && launch_program();
	return rewriter;
}

void rewriting_start(void)
{
	const struct rewriter *rewriter;

	PROCESS_GUARDED(rewriter = getauxval(AT_SECURE) ? NULL : load());
	/* Another library's constructor may have started a thread. Without /proc it is taken that none has. */
	scan_with_rewriter(rewriter ? rewriter->rewrite : refuse, rewriter && sys_count_threads() > 1);
}

static __attribute__((noinline)) bool launch(const struct start_request *request, size_t count)
{
	char found[PATH_MAX], entry[LAUNCH_REQUEST_SIZE], *environment[count + 2];
	bool searched = request->searched && !strchr(request->path, '/');
	const char *launcher = launch_program();

	/* A spawn may change the directory first. */
	if (!launcher || (searched && !lending_search_path(request->path, found)) ||
	    (request->context && *(searched ? found : request->path) != '/') ||
	    !launch_request(entry, searched ? found : request->path, LAUNCH_QUIETLY))
		return false;
	memcpy(environment, request->environment, count * sizeof *environment);
	environment[count] = entry;
	environment[count + 1] = NULL;
	return !request->start(request, launcher, environment);
}

bool rewriting_launch(const struct start_request *request)
{
	size_t count = 0;
	int saved = errno;

	if (likely(!may_launch) || !table_is_active() || !request->path || !request->environment)
		return false;
	while (request->environment[count])
		count++;

	bool launched = count <= MOST_VARIABLES && launch(request, count);

	errno = saved;
	return launched;
}
