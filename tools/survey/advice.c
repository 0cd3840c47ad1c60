#include "tools/survey/advice.h"

#include <string.h>

#include "tools/command.h"

static const struct {
	const char *name, *words;
} findings[] = {
	[FINDING_GAIN] = { "gain", "would gain" },
	[FINDING_COMPUTES] = { "computes", "it would move, but spends next to none of its CPU on TCP" },
	[FINDING_PRELOADED] = { "preloaded", "it runs under fabsock already; see fabsock status" },
	[FINDING_QUIET] = { "quiet", "it had too little traffic to judge" },
	[FINDING_SHORT] = { "short", "its connections end too soon; pool them, or keep them alive" },
};

const char *advice_name(const struct survey_row *row)
{
	if (row->judgement.finding == FINDING_OBSTACLE)
		return obstacle_name(row->seen.obstacle);
	if (row->judgement.finding == FINDING_GOVERNED)
		return reason_name(row->judgement.reason);
	return findings[row->judgement.finding].name;
}

static void explain_gain(const struct survey_row *row, char text[ADVICE_SIZE])
{
	const struct judgement *judgement = &row->judgement;
	char range[64] = "in latency";
	const char *proviso = "";

	if (judgement->most_gain > 0)
		snprintf(range, sizeof(range), "%.1fx to %.1fx", judgement->least_gain, judgement->most_gain);
	if (!row->sides[SIDE_SERVER].count)
		proviso = ", if its server can run under fabsock";
	else if (!row->sides[SIDE_CLIENT].count)
		proviso = ", if its clients can run under fabsock";
	snprintf(text, ADVICE_SIZE, "%s %s on %s%s", findings[FINDING_GAIN].words, range, path_name(judgement->path),
		 proviso);
}

char *advice_explain(const struct survey_row *row, char text[ADVICE_SIZE])
{
	bool names_object = row->seen.obstacle == OBSTACLE_INLINE;

	switch (row->judgement.finding) {
	case FINDING_GAIN:
		explain_gain(row, text);
		break;
	case FINDING_OBSTACLE:
		snprintf(text, ADVICE_SIZE, "%s %s%s%s", row->culprit->program, obstacle_words(row->seen.obstacle),
			 names_object ? ", in " : "", names_object ? row->culprit->reach.object : "");
		break;
	case FINDING_GOVERNED:
		snprintf(text, ADVICE_SIZE, "%s", reason_words(row->judgement.reason));
		break;
	default:
		snprintf(text, ADVICE_SIZE, "%s", findings[row->judgement.finding].words);
	}
	return text;
}

struct step_list {
	struct advice_step *steps;
	size_t count;
};

/* The workers of a server give the same step. */
static void add_step(struct step_list *list, const struct advice_step *step)
{
	for (size_t index = 0; index < list->count; index++)
		if (strcmp(list->steps[index].where, step->where) == 0)
			return;
	list->steps = resize(list->steps, list->count + 1, sizeof(*step));
	list->steps[list->count++] = *step;
}

static void add_preload(struct step_list *list, const struct watched_process *process, const char *library)
{
	struct advice_step step;

	/* Debian's pg_ctlcluster clears the environment. */
	if (process->unit && !strncmp(process->unit, "postgresql@", strlen("postgresql@"))) {
		snprintf(step.where, sizeof(step.where), "the environment file of the cluster of %s", process->unit);
		snprintf(step.line, sizeof(step.line), "LD_PRELOAD = '%s'", library);
	} else if (process->unit) {
		snprintf(step.where, sizeof(step.where), "[Service] in a drop-in for %s", process->unit);
		snprintf(step.line, sizeof(step.line), "Environment=LD_PRELOAD=%s", library);
	} else {
		snprintf(step.where, sizeof(step.where), "the environment of %s", process->program);
		snprintf(step.line, sizeof(step.line), "LD_PRELOAD=%s", library);
	}
	add_step(list, &step);
}

struct advice_step *advice_steps(const struct survey_row *row, size_t *count)
{
	static const struct advice_step
		meet = { "the environment of both ends, which mount that folder (containers.md)",
			 "FABSOCK_MEET=/run/fabsock" },
		key = { "a shell on one host; then copy the key and open the firewall (hosts.md)", "fabsock keygen" };
	struct step_list list = { 0 };
	char library[PATH_MAX];

	if (!find_preload(library))
		snprintf(library, sizeof(library), "libfabsock-preload.so");
	for (const struct process_set *side = row->sides; side < row->sides + SIDES; side++)
		for (size_t index = 0; index < side->count; index++)
			if (!side->processes[index]->reach.preloaded)
				add_preload(&list, side->processes[index], library);
	if (row->seen.place != PLACE_NAMESPACE)
		add_step(&list, row->seen.place == PLACE_HOST ? &key : &meet);
	*count = list.count;
	return list.steps;
}
