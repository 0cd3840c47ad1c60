#include "scan/object.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/ioctl.h>

#include "rstream/base/common.h"
#include "rstream/base/symbols.h"
#include "rstream/base/sys.h"

#if defined(__x86_64__)
#define sites_next sites_next_x86_64
#define EMPTY_FINI "\x48\x83\xec\x08\x48\x83\xc4\x08\xc3" /* sub $8, %rsp; add $8, %rsp; ret */
#else
#define sites_next sites_next_aarch64
#define EMPTY_FINI "\xfd\x03\x00\x91\xfd\x7b\xc1\xa8" /* mov x29, sp; ldp x29, x30, [sp], 16 */
#endif

enum { POPULATE_READ = 22, FINI_SIZE = 16 };

/* Their system calls are the ones that we stand in front of, or never concern the program's streams. */
static const char *const TRUSTED[] = {
	"libfabsock",	 "libc.so",	 "libc.musl-",	 "libpthread.so",
	"librt.so",	 "libresolv.so", "ld-linux",	 "ld-musl-",
	"linux-vdso.so", "libasan.so",	 "libhwasan.so", "liblsan.so",
	"libtsan.so",	 "libubsan.so",	 "libclang_rt.", NULL,
};
/* These have hooks of their own (uring.c), which a program reaches if it was linked with them. */
static const char *const HOOKED[] = { "liburing.so", NULL };

/*
 * Calls that move a stream's bytes, wait for them, change how it behaves, or change who holds it. A socket that is
 * made without libc is unknown to us, and so never leaves the kernel.
 */
bool site_touches_streams(const struct site *site)
{
	switch (site->number) {
	case SYS_fcntl:
		return site->command == SITE_UNKNOWN || site->command == F_SETFL || site->command == F_DUPFD ||
		       site->command == F_DUPFD_CLOEXEC;
	case SYS_ioctl:
		return site->command == SITE_UNKNOWN || site->command == FIONBIO || site->command == FIOASYNC;
	case SITE_UNKNOWN:
	case SYS_read:
	case SYS_readv:
	case SYS_preadv2:
	case SYS_recvfrom:
	case SYS_recvmsg:
	case SYS_recvmmsg:
	case SYS_write:
	case SYS_writev:
	case SYS_pwritev2:
	case SYS_sendto:
	case SYS_sendmsg:
	case SYS_sendmmsg:
	case SYS_sendfile:
	case SYS_splice:
	case SYS_io_submit:
	case SYS_io_uring_setup:
	case SYS_io_uring_enter:
	case SYS_ppoll:
	case SYS_pselect6:
	case SYS_epoll_ctl:
	case SYS_epoll_pwait:
	case SYS_epoll_pwait2:
	case SYS_setsockopt:
	case SYS_shutdown:
	case SYS_close:
	case SYS_close_range:
	case SYS_dup:
	case SYS_dup3:
	case SYS_clone:
	case SYS_clone3:
	case SYS_execve:
	case SYS_execveat:
#if defined(__x86_64__)
	case SYS_poll:
	case SYS_select:
	case SYS_epoll_wait:
	case SYS_dup2:
	case SYS_fork:
	case SYS_vfork:
#endif
		return true;
	default:
		return false;
	}
}

/* It may be execute-only, or its file may have shrunk. A kernel before 5.14 is asked page by page. */
static bool is_readable(uintptr_t start, uintptr_t end)
{
	uintptr_t page = start / SMALLEST_PAGE * SMALLEST_PAGE;

	if (!sys(madvise, page, end - page, POPULATE_READ))
		return true;
	for (; page < end; page += SMALLEST_PAGE)
		if (!sys_page_is_readable(page))
			return false;
	return true;
}

const Elf64_Phdr *object_segment(const struct dl_phdr_info *object, Elf64_Word type)
{
	for (int i = 0; i < object->dlpi_phnum; i++)
		if (object->dlpi_phdr[i].p_type == type)
			return &object->dlpi_phdr[i];
	return NULL;
}

static struct link_map as_link_map(const struct dl_phdr_info *object)
{
	const Elf64_Phdr *dynamic = object_segment(object, PT_DYNAMIC);

	return (struct link_map){ .l_addr = object->dlpi_addr,
				  .l_ld = dynamic ? (Elf64_Dyn *)(object->dlpi_addr + dynamic->p_vaddr) : NULL };
}

/* 0 if it has no such entry. */
static Elf64_Xword dynamic_value(const struct dl_phdr_info *object, Elf64_Sxword tag)
{
	struct link_map map = as_link_map(object);
	const Elf64_Dyn *entry = symbols_dynamic_entry(&map, tag);

	return entry ? entry->d_un.d_val : 0;
}

const char *object_name(const struct dl_phdr_info *object)
{
	const char *slash = strrchr(object->dlpi_name, '/'), *name = slash ? slash + 1 : object->dlpi_name;
	struct link_map map = as_link_map(object);
	struct symbols symbols;

	symbols_read(&symbols, &map);
	return *symbols.soname ? symbols.soname : name;
}

static bool starts_with_one_of(const char *name, const char *const *prefixes)
{
	for (; *prefixes; prefixes++)
		if (!strncmp(name, *prefixes, strlen(*prefixes)))
			return true;
	return false;
}

bool object_name_is_trusted(const char *name, bool linked)
{
	return starts_with_one_of(name, TRUSTED) || (linked && starts_with_one_of(name, HOOKED));
}

bool object_has_start_files(const struct dl_phdr_info *object)
{
	return dynamic_value(object, DT_INIT);
}

/* An object may name any of its functions in DT_FINI. Only the empty one of the start files is the last of its code. */
static bool is_empty_fini(uintptr_t function)
{
	return is_readable(function, function + FINI_SIZE) &&
	       memmem((const void *)function, FINI_SIZE, EMPTY_FINI, sizeof EMPTY_FINI - 1);
}

/* Some linkers put constants into the same segment, between .fini and the unwind table. They would give false sites. */
static size_t size_of_code(const struct code_segment *segment)
{
	if (segment->fini && segment->fini < segment->unwind && segment->unwind < segment->size &&
	    segment->unwind - segment->fini > FINI_SIZE && is_empty_fini((uintptr_t)segment->bytes + segment->fini))
		return segment->fini;
	return segment->size;
}

bool code_passes_libc_by(const struct code_segment *segment)
{
	size_t size = size_of_code(segment);

	if (!is_readable((uintptr_t)segment->bytes, (uintptr_t)segment->bytes + size))
		return true;
	for (struct site site = { 0 }; sites_next(segment->bytes, size, &site);)
		if (site_touches_streams(&site))
			return true;
	return false;
}

static struct code_segment as_code(const struct dl_phdr_info *object, const Elf64_Phdr *segment)
{
	const Elf64_Phdr *unwind = object_segment(object, PT_GNU_EH_FRAME);

	return (struct code_segment){
		.bytes = (const uint8_t *)(object->dlpi_addr + segment->p_vaddr),
		.size = segment->p_filesz,
		.fini = dynamic_value(object, DT_FINI) - segment->p_vaddr,
		.unwind = unwind ? unwind->p_vaddr - segment->p_vaddr : 0,
	};
}

bool object_code_size(const struct dl_phdr_info *object, const Elf64_Phdr *segment, size_t *size)
{
	struct code_segment code = as_code(object, segment);

	*size = size_of_code(&code);
	return is_readable((uintptr_t)code.bytes, (uintptr_t)code.bytes + *size);
}

bool object_passes_libc_by(const struct dl_phdr_info *object)
{
	for (const Elf64_Phdr *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum;
	     segment++) {
		if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_X))
			continue;

		struct code_segment code = as_code(object, segment);

		if (code_passes_libc_by(&code))
			return true;
	}
	return false;
}
