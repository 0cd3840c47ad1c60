/* What the scan asks about one loaded object. The caller keeps it from being unloaded, as dl_iterate_phdr does. */
#pragma once

#include <link.h>
#include <stdbool.h>
#include <stdint.h>

#include "scan/sites.h"

/* The first of that type, or NULL. */
const Elf64_Phdr *object_segment(const struct dl_phdr_info *object, Elf64_Word type);
/* Its soname, or else the name of its file. */
const char *object_name(const struct dl_phdr_info *object);
/* Whether an object of this name needs no scan. `linked`: it was loaded with the program. */
bool object_name_is_trusted(const char *name, bool linked);
/* Whether it has the start files that announce an object; see preload/loads.h. */
bool object_has_start_files(const struct dl_phdr_info *object);
/* Whether its code may use a stream without libc. That holds also for code that cannot be read. */
bool object_passes_libc_by(const struct dl_phdr_info *object);
/* How much of an executable segment is code. False if that cannot be read. */
bool object_code_size(const struct dl_phdr_info *object, const Elf64_Phdr *segment, size_t *size);
bool site_touches_streams(const struct site *site);

/* An executable segment, as it was loaded or as the command has read it from a file. */
struct code_segment {
	const uint8_t *bytes;
	size_t size;
	uint64_t fini, unwind; /* the offsets of DT_FINI and of the unwind table, which may lie outside it */
};

bool code_passes_libc_by(const struct code_segment *segment);
