/* Since glibc 2.38 the headers rename these functions, for forms that also take "0b". So this includes none of them. */
#include <stdarg.h>

#define CONVERSION(type, name)                                                                                         \
	type name(const char *text, char **end, int base), __isoc23_##name(const char *text, char **end, int base);    \
	type __isoc23_##name(const char *text, char **end, int base)                                                   \
	{                                                                                                              \
		return name(text, end, base);                                                                          \
	}

CONVERSION(long, strtol)
CONVERSION(long long, strtoll)
CONVERSION(unsigned long, strtoul)
CONVERSION(unsigned long long, strtoull)

#define SCAN(name)                                                                                                     \
	int __isoc99_v##name(void *input, const char *format, va_list results);                                        \
	int __isoc23_##name(void *input, const char *format, ...);                                                     \
	int __isoc23_##name(void *input, const char *format, ...)                                                      \
	{                                                                                                              \
		va_list results;                                                                                       \
                                                                                                                       \
		va_start(results, format);                                                                             \
		int count = __isoc99_v##name(input, format, results);                                                  \
                                                                                                                       \
		va_end(results);                                                                                       \
		return count;                                                                                          \
	}

SCAN(fscanf)
SCAN(sscanf)
