#include "rstream/base/symbols.h"

#include <fcntl.h>
#include <stddef.h>
#include <sys/mman.h>

#include "rstream/base/sys.h"

enum { OLD_VERSION = 0x8000, POPULATE_WRITE = 23 };

bool symbols_same_name(const char *a, const char *b)
{
	for (; *a && *a == *b; a++)
		b++;
	return *a == *b;
}

const Elf64_Dyn *symbols_dynamic_entry(const struct link_map *object, Elf64_Sxword tag)
{
	for (const Elf64_Dyn *entry = object->l_ld; entry && entry->d_tag != DT_NULL; entry++)
		if (entry->d_tag == tag)
			return entry;
	return NULL;
}

static void *find_address(const struct link_map *object, Elf64_Sxword tag)
{
	const Elf64_Dyn *entry = symbols_dynamic_entry(object, tag);

	if (!entry)
		return NULL;
	/*
	 * The loader has added the base already, unless the dynamic section is read-only. The comparison is signed
	 * because a vDSO may be linked at the top of the address space, as gVisor's is.
	 */
	if ((Elf64_Sxword)entry->d_un.d_ptr >= (Elf64_Sxword)object->l_addr)
		return (void *)entry->d_un.d_ptr;
	return (void *)(object->l_addr + entry->d_un.d_ptr);
}

void symbols_read(struct symbols *symbols, const struct link_map *object)
{
	const Elf64_Dyn *soname = symbols_dynamic_entry(object, DT_SONAME);

	symbols->base = object->l_addr;
	symbols->table = find_address(object, DT_SYMTAB);
	symbols->names = find_address(object, DT_STRTAB);
	symbols->soname = soname ? symbols->names + soname->d_un.d_val : "";
	symbols->versions = find_address(object, DT_VERSYM);
	symbols->gnu_hash = find_address(object, DT_GNU_HASH);
	symbols->sysv_hash = find_address(object, DT_HASH);
}

/* A GNU hash table: four words, a Bloom filter, the buckets, and a word for each symbol, odd at the end of a chain. */
struct gnu_header {
	Elf64_Word buckets, first_symbol, filter_length, filter_shift;
	Elf64_Xword filter[];
};

static const Elf64_Word *gnu_buckets(const struct gnu_header *header)
{
	return (const Elf64_Word *)(header->filter + header->filter_length);
}

static Elf64_Word gnu_word(const struct gnu_header *header, Elf64_Word index)
{
	return gnu_buckets(header)[header->buckets + index - header->first_symbol];
}

static Elf64_Word gnu_next(const struct gnu_header *header, Elf64_Word index)
{
	return gnu_word(header, index) & 1 ? STN_UNDEF : index + 1;
}

/* From `index` on. A symbol's word is its hash but for the lowest bit, so other symbols and names are not touched. */
static Elf64_Word gnu_with_hash(const struct gnu_header *header, Elf64_Word index, Elf64_Word hash)
{
	while (index != STN_UNDEF && (gnu_word(header, index) ^ hash) > 1)
		index = gnu_next(header, index);
	return index;
}

static Elf64_Word gnu_first(const struct gnu_header *header, const char *name)
{
	Elf64_Word hash = 5381;

	for (; *name; name++)
		hash = hash * 33 + (unsigned char)*name;
	return header->buckets ? gnu_with_hash(header, gnu_buckets(header)[hash % header->buckets], hash) : STN_UNDEF;
}

/* A System V hash table: the numbers of buckets and of symbols, the buckets, and each symbol's successor. */
static Elf64_Word sysv_first(const Elf64_Word *table, const char *name)
{
	Elf64_Word hash = 0;

	for (; *name; name++) {
		hash = (hash << 4) + (unsigned char)*name;
		hash = (hash ^ (hash >> 24 & 0xf0)) & 0x0fffffff;
	}
	return table[0] ? table[2 + hash % table[0]] : STN_UNDEF;
}

static Elf64_Word first_in_chain(const struct symbols *symbols, const char *name)
{
	if (symbols->gnu_hash)
		return gnu_first((const struct gnu_header *)symbols->gnu_hash, name);
	return symbols->sysv_hash ? sysv_first(symbols->sysv_hash, name) : STN_UNDEF;
}

static Elf64_Word next_in_chain(const struct symbols *symbols, Elf64_Word index)
{
	const struct gnu_header *header = (const struct gnu_header *)symbols->gnu_hash;

	if (header)
		return gnu_with_hash(header, gnu_next(header, index), gnu_word(header, index));
	return symbols->sysv_hash[2 + symbols->sysv_hash[0] + index];
}

Elf64_Sym *symbols_next(const struct symbols *symbols, const char *name, const Elf64_Sym *previous)
{
	Elf64_Word index = previous ? next_in_chain(symbols, previous - symbols->table) : first_in_chain(symbols, name);

	for (; index != STN_UNDEF; index = next_in_chain(symbols, index)) {
		Elf64_Sym *symbol = &symbols->table[index];

		if (symbol->st_shndx != SHN_UNDEF && ELF64_ST_BIND(symbol->st_info) != STB_LOCAL &&
		    symbols_same_name(symbols->names + symbol->st_name, name))
			return symbol;
	}
	return NULL;
}

Elf64_Sym *symbols_find(const struct symbols *symbols, const char *name)
{
	Elf64_Sym *symbol = symbols_next(symbols, name, NULL);

	while (symbol && symbols->versions && symbols->versions[symbol - symbols->table] & OLD_VERSION)
		symbol = symbols_next(symbols, name, symbol);
	return symbol;
}

static Elf64_Word count_symbols(const struct symbols *symbols)
{
	const struct gnu_header *header = (const struct gnu_header *)symbols->gnu_hash;
	Elf64_Word last = STN_UNDEF;

	if (!header)
		return symbols->sysv_hash ? symbols->sysv_hash[1] : 0;
	for (Elf64_Word bucket = header->buckets; bucket && last == STN_UNDEF; bucket--)
		last = gnu_buckets(header)[bucket - 1];
	while (last != STN_UNDEF && gnu_next(header, last) != STN_UNDEF)
		last++;
	return last + 1;
}

bool symbols_mention(const struct symbols *symbols, const char *const *names)
{
	const struct gnu_header *header = (const struct gnu_header *)symbols->gnu_hash;
	Elf64_Word count = count_symbols(symbols);

	/* Those before the first hashed one are counted only if there is such a one. */
	if (header && count <= header->first_symbol)
		return true;
	for (Elf64_Word index = 1; index < count; index++)
		for (const char *const *name = names; *name; name++)
			if (symbols_same_name(symbols->names + symbols->table[index].st_name, *name))
				return true;
	return false;
}

/* The protection of the object's first `length` bytes, or PROT_NONE if they are not all in its first segment. */
static int protection_of_start(Elf64_Addr base, Elf64_Addr length)
{
	const Elf64_Ehdr *header = (const Elf64_Ehdr *)base;
	const Elf64_Phdr *segments = (const Elf64_Phdr *)(base + header->e_phoff);

	for (const Elf64_Phdr *segment = segments; segment < segments + header->e_phnum; segment++)
		if (segment->p_type == PT_LOAD && segment->p_vaddr == 0 && segment->p_memsz >= length)
			return PROT_READ | (segment->p_flags & PF_W ? PROT_WRITE : 0) |
			       (segment->p_flags & PF_X ? PROT_EXEC : 0);
	return PROT_NONE;
}

static bool unprotect(const struct symbols_editor *editor)
{
	return editor->protection != PROT_NONE &&
	       sys(mprotect, editor->start, editor->length, editor->protection | PROT_WRITE) == 0;
}

bool symbols_open(struct symbols_editor *editor, const struct symbols *symbols)
{
	editor->start = symbols->base;
	editor->length = (Elf64_Addr)(symbols->table + count_symbols(symbols)) - symbols->base;
	editor->protection = symbols->base ? protection_of_start(editor->start, editor->length) : PROT_NONE;
	editor->memory = -1;
	/* Where the table shares its pages with code, making them writable would offend a W^X policy. */
	if (!(editor->protection & PROT_EXEC) && unprotect(editor)) {
		Elf64_Addr first_page = (Elf64_Addr)symbols->table / SMALLEST_PAGE * SMALLEST_PAGE;

		/* Nearly every page is about to be copied, and one call is cheaper than a fault for each. */
		sys(madvise, first_page, editor->start + editor->length - first_page, POPULATE_WRITE);
		return true;
	}
	editor->memory = sys(openat, AT_FDCWD, "/proc/self/mem", O_WRONLY | O_CLOEXEC);
	/* The kernel may open the file and yet refuse to write to read-only pages. */
	if (editor->memory >= 0 && symbols_set_value(editor, symbols->table, symbols->table->st_value))
		return true;
	if (editor->memory >= 0)
		sys(close, editor->memory);
	editor->memory = -1;
	return editor->protection & PROT_EXEC && unprotect(editor);
}

bool symbols_set_value(const struct symbols_editor *editor, Elf64_Sym *symbol, Elf64_Addr value)
{
	if (editor->memory >= 0)
		return sys(pwrite64, editor->memory, &value, sizeof value, &symbol->st_value) == sizeof value;
	symbol->st_value = value;
	return true;
}

void symbols_close(const struct symbols_editor *editor)
{
	if (editor->memory >= 0)
		sys(close, editor->memory);
	else
		sys(mprotect, editor->start, editor->length, editor->protection);
}
