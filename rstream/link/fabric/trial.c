#include "rstream/link/fabric/trial.h"

#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "rstream/base/clock.h"
#include "rstream/base/sys.h"

/* The copy hangs if it needs a lock that another thread held. */
static const uint64_t PATIENCE = 5 * SECOND, PAUSE = 5 * MILLISECOND;

/* A status that no library exits with by chance. */
enum { SURVIVED = 93 };

bool trial_is_needed(void)
{
	return sys(prctl, PR_GET_SECCOMP) > 0;
}

/* It must hold none of the program's files open, leave no core dump, and not outlive the process. */
static bool isolate(void)
{
	return !sys(close_range, 0, ~0U, CLOSE_RANGE_UNSHARE) && !sys(prctl, PR_SET_DUMPABLE, 0) &&
	       !sys(prctl, PR_SET_PDEATHSIG, SIGKILL);
}

bool trial_survives(void (*attempt)(const void *argument), const void *argument)
{
	/* With no signal at its end, the child is hidden from the program's wait. No fork handler runs. */
	long child = sys(clone, CLONE_FILES), ended;
	uint64_t deadline = clock_now() + PATIENCE;
	int status = 0;

	if (child < 0)
		return false;
	if (!child) {
		if (!isolate())
			sys(exit_group, 1);
		attempt(argument);
		sys(exit_group, SURVIVED);
	}
	while (!(ended = sys(wait4, child, &status, WNOHANG | __WCLONE, NULL))) {
		if (clock_now() > deadline)
			sys(kill, child, SIGKILL);
		sys_sleep(PAUSE);
	}
	return ended == child && WIFEXITED(status) && WEXITSTATUS(status) == SURVIVED;
}
