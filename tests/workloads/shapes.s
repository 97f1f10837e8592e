# Symbols of every awkward shape, for x86 and arm64. Each `at_` symbol is data that marks a place.
    .macro mark name
    .type at_\name, %object
at_\name:
    .fill 4, 4, 0
    .endm

    .text
    .globl whole, part, untyped, no_size, old
    .type whole, %function
    .type part, %function
whole:
    nop
    .balign 4
    mark whole
part:
    mark part
    .size part, . - part
    mark after_part
    .size whole, . - whole
    mark after_whole

    .cfi_startproc
    mark described
    mark within_described
    .cfi_endproc
    mark after_described

untyped:
    .cfi_startproc
    mark untyped
    .cfi_endproc
    mark after_untyped

    .type no_size, %function
no_size:
    nop
    .balign 4
label:
    mark no_size

    .type old, %function
    .symver old, versioned@@VERSION_1, remove
old:
    mark versioned
    .size old, . - old
