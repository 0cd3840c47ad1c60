/* Since glibc 2.34 libc finds a program's constructors itself. Before, the start files had to pass it a function. */
#include "compat/versions.h"

typedef void constructor(int argc, char **argv, char **environment);
typedef int starter(void *main, int argc, char **argv, constructor *start, void *end, void *linker_end, void *stack);

extern constructor _init, *__init_array_start[], *__init_array_end[];
starter __libc_start_main, old_start_main;
OLD_SYMBOL(old_start_main, __libc_start_main, "GLIBC_2.2.5");

static void construct(int argc, char **argv, char **environment)
{
	_init(argc, argv, environment);
	for (constructor **each = __init_array_start; each < __init_array_end; each++)
		(*each)(argc, argv, environment);
}

int __libc_start_main(void *main, int argc, char **argv, constructor *start, void *end, void *linker_end, void *stack)
{
	return old_start_main(main, argc, argv, start ?: construct, end, linker_end, stack);
}
