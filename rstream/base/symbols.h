/* The dynamic symbol table of a loaded object. Nothing here calls libc, so it works while the loader still relocates.
 */
#pragma once

#include <link.h>
#include <stdbool.h>

struct symbols {
	Elf64_Addr base;
	Elf64_Sym *table;
	const char *names, *soname;
	const Elf64_Versym *versions;
	const Elf64_Word *gnu_hash, *sysv_hash;
};

bool symbols_same_name(const char *a, const char *b);
/* The first entry with this tag in its dynamic section, or NULL. */
const Elf64_Dyn *symbols_dynamic_entry(const struct link_map *object, Elf64_Sxword tag);
void symbols_read(struct symbols *symbols, const struct link_map *object);
/* The definition of `name` that follows `previous`, or the first if that is NULL. Each version has its own. */
Elf64_Sym *symbols_next(const struct symbols *symbols, const char *name, const Elf64_Sym *previous);
/* The definition that a look-up without a version finds, or NULL. */
Elf64_Sym *symbols_find(const struct symbols *symbols, const char *name);
/* Whether it defines or uses one of these names, which end with NULL. It looks at every symbol. */
bool symbols_mention(const struct symbols *symbols, const char *const *names);

/* A table that is open for changes: its pages are writable, or else `memory` is /proc/self/mem. */
struct symbols_editor {
	Elf64_Addr start, length;
	int protection, memory;
};

/* For a library whose first segment holds its ELF header and its table, as glibc's do. False if the system forbids it.
 */
bool symbols_open(struct symbols_editor *editor, const struct symbols *symbols);
bool symbols_set_value(const struct symbols_editor *editor, Elf64_Sym *symbol, Elf64_Addr value);
void symbols_close(const struct symbols_editor *editor);
