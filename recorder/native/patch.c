#define _GNU_SOURCE
#include "patch.h"

#include <dlfcn.h>
#include <link.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__) && defined(__LP64__)
#define IS_SLOT(type) ((type) == R_X86_64_JUMP_SLOT || (type) == R_X86_64_GLOB_DAT)
#elif defined(__aarch64__)
#define IS_SLOT(type) ((type) == R_AARCH64_JUMP_SLOT || (type) == R_AARCH64_GLOB_DAT)
#else
#error "the allocation hook knows the relocations of x86-64 and AArch64"
#endif

#define MOST_SLOTS 4 /* a symbol has one for calls and one for its address */
#define MOST_FOUND 64

typedef struct {
    const char *const *libraries;
    const char *symbol;
    void *target;
    int patched;
    bool failed;
} Request;

/* What the dynamic linker knows of one loaded library. */
typedef struct {
    uintptr_t base;
    uintptr_t read_only_start, read_only_end; /* the pages that it protected after relocating */
    uintptr_t tags[DT_NUM];                   /* values of the dynamic section */
} Library;

/* The slots for one symbol in one library. Finding them takes milliseconds, which each forked worker would
 * pay again. The GIL guards these, and torch's libraries are never unloaded. */
typedef struct {
    uintptr_t base;
    const char *symbol;
    size_t count;
    uintptr_t slots[MOST_SLOTS];
} Found;

static Found found[MOST_FOUND];
static size_t found_count;

static uintptr_t page_of(uintptr_t address) { return address & ~((uintptr_t)getpagesize() - 1); }

/* glibc makes the dynamic section's addresses absolute; musl leaves them relative. */
static const void *tag_address(const Library *library, int tag) {
    uintptr_t value = library->tags[tag];
    return (const void *)(value < library->base ? library->base + value : value);
}

static bool write_slot(const Library *library, uintptr_t slot, void *target) {
    bool read_only = slot >= library->read_only_start && slot < library->read_only_end;
    void *page = (void *)page_of(slot);
    if (read_only && mprotect(page, getpagesize(), PROT_READ | PROT_WRITE) != 0) return false;
    __atomic_store_n((void **)slot, target, __ATOMIC_SEQ_CST);
    return !read_only || mprotect(page, getpagesize(), PROT_READ) == 0;
}

static void search_relocations(const Library *library, int table_tag, int size_tag, Found *result) {
    const Elf64_Rela *relocations = tag_address(library, table_tag);
    const Elf64_Sym *symbols = tag_address(library, DT_SYMTAB);
    const char *names = tag_address(library, DT_STRTAB);
    for (size_t at = 0; at < library->tags[size_tag] / sizeof *relocations; at++) {
        uint64_t info = relocations[at].r_info;
        if (!IS_SLOT(ELF64_R_TYPE(info))) continue;
        if (strcmp(names + symbols[ELF64_R_SYM(info)].st_name, result->symbol) != 0) continue;
        if (result->count < MOST_SLOTS) result->slots[result->count] = library->base + relocations[at].r_offset;
        result->count++;
    }
}

static Found slots_of(const Library *library, const char *symbol) {
    for (size_t at = 0; at < found_count; at++)
        if (found[at].base == library->base && strcmp(found[at].symbol, symbol) == 0) return found[at];
    Found result = {library->base, symbol};
    search_relocations(library, DT_JMPREL, DT_PLTRELSZ, &result);
    search_relocations(library, DT_RELA, DT_RELASZ, &result);
    if (found_count < MOST_FOUND) found[found_count++] = result;
    return result;
}

static bool is_named(const char *path, const char *name) {
    const char *slash = strrchr(path, '/');
    return strncmp(slash ? slash + 1 : path, name, strlen(name)) == 0;
}

static int patch_library(struct dl_phdr_info *info, size_t size, void *argument) {
    Request *request = argument;
    const char *const *name = request->libraries;
    while (*name && !is_named(info->dlpi_name, *name)) name++;
    if (!*name) return 0;
    Library library = {.base = info->dlpi_addr};
    for (int at = 0; at < info->dlpi_phnum; at++) {
        const Elf64_Phdr *segment = &info->dlpi_phdr[at];
        uintptr_t start = library.base + segment->p_vaddr;
        if (segment->p_type == PT_GNU_RELRO) {
            library.read_only_start = page_of(start);
            library.read_only_end = page_of(start + segment->p_memsz);
        } else if (segment->p_type == PT_DYNAMIC) {
            for (const Elf64_Dyn *entry = (const Elf64_Dyn *)start; entry->d_tag != DT_NULL; entry++)
                if (entry->d_tag < DT_NUM) library.tags[entry->d_tag] = entry->d_un.d_val;
        }
    }
    Found known = slots_of(&library, request->symbol);
    for (size_t at = 0; at < known.count; at++) {
        if (at < MOST_SLOTS && write_slot(&library, known.slots[at], request->target))
            request->patched++;
        else
            request->failed = true;
    }
    return 0;
}

int patch_slots(const char *const *libraries, const char *symbol, void *target) {
    Request request = {libraries, symbol, target, 0, false};
    dl_iterate_phdr(patch_library, &request);
    return request.failed ? -1 : request.patched;
}

void *patch_find(const char *symbol) {
    /* The dynamic linker prefers a global definition, such as a preloaded library's. */
    void *address = dlsym(RTLD_DEFAULT, symbol);
    if (address) return address;
    void *library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    if (!library && !(library = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD))) return NULL;
    address = dlsym(library, symbol);
    dlclose(library);
    return address;
}
