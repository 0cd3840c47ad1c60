/* What the scan asks about one loaded object. The caller keeps it from being unloaded, as dl_iterate_phdr does. */
#pragma once

#include <link.h>
#include <stdbool.h>

/* Whether its name starts with one of these, which end with NULL. That is its soname, or else the name of its file. */
bool object_is_one_of(const struct dl_phdr_info *object, const char *const *prefixes);
/* Whether it has the start files that announce an object; see preload/loads.h. */
bool object_has_start_files(const struct dl_phdr_info *object);
/* Whether its code may use a stream without libc. That holds also for code that cannot be read. */
bool object_passes_libc_by(const struct dl_phdr_info *object);
