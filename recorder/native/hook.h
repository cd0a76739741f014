/* Stand-ins for c10::alloc_cpu and c10::free_cpu, which every CPU tensor's memory passes through. */
#ifndef MEMVIEWER_HOOK_H
#define MEMVIEWER_HOOK_H

#include <pthread.h>

#include "table.h"

/* Blocks below this size may go without a stack. */
#define SMALL_BYTES (64 << 10)

enum { CPU = 0, MOST_DEVICES = 129 }; /* A GPU is one more than its index. */
enum { ALLOC = 1, FREE = 2 }; /* as in the file format */

/* Laid out as a row of the journal, so that Python never touches single events. */
typedef struct __attribute__((packed)) {
    double time; /* Unix time */
    uint64_t address, size;
    int64_t step;   /* the clock, until it is drained */
    uint32_t stack; /* 0 for a free */
    int8_t action;
} Event;

typedef struct {
    bool installed;
    uint32_t clock;      /* new blocks are stamped with it */
    uint32_t stack_mask; /* a small block gets a stack when a random number has none of these bits */
    uint64_t random;
    uint64_t live_bytes, peak_bytes;
    uint64_t allocations, frees;
    Table blocks;
    Event *events; /* NULL unless tracing */
    size_t event_count, event_limit;
    uint64_t lost_blocks, lost_events; /* for want of room */
} Hook;

/* What a run of Python's cyclic collector has freed. Other threads go on freeing meanwhile, as in backward. */
typedef struct {
    bool runs;
    pthread_t thread;
    int devices; /* how many of `bytes` were ever used */
    uint64_t bytes[MOST_DEVICES];
} Collection;

/* Read and write these only under the lock. Under the lock, call nothing that may allocate a Python object:
 * that can start a collection, which frees tensors and comes back here. */
extern Hook hook;
extern Collection collection;
void hook_lock(void);
void hook_unlock(void);

static inline void collection_note_free(int device, uint64_t size) {
    if (!collection.runs || !pthread_equal(collection.thread, pthread_self())) return;
    collection.bytes[device] += size;
    if (device >= collection.devices) collection.devices = device + 1;
}

/* Both need the GIL. `hook_install` gives NULL, or why it failed. */
const char *hook_install(size_t most_blocks, uint32_t most_stacks);
void hook_remove(void);

/* Call it before Python shuts down. It then frees the frames of daemon threads, which may be inside torch
 * and about to allocate. From here on no block gets a stack. */
void hook_stop_reading_frames(void);

#endif
