#include "names.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "table.h"

#define TEXT_BYTES (2 << 20)
#define LONGEST_TEXT 200
#define MOST_MODULES (1 << 17)

static Table text_offsets = {.limit = SIZE_MAX}; /* hash of a text or a shape -> its place in `texts` */
static char *texts;
static size_t texts_used;
static Table module_numbers = {.limit = MOST_MODULES - 1};
static ModulePath *modules;

bool names_open(void) {
    texts = pages_take(TEXT_BYTES);
    texts_used = 1;
    modules = pages_take(MOST_MODULES * sizeof *modules);
    return texts && modules;
}

void names_close(void) {
    pages_give_back(texts, TEXT_BYTES);
    pages_give_back(modules, MOST_MODULES * sizeof *modules);
    table_clear(&text_offsets);
    table_clear(&module_numbers);
    texts = NULL;
    modules = NULL;
}

static uint32_t add_text(uint64_t key, const char *text, size_t room) {
    size_t length = strnlen(text, LONGEST_TEXT);
    Entry *entry = texts_used + length < room ? table_add(&text_offsets, key) : NULL;
    if (!entry) return 0;
    memcpy(texts + texts_used, text, length);
    entry->number = (uint32_t)texts_used;
    texts_used += length + 1;
    return entry->number;
}

uint32_t names_text(const char *text) {
    uint64_t key = 1;
    for (const char *at = text; *at; at++) key = hash_mix(key, (unsigned char)*at);
    Entry *entry = table_find(&text_offsets, key | 1);
    return entry ? entry->number : add_text(key | 1, text, TEXT_BYTES);
}

uint32_t names_shape(const int64_t *sizes, int count, bool tracing) {
    uint64_t key = hash_mix(2, (uint64_t)count << 32);
    for (int at = 0; at < count; at++) key = hash_mix(key, (uint64_t)sizes[at]);
    Entry *entry = table_find(&text_offsets, key | 1);
    if (entry) return entry->number;
    char text[LONGEST_TEXT] = "1";
    for (int at = 0, used = 0; at < count && used < LONGEST_TEXT; at++)
        used += snprintf(text + used, LONGEST_TEXT - used, "%s%" PRId64, at ? "x" : "", sizes[at]);
    return add_text(key | 1, text, tracing ? TEXT_BYTES : TEXT_BYTES / 2);
}

const char *names_get_text(uint32_t number) { return texts && number < texts_used ? texts + number : ""; }

uint32_t names_module(uint32_t caller, const void *object, const char *class_name) {
    uint64_t key = hash_mix(hash_mix(hash_mix(0, caller), (uintptr_t)object), (uintptr_t)class_name) | 1;
    Entry *entry = table_find(&module_numbers, key);
    if (!entry) {
        if (!(entry = table_add(&module_numbers, key))) return caller;
        entry->number = (uint32_t)module_numbers.count;
        modules[entry->number] = (ModulePath){(uintptr_t)object, caller, names_text(class_name)};
    }
    return entry->number;
}

ModulePath *names_get_module(uint32_t number) {
    return number && number <= module_numbers.count ? &modules[number] : NULL;
}
