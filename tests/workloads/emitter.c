// A JIT in miniature. It generates one loop, spins in it, and tells of it in the way that its argument
// names. It prints the path of its map, and waits for a line before it spins and before it ends.
//
//   plain    names it `first`
//   grow     the same, and after another line of input names the same address `second`
//   late     names it only after spinning
//   stale    finds a map from an hour ago, and writes nothing
//   link     has a link for a map
//   fifo     has a FIFO for a map
//   foreign  has a map that another user owns
//   user     is that user
//   python   calls through an arena of trampolines such as those of Python 3.12, on x86-64

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#ifdef __x86_64__
// push rbp; mov rbp, rsp; again: dec rdi; jnz again; pop rbp; ret
static const unsigned char CODE[] = {0x55, 0x48, 0x89, 0xe5, 0x48, 0xff, 0xcf, 0x75, 0xfb, 0x5d, 0xc3};
#else
// stp x29, x30, [sp, #-16]!; mov x29, sp; again: subs x0, x0, #1; b.ne again; ldp x29, x30, [sp], #16; ret
static const unsigned CODE[] = {0xa9bf7bfd, 0x910003fd, 0xf1000400, 0x54ffffe1, 0xa8c17bfd, 0xd65f03c0};
#endif

static char *code;

static void name(const char *path, const char *function) {
    FILE *map = fopen(path, "a");
    fprintf(map, "%lx %zx %s\n", (long)code, sizeof CODE, function);
    fclose(map);
}

__attribute__((noipa)) static void spin(void) {
    for (clock_t end = clock() + 150000; clock() < end;) ((void (*)(long))code)(1000000);
}

__attribute__((noipa)) static void through_trampolines(const char *path) {
    // sub rsp, 8; call rcx; add rsp, 8; ret
    static const char ONE[11] = "\x48\x83\xec\x08\xff\xd1\x48\x83\xc4\x08\xc3";
    enum { BYTES = 1 << 16, LAST = (BYTES / sizeof ONE - 1) * sizeof ONE };
    char *arena = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int at = 0; at <= LAST; at += sizeof ONE) memcpy(arena + at, ONE, sizeof ONE);
    mprotect(arena, BYTES, PROT_READ | PROT_EXEC);
    FILE *map = fopen(path, "a");
    fprintf(map, "%lx b py::function\n", (long)arena + LAST);
    fclose(map);
    ((void (*)(long, long, long, void (*)(void)))(arena + LAST))(0, 0, 0, spin);
    // It stays until its memory has been looked at.
    getchar();
}

int main(int argc, char **argv) {
    char path[64], *how = argv[argc - 1];
    code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, CODE, sizeof CODE);
    __builtin___clear_cache(code, code + sizeof CODE);
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    unlink(path);

    if (!strcmp(how, "link")) name("/tmp/target", "first"), symlink("target", path);
    else if (!strcmp(how, "fifo")) mkfifo(path, 0644);
    else if (strcmp(how, "late")) name(path, "first");
    struct timespec old = {time(NULL) - 3600, 0};
    if (!strcmp(how, "stale")) utimensat(AT_FDCWD, path, (struct timespec[]){old, old}, 0);
    if (!strcmp(how, "foreign") || !strcmp(how, "user")) chown(path, 65534, 65534);
    if (!strcmp(how, "user")) setuid(65534);
    puts(path);
    fflush(stdout);

    getchar();
    if (!strcmp(how, "python")) through_trampolines(path);
    spin();
    if (!strcmp(how, "late")) name(path, "first");
    if (!strcmp(how, "grow") && getchar() != EOF) name(path, "second"), spin();
    getchar();
}
