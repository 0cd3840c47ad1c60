#include "tools/metrics_groups.h"

#include <stdlib.h>
#include <string.h>

#include "tools/command.h"
#include "tools/status_reader.h"
#include "tools/text.h"

struct family {
	uint64_t id;
	const struct process *eldest; /* it gives its name to all */
	bool counted;
	uint32_t keys[TOTALS_SLOTS];
};

/* Two names that differ only in bytes that are not UTF-8 make one label, and so must make one group. */
static struct subject subject_of(const struct process *process, uint32_t key)
{
	struct subject subject = { .key = key };
	FILE *label = fmemopen(subject.program, sizeof(subject.program) - 1, "w");

	if (!label)
		fail(EXIT_FAILURE, "out of memory");
	print_label_value(label, process->program);
	fclose(label);
	return subject;
}

static struct metric_group *add_group(struct metric_groups *groups, const struct subject *subject)
{
	groups->items = resize(groups->items, groups->count + 1, sizeof(*groups->items));
	groups->items[groups->count] = (struct metric_group){ .subject = *subject };
	return &groups->items[groups->count++];
}

static void count_process(struct metric_group *group, const struct process *process)
{
	group->processes++;
	group->off += process->off;
	group->refused += process->facts.refused != 0;
}

static void count_stream(struct metric_group *group, const struct found_stream *stream)
{
	group->streams[least(stream->row.transport.path, PATH_COUNT)][least(stream->row.reason, REASON_COUNT)]++;
}

struct metric_groups groups_by_process(const struct census *census)
{
	const struct found_stream *stream = census->streams;
	struct metric_groups groups = { 0 };

	for (const struct process *each = census->processes; each < census->processes + census->process_count; each++) {
		if (each->context)
			continue;
		struct subject subject = subject_of(each, 0);
		struct metric_group *group = add_group(&groups, &subject);

		group->pid = each->pid;
		group->release = process_release(each);
		group->has = HAS_STREAMS | HAS_STATE | HAS_RELEASE | (each->has_facts ? HAS_TRAFFIC | HAS_PROOFS : 0) |
			     (each->knows_kernel_bytes ? HAS_KERNEL_BYTES : 0);
		group->totals = each->facts.totals;
		count_process(group, each);
		for (; stream < census->streams + census->count && stream->process == each; stream++)
			count_stream(group, stream);
	}
	return groups;
}

static struct metric_group *find_group(struct metric_groups *groups, const struct subject *subject, const char *release)
{
	for (struct metric_group *each = groups->items; each < groups->items + groups->count; each++)
		if (memcmp(&each->subject, subject, sizeof(*subject)) == 0 && !each->release == !release &&
		    (!release || strcmp(each->release, release) == 0))
			return each;
	struct metric_group *group = add_group(groups, subject);

	group->release = release;
	if (release)
		group->has = HAS_RELEASE;
	else
		group->has = subject->key ? HAS_TRAFFIC | HAS_KERNEL_BYTES | HAS_STREAMS : HAS_PROOFS | HAS_STATE;
	return group;
}

static void add_reading(struct metrics_history *history, const struct family *family, uint32_t key,
			const struct status_totals *reading)
{
	struct subject subject = subject_of(family->eldest, key);

	metrics_history_add(history, family->id, &subject, reading);
}

static struct status_totals read_slot(const struct totals_table *table, unsigned index)
{
	const struct totals_slot *slot = &table->slots[index];
	struct status_totals reading = { .wrong_proofs = slot->wrong_proofs };

	for (unsigned path = 0; path < PATH_COUNT; path++) {
		reading.bytes[path] = slot->bytes[path];
		reading.upgrades[path] = slot->upgrades[path];
	}
	for (unsigned shard = 0; shard < TOTALS_SHARDS; shard++)
		reading.bytes[PATH_KERNEL] += table->kernel[shard][index];
	for (unsigned reason = 0; reason < REASON_COUNT; reason++)
		reading.handbacks[reason] = slot->handbacks[reason];
	return reading;
}

static bool is_key(uint32_t key)
{
	return (uint16_t)key && (key - (uint16_t)key == TOTALS_SERVED || key - (uint16_t)key == TOTALS_CALLED);
}

/* Any member that still runs will do. */
static void count_family(struct metrics_history *history, struct family *family, const struct process *member)
{
	static const struct status_totals nothing;
	static struct totals_table table;

	if (family->counted || !status_read_totals(member, &table))
		return;
	family->counted = true;
	for (unsigned slot = 0; slot < TOTALS_SLOTS; slot++) {
		struct status_totals reading = read_slot(&table, slot);

		if (slot >= TOTALS_FIRST_KEYED && is_key(table.keys[slot]))
			add_reading(history, family, family->keys[slot] = table.keys[slot], &reading);
		else if (slot < TOTALS_FIRST_KEYED && memcmp(&reading, &nothing, sizeof(nothing)) != 0)
			add_reading(history, family, slot == TOTALS_OTHER ? KEY_OTHER : 0, &reading);
	}
}

/* A process that still runs 0.2.0 has only its own counters. */
static void count_alone(struct metrics_history *history, const struct process *process)
{
	const struct family alone = { .id = process->pid, .eldest = process };

	if (process->facts.totals.bytes[PATH_KERNEL])
		add_reading(history, &alone, KEY_OTHER, &process->facts.totals);
}

static int compare_with_pid(const void *pid, const void *process)
{
	return *(const pid_t *)pid - ((const struct process *)process)->pid;
}

static bool has_parent_in_family(const struct census *census, const struct process *process)
{
	const struct process *parent =
		bsearch(&process->parent, census->processes, census->process_count, sizeof(*process), compare_with_pid);

	return parent && parent->family == process->family;
}

/* Fills one entry for each process. A family's is that of its member with the lowest id; `heads` says which. */
static void find_families(const struct census *census, struct family *families, size_t *heads)
{
	for (size_t index = 0; index < census->process_count; index++) {
		const struct process *process = &census->processes[index];
		size_t head = process->family ? 0 : index;

		families[index] = (struct family){ .id = process->family, .eldest = process };
		while (families[head].id != process->family)
			head++;
		heads[index] = head;
		if (has_parent_in_family(census, families[head].eldest) && !has_parent_in_family(census, process))
			families[head].eldest = process;
	}
}

static uint32_t key_of(const struct family *family, const struct tuple *tuple)
{
	uint32_t key = KEY_OTHER;

	for (unsigned slot = TOTALS_FIRST_KEYED; slot < TOTALS_SLOTS; slot++) {
		if (family->keys[slot] == (TOTALS_SERVED | tuple->local_port))
			return family->keys[slot];
		if (family->keys[slot] == (TOTALS_CALLED | tuple->peer_port))
			key = family->keys[slot];
	}
	return key;
}

static int compare_groups(const void *first, const void *second)
{
	const struct subject *a = &((const struct metric_group *)first)->subject,
			     *b = &((const struct metric_group *)second)->subject;

	return strcmp(a->program, b->program) ?: (a->key > b->key) - (a->key < b->key);
}

struct metric_groups groups_by_service(const struct census *census, struct metrics_history *history)
{
	struct family *families = resize(NULL, census->process_count, sizeof(*families));
	size_t *heads = resize(NULL, census->process_count, sizeof(*heads));
	struct metric_groups groups = { .items = resize(NULL, 0, sizeof(*groups.items)) };
	const struct found_stream *stream = census->streams;

	find_families(census, families, heads);
	for (size_t index = 0; index < census->process_count; index++) {
		const struct process *process = &census->processes[index];
		struct subject subject = subject_of(families[heads[index]].eldest, 0);

		if (process->predates_totals)
			count_alone(history, process);
		else
			count_family(history, &families[heads[index]], process);
		count_process(find_group(&groups, &subject, NULL), process);
		count_process(find_group(&groups, &subject, process_release(process)), process);
	}
	for (; stream < census->streams + census->count; stream++) {
		const struct family *family = &families[heads[stream->process - census->processes]];
		struct subject subject = subject_of(family->eldest, key_of(family, &stream->kernel.tuple));

		count_stream(find_group(&groups, &subject, NULL), stream);
	}
	for (const struct history_entry *each = history->entries; each < history->entries + history->count; each++)
		if (!each->family)
			find_group(&groups, &each->subject, NULL)->totals = each->totals;
	qsort(groups.items, groups.count, sizeof(*groups.items), compare_groups);
	free(families);
	free(heads);
	return groups;
}
