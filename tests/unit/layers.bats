#!/usr/bin/env bats
# No include and no call points up the layers of docs/architecture.md, and a tag has one meaning.

load ../lib/helpers

# From the bottom up. The headers in util/ itself lie below both stacks, which share nothing else.
ENGINE=(rstream/{base,protocol,policy,link,peer,wait,session,holders,stream,upgrade,socket} scan rewrite preload)
PROVIDERS=(util/{base,wire,api,standalone})

# foreign_includes LAYER...: each include of ours that names neither its own layer nor a lower one.
foreign_includes() {
	local layer allowed='util/(kernel_clock|payload_copy|provider_controls|standalone|tcp_info)\.h|config\.h|fabsock/'
	for layer; do
		allowed+="|$layer/"
		(cd "$SOURCE" && grep -rnP --include '*.[ch]' "^#include \"(?!$allowed)" "$layer") || true
	done
}

# symbols NM-OPTION LAYER...
symbols() {
	(cd "$BUILD" && find "${@:2}" -path '*/.libs/*.o' -exec nm -P -g "$1" {} +) | awk 'NF > 1 { print $1 }' | sort -u
}

libc_names() {
	symbols --defined-only preload | sed -n 's/^hooked_//p'
	symbols --defined-only util/standalone | grep -v '^allocator_\|^fabsock_'
}

# A call of one of libc's or libfabric's names is no call of the layer that stands in for them.
own_symbols() {
	comm -23 <(symbols --defined-only "$@") <(libc_names | sort -u)
}

# upward_calls LAYER...: each symbol that a layer takes from a later one.
upward_calls() {
	while (($# > 1)); do
		comm -12 <(symbols -u "$1") <(own_symbols "${@:2}") | sed "s|^|$1: |"
		shift
	done
}

# circles LARGEST FOLDER...: each set of more files than that which all reach one another by calls.
circles() {
	(cd "$BUILD" && find "${@:2}" -path '*/.libs/*.o' -exec nm -A -P -g {} +) | awk -v largest="$1" '
		{ files[$1]; if ($3 == "U") uses[$1, $2]; else home[$2] = $1 }
		END {
			for (use in uses) if (split(use, part, SUBSEP) && part[2] in home) reaches[part[1], home[part[2]]]
			for (by in files) for (from in files) if ((from, by) in reaches)
				for (to in files) if ((by, to) in reaches) reaches[from, to]
			for (from in files) {
				size = 0
				for (to in files) size += (from, to) in reaches && (to, from) in reaches
				if (size > largest) print from, size
			}
		}'
}

# system_calls LAYER...: each system call instruction, read of the CPU's clock, and import that may lead to either.
system_calls() {
	local pure='^(mem(cpy|move|set|cmp)|strn?len|explicit_bzero|__(mem.*_chk|stack_chk_fail|assert_fail|[a-z]*san_.*|tls_get_addr)|_GLOBAL_OFFSET_TABLE_)$'
	(cd "$BUILD" && find "$@" -path '*/.libs/*.o' -exec objdump -d {} +) | grep -wE 'syscall|svc|rdtscp?|cntvct_el0|kernel_clock\w*' || true
	comm -23 <(symbols -u "$@") <(symbols --defined-only "$@") | grep -vE "$pure" | grep -vE "${ALLOWED:-^$}" || true
}

# repeated_tags FOLDER...
repeated_tags() {
	grep -rhoP --include '*.[ch]' '\b(struct|union|enum) (__attribute__\(\(.*?\)\) )?\K\w+(?= \{)' "$@" | sort | uniq -d
}

@test "every folder of rstream and util has its place" {
	cd "$SOURCE"
	assert_equal "$(find rstream util -mindepth 2 -name '*.c' | cut -d / -f 1,2 | sort -u)" \
		"$(printf '%s\n' "${ENGINE[@]}" "${PROVIDERS[@]}" rstream/provider | grep / | sort)"
}

@test "no include points up" {
	assert_equal "$(foreign_includes "${ENGINE[@]}")" ""
	assert_equal "$(foreign_includes "${ENGINE[@]:0:4}" rstream/provider)" ""
	assert_equal "$(foreign_includes "${PROVIDERS[@]}" sockets_prov)" ""
	assert_equal "$(foreign_includes "${PROVIDERS[@]}" rxd)" ""
}

@test "no call points up" {
	assert_equal "$(upward_calls "${ENGINE[@]}")" ""
	assert_equal "$(upward_calls "${PROVIDERS[@]}")" ""
}

@test "no more than three files call one another in a circle" {
	assert_equal "$(circles 3 rstream)" ""
}

@test "policy and protocol read no clock and make no system call" {
	assert_equal "$(system_calls rstream/policy rstream/protocol)" ""
}

@test "a session reaches the kernel only through its anchor, and memory" {
	assert_equal "$(ALLOWED='^(anchor_.*|epoch_.*|user_copy|secret_pages_get|pages_put)$' system_calls rstream/session)" ""
}

@test "the socket layer names no field of the policy or the epoch" {
	run -1 grep -rnE 'stream(->|\.)(policy|retry|session\.epoch)' "$SOURCE"/{rstream/socket,preload}
}

@test "every struct, union and enum tag is defined once" {
	assert_equal "$(repeated_tags "$SOURCE"/{include,preload,rewrite,rstream,rxd,scan,sockets_prov,tools,util})" ""
}

@test "the checks find layers that are upside down, a circle, a clock, a system call and a repeated tag" {
	assert_contains "$(foreign_includes rstream/session rstream/protocol)" rstream/protocol/epoch.h
	assert_contains "$(upward_calls rstream/session rstream/protocol)" "rstream/session: epoch_step"
	assert_contains "$(upward_calls util/api util/wire)" connection_submit
	assert_contains "$(circles 1 rstream)" rstream/
	assert_contains "$(system_calls rstream/wait)" syscall
	assert_contains "$(system_calls rstream/wait)" clock
	printf 'struct twice {\nenum twice {\nstruct once {\n' >"$BATS_TEST_TMPDIR/tags.h"
	assert_equal "$(repeated_tags "$BATS_TEST_TMPDIR")" twice
}
