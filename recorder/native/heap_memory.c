/* The walker's tables. They lie outside malloc, whose counters a dump is compared with. */
#include "heap.h"

#define FIRST_BYTES 16384
#define FIRST_SLOTS 1024
#define MOST_BLOCKS 128
#define REGION_BITS 20 /* A region of 1 MiB has a bitmap of 8 KiB. */
#define BITMAP_WORDS ((1 << REGION_BITS) / 16 / 64)
#define BITMAPS_IN_A_CHUNK 32
#define RECENT_REGIONS 256

typedef struct Chunk {
    struct Chunk *earlier;
    uint64_t bitmaps[BITMAPS_IN_A_CHUNK][BITMAP_WORDS];
} Chunk;

static struct {
    size_t room, taken;
    struct {
        void *pages;
        size_t bytes;
    } blocks[MOST_BLOCKS];
    Chunk *chunk;
    size_t bitmaps_used;
    Map regions;
    Array bitmaps;
    struct {
        uintptr_t region;
        uint64_t *bitmap;
    } recent[RECENT_REGIONS];
} memory;

static void *take(size_t bytes) {
    void *pages = memory.taken + bytes <= memory.room ? pages_take(bytes) : NULL;
    if (!pages) give_up("too little memory is left for its tables");
    memory.taken += bytes;
    return pages;
}

/* The blocks are listed, so that a dump that is given up leaves none behind. */
static void *take_block(size_t bytes) {
    for (int at = 0; at < MOST_BLOCKS; at++) {
        if (memory.blocks[at].pages) continue;
        memory.blocks[at].bytes = bytes;
        return memory.blocks[at].pages = take(bytes);
    }
    give_up("it has too many tables");
}

static void give_back_block(void *pages) {
    for (int at = 0; pages && at < MOST_BLOCKS; at++) {
        if (memory.blocks[at].pages != pages) continue;
        pages_give_back(pages, memory.blocks[at].bytes);
        memory.taken -= memory.blocks[at].bytes;
        memory.blocks[at].pages = NULL;
    }
}

void memory_open(size_t room) {
    memset(&memory, 0, sizeof memory);
    memory.room = room;
}

void memory_close(void) {
    for (int at = 0; at < MOST_BLOCKS; at++) give_back_block(memory.blocks[at].pages);
    while (memory.chunk) {
        Chunk *earlier = memory.chunk->earlier;
        pages_give_back(memory.chunk, sizeof(Chunk));
        memory.chunk = earlier;
    }
}

void *array_add(Array *array, size_t item_size) {
    size_t used = array->count * item_size;
    if (used + item_size > array->bytes) {
        size_t bytes = array->bytes ? 2 * array->bytes : FIRST_BYTES;
        void *larger = take_block(bytes);
        if (used) memcpy(larger, array->items, used);
        give_back_block(array->items);
        array->items = larger;
        array->bytes = bytes;
    }
    array->count++;
    return memset((char *)array->items + used, 0, item_size);
}

static Pair *slot_for(const Map *map, uint64_t key) {
    size_t mask = map->capacity - 1, at = hash_mix(0, key) & mask;
    while (map->slots[at].key && map->slots[at].key != key) at = (at + 1) & mask;
    return &map->slots[at];
}

static void grow(Map *map) {
    Map larger = {.capacity = map->capacity ? 2 * map->capacity : FIRST_SLOTS, .count = map->count};
    larger.slots = take_block(larger.capacity * sizeof(Pair));
    for (size_t at = 0; at < map->capacity; at++)
        if (map->slots[at].key) *slot_for(&larger, map->slots[at].key) = map->slots[at];
    give_back_block(map->slots);
    *map = larger;
}

Pair *map_add(Map *map, uint64_t key) {
    if (4 * map->count >= 3 * map->capacity) grow(map);
    Pair *slot = slot_for(map, key);
    map->count += !slot->key;
    slot->key = key;
    return slot;
}

uint32_t map_get(const Map *map, uint64_t key) { return map->count ? slot_for(map, key)->value : 0; }

static uint64_t *new_bitmap(void) {
    if (!memory.chunk || memory.bitmaps_used == BITMAPS_IN_A_CHUNK) {
        Chunk *chunk = take(sizeof(Chunk));
        chunk->earlier = memory.chunk;
        memory.chunk = chunk;
        memory.bitmaps_used = 0;
    }
    return memory.chunk->bitmaps[memory.bitmaps_used++];
}

static uint64_t *bitmap_of(uintptr_t region) {
    if (!map_get(&memory.regions, region)) {
        uint64_t *bitmap = new_bitmap();
        *ADD(memory.bitmaps, uint64_t *) = bitmap;
        map_add(&memory.regions, region)->value = (uint32_t)memory.bitmaps.count;
    }
    return ITEM(memory.bitmaps, uint64_t *, map_get(&memory.regions, region) - 1);
}

static inline uint64_t *word_for(uintptr_t address) {
    uintptr_t region = (address >> REGION_BITS) + 1;
    size_t at = region % RECENT_REGIONS;
    if (memory.recent[at].region != region) {
        memory.recent[at].bitmap = bitmap_of(region);
        memory.recent[at].region = region;
    }
    return &memory.recent[at].bitmap[address / 16 / 64 % BITMAP_WORDS];
}

static inline uint64_t bit_for(uintptr_t address) { return (uint64_t)1 << (address / 16 % 64); }

bool mark(const void *object, int flag) {
    uintptr_t address = (uintptr_t)object + flag;
    uint64_t *word = word_for(address), before = *word;
    *word |= bit_for(address);
    return *word != before;
}

bool is_marked(const void *object, int flag) {
    uintptr_t address = (uintptr_t)object + flag;
    return *word_for(address) & bit_for(address);
}
